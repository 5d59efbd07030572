"""Decides which turns are drafted, and keeps the estimates by which a draft's saving is known."""

from typing import Literal

from agentspec.core.events import Usage
from agentspec.policies.pace import LatencyModel
from agentspec.policies.payoff import ALL, FEWEST, PRIOR_WEIGHT, Governor, add_to
from agentspec.policies.sampling import TurnSampler
from agentspec.state.shared import SharedRecord

Decision = Literal["draft", "retry", "losing", "timing"]

_KEEP_OF_READS = 0.9
_TRUSTED_FROM = 2 / 3
"""The share of reads that must have been accepted, counting one rejection in advance. Three in a row reach it."""


class DraftGovernor(Governor):
    def __init__(self, name: str, record: SharedRecord, measure: str | None, *, cautious: bool = False) -> None:
        """`cautious`: time the strong model before the first draft, and hold reads until they have earned trust."""
        super().__init__(f"Drafting in {name!r}", record, measure)
        self._cautious = cautious and measure is not None
        self._first_timings = TurnSampler(0.25)
        self._later_timings = TurnSampler(0.005)
        self._drafted = 0

    def decide(self, kind: str) -> Decision:
        if self._measure is None:
            return "draft"
        if self._cautious and not self.pace.known:
            return "timing"
        if (outlook := self.outlook(kind)) != "pays":
            return outlook
        self._drafted += 1
        # While every draft is accepted, nothing shows what an ordinary turn would take.
        timings = self._later_timings if self.pace.known else self._first_timings
        return "timing" if self._drafted > FEWEST and timings.picks() else "draft"

    @property
    def pace(self) -> LatencyModel:
        return LatencyModel(self._record.value.get("pace", {}))

    @property
    def read_agreement(self) -> float:
        """The share of unreviewed reads that are of use: as checks of reads show, leaning on all verdicts while few."""
        accepted = self._sums(ALL, "accepted")
        reads = self._record.value.get("reads", {})
        agreed, judged = (accepted.get(name, 0) + reads.get(name, 0) for name in ("sum", "weight"))
        prior = (agreed + 1) / (judged + 1)
        return float((reads.get("sum", 0) + PRIOR_WEIGHT * prior) / (reads.get("weight", 0) + PRIOR_WEIGHT))

    @property
    def trusts_reads(self) -> bool:
        """Whether a read may go out unreviewed."""
        reads = self._record.value.get("reads", {})
        return not self._cautious or bool(reads.get("sum", 0) / (reads.get("weight", 0) + 1) >= _TRUSTED_FROM)

    def note_strong(self, usage: Usage, seconds: float, *, full_turn: bool) -> None:
        self._record.edit(
            lambda value: LatencyModel(value.setdefault("pace", {})).learn(usage, seconds, full_turn=full_turn)
        )

    def note_read(self, *, agreed: bool) -> None:
        self._record.edit(lambda value: add_to(value.setdefault("reads", {}), agreed, _KEEP_OF_READS))
