"""The governor of a policy that drafts. It also learns the strong model's latency, and how far reads can be trusted."""

from dataclasses import replace
from functools import partial

from agentspec.core.jsontext import Json
from agentspec.core.outcomes import CallOutcome, StrongTurnReason
from agentspec.policies.accounting import Savings
from agentspec.policies.governor import (
    ALL_TURNS,
    FEWEST_TRIES,
    PRIOR_WEIGHT,
    Governor,
    GovernorAdvice,
    add_to,
    baseline_of,
)
from agentspec.policies.latency import LatencyModel
from agentspec.policies.record import CallRecord, TurnPlan, TurnRecord
from agentspec.policies.sampling import TurnSampler
from agentspec.state.shared import SyncedStoreEntry

_READ_DECAY = 0.9
_TRUSTED_FROM = 2 / 3
"""The share of reads that must have been accepted, counting one rejection in advance. Three in a row reach it."""
_NOT_ABOUT_THE_KIND = (StrongTurnReason.TOO_LONG, StrongTurnReason.WEAK_REFUSED_CALLER)
"""A draft that failed for these reasons says nothing of other turns of its kind."""


class TurnDraftingGovernor(Governor):
    def __init__(self, name: str, record: SyncedStoreEntry, measure: str | None, *, cautious: bool = False) -> None:
        """If `cautious`, time the strong model before the first draft, and hold reads until they have earned trust."""
        super().__init__(f"Drafting in {name!r}", record, measure)
        self._is_cautious = cautious and measure is not None
        self._first_timings = TurnSampler(0.25)
        self._later_timings = TurnSampler(0.005)
        self._drafted = 0

    def govern(self, plan: TurnPlan) -> TurnPlan:
        """Return the plan with the governor's say: no draft where drafting loses, or where a timing is due."""
        if plan.kind is None or plan.reason_not_to_draft or self._measure is None:
            return plan
        if self._is_cautious and not self.latency.known:
            return replace(plan, reason_not_to_draft=StrongTurnReason.TIMING)
        outlook = self.outlook(plan.kind)
        if outlook == GovernorAdvice.LOSING:
            return replace(plan, reason_not_to_draft=StrongTurnReason.DRAFTING_LOSES)
        if outlook == GovernorAdvice.PAYS and self._is_timing_due():
            return replace(plan, reason_not_to_draft=StrongTurnReason.TIMING)
        return replace(plan, is_retry=outlook == GovernorAdvice.RETRY)

    @property
    def latency(self) -> LatencyModel:
        return LatencyModel(self._record.value.get("pace", {}))

    @property
    def read_agreement(self) -> float:
        """The share of unreviewed reads that are of use. While few reads have been checked, all verdicts count."""
        verdicts = self._sums(ALL_TURNS, "accepted")
        reads = self._record.value.get("reads", {})
        agreed = verdicts.get("sum", 0) + reads.get("sum", 0)
        judged = verdicts.get("weight", 0) + reads.get("weight", 0)
        prior = (agreed + 1) / (judged + 1)
        return float((reads.get("sum", 0) + PRIOR_WEIGHT * prior) / (reads.get("weight", 0) + PRIOR_WEIGHT))

    @property
    def trusts_reads(self) -> bool:
        """Whether a read may go out unreviewed."""
        if not self._is_cautious:
            return True
        reads = self._record.value.get("reads", {})
        return bool(reads.get("sum", 0) / (reads.get("weight", 0) + 1) >= _TRUSTED_FROM)

    def learn_latency(self, record: TurnRecord) -> None:
        # Scores count too. The answer after one finds its prompt cached, so only the score shows the prefill's speed.
        for call in record.calls:
            if call.role != "draft" and call.is_measured and call.outcome != CallOutcome.UNUSABLE:
                self._record.edit(partial(_add_strong_call, call))

    def learn_turn(self, record: TurnRecord, savings: Savings) -> None:
        if record.plan.kind is None or record.call("draft") is None or record.outcome.reason in _NOT_ABOUT_THE_KIND:
            return
        observed = {}
        for measure, saving in savings.items():
            observed[measure] = saving.saved
            observed[baseline_of(measure)] = saving.alone
        if record.outcome.agreed is not None:
            observed["accepted"] = record.outcome.agreed
        self.observe(record.plan.kind, observed)

    def learn_read(self, *, agreed: bool) -> None:
        self._record.edit(lambda value: add_to(value.setdefault("reads", {}), agreed, _READ_DECAY))

    def _is_timing_due(self) -> bool:
        """While every draft is accepted, nothing else shows what an ordinary turn would take."""
        self._drafted += 1
        timings = self._later_timings if self.latency.known else self._first_timings
        return self._drafted > FEWEST_TRIES and timings.picks()


def _add_strong_call(call: CallRecord, estimates: Json) -> None:
    full_turn = call.outcome in (CallOutcome.USED, CallOutcome.REPLACED)
    LatencyModel(estimates.setdefault("pace", {})).learn(call.usage, call.seconds, full_turn=full_turn)
