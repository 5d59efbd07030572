"""Chooses which sources to ask, whose guess to take, and when to stop.

A row is drafted if the chance that it is reached and accepted, times the seconds that a token takes on average, is
more than the seconds that the row adds to the pass. That rule maximises tokens a second.

Text can be built to defeat any estimate, so rows are also paid for from a balance of what drafts have really saved.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from agentspec.engine.arrays import Ints
from agentspec.engine.costs import PassCostModel, PassShape
from agentspec.engine.drafting.base import DraftSource, TokenProposal
from agentspec.engine.drafting.calibration import AcceptanceCalibration, Evidence, evidence
from agentspec.engine.drafting.lookup import EarlierReplyLookup, HintLookup, PromptLookup, SchemaLookup
from agentspec.engine.sequence import Sequence

_STEPS_AVERAGED = 32
_OFFSET_RATE = 0.2
_OFFSET_FADE = 0.99
_TRIAL_SHARE = 0.003
"""Of all time, for asking a source that does not seem to pay, in case it has begun to."""
_FIRST_BALANCE = 3
_MOST_BALANCE = 32
_ALLOWANCE = 0.005
"""In tokens' worth. The allowance comes with every step, and so is the most that drafting can lose in the long run."""
_NEVER_BELOW = 0.05
"""A least cost for a row, as a share of a token's worth: a noisy curve can show a row as free."""


class _SourceStats:
    """What is known of a source."""

    def __init__(self, source: DraftSource) -> None:
        self.source = source
        self.calibration = AcceptanceCalibration()
        self.claims = deque((evidence(TokenProposal(0, tenths / 10), []) for tenths in range(1, 11)), maxlen=24)


class _RatedProposal(NamedTuple):
    record: _SourceStats
    token: int
    seen: Evidence
    chance: float


@dataclass(slots=True)
class _SequenceDraftState:
    """What is known of a sequence."""

    offsets: dict[_SourceStats, float] = field(default_factory=dict)
    opinions: list[list[_RatedProposal]] = field(default_factory=list)
    """For each position of the last draft, and the one at which it stopped."""
    rows: int = 1
    asking_seconds: float = 0


class DraftController:
    def __init__(self, curve: PassCostModel, sources: list[DraftSource]) -> None:
        self._curve = curve
        self._records = list(map(_SourceStats, sources))
        self._standings: WeakKeyDictionary[Sequence, _SequenceDraftState] = WeakKeyDictionary()
        self._usual_rows = self._usual_tokens = 1.0
        self._usual_asking = self._trial_seconds = 0.0
        self._balance = float(_FIRST_BALANCE)

    def drafts(self, limits: dict[Sequence, int], shapes: dict[Sequence, PassShape]) -> dict[Sequence, list[int]]:
        # The more streams share a pass, the less a token takes, and so the less a guess is worth.
        # A fork does not count, or it would slow its parent by more than its own rows.
        streams = [sequence for sequence in limits if sequence.parent is None] or list(limits)
        usual = [PassShape(self._usual_rows, sequence.length, self._usual_rows) for sequence in streams]
        worth = (self._curve.seconds(usual) / len(streams) + self._usual_asking) / self._usual_tokens
        self._trial_seconds += _TRIAL_SHARE * worth * self._usual_tokens
        shapes = dict(shapes)
        drafts = {}
        for sequence, limit in limits.items():
            drafts[sequence] = self._draft(sequence, limit, shapes, worth)
        return drafts

    def learn(self, sequence: Sequence, picked: list[int]) -> None:
        """Every source is scored at every position reached, whether or not its guess was drafted."""
        standing = self._standings[sequence]
        for opinions, token in zip(standing.opinions, picked, strict=False):
            for opinion in opinions:
                record = opinion.record
                surprise = (opinion.token == token) - opinion.chance
                record.calibration.learn(opinion.seen, surprise)
                standing.offsets[record] = _OFFSET_FADE * standing.offsets.get(record, 0) + _OFFSET_RATE * surprise
        self._balance = min(self._balance + len(picked) - 1 + _ALLOWANCE, _MOST_BALANCE)
        self._usual_rows += (standing.rows - self._usual_rows) / _STEPS_AVERAGED
        self._usual_tokens += (len(picked) - self._usual_tokens) / _STEPS_AVERAGED
        self._usual_asking += (standing.asking_seconds - self._usual_asking) / _STEPS_AVERAGED

    def _draft(self, sequence: Sequence, limit: int, shapes: dict[Sequence, PassShape], worth: float) -> list[int]:
        """Adds its rows to `shapes`."""
        standing = self._standings.setdefault(sequence, _SequenceDraftState())
        standing.opinions = []
        standing.asking_seconds = 0
        tokens = np.concatenate([sequence.tokens, np.empty(limit, np.int32)])
        end = sequence.length
        reach = 1.0
        seconds = self._curve.seconds(shapes.values())
        while end < len(tokens):
            shape = shapes[sequence]
            longer = {sequence: PassShape(shape.rows + 1, shape.context, shape.outputs + 1)}
            row = max(self._curve.seconds((shapes | longer).values()) - seconds, _NEVER_BELOW * worth)
            if reach * worth <= row:
                break
            asked = standing.asking_seconds
            affordable = self._balance * worth >= row
            opinions = self._ask(sequence, tokens[:end], standing, reach * worth * affordable, row)
            self._balance -= (standing.asking_seconds - asked) / worth
            standing.opinions.append(opinions)
            best = max(opinions, key=lambda opinion: opinion.chance, default=None)
            if best is None or not affordable or reach * best.chance * worth <= row:
                break
            tokens[end] = best.token
            end = end + 1
            reach = reach * best.chance
            self._balance -= row / worth
            shapes |= longer
            seconds = self._curve.seconds(shapes.values())
        sequence.drafting_seconds += standing.asking_seconds
        standing.rows = 1 + end - sequence.length
        return list(tokens[sequence.length : end].tolist())

    def _ask(
        self, sequence: Sequence, tokens: Ints, standing: _SequenceDraftState, prize: float, row: float
    ) -> list[_RatedProposal]:
        """`prize`: the seconds that a right guess here saves."""
        guesses: dict[_SourceStats, TokenProposal] = {}
        draft = tokens[sequence.length :].tolist()
        for record in self._records:
            if cost := record.source.seconds(sequence, tokens):
                if _gain(record, _opinions(guesses, standing), standing, prize, row) <= cost:
                    if draft or self._trial_seconds < _catching_up(cost):
                        continue
                    self._trial_seconds = 0
                standing.asking_seconds += cost
            guess = record.source.guess(sequence, tokens)
            if guess and (sequence.grammar is None or sequence.grammar.allows([*draft, guess.token])):
                guesses[record] = guess
                if cost:
                    record.claims.append(evidence(guess, []))
        return _opinions(guesses, standing)


def lookups() -> list[DraftSource]:
    return [HintLookup(), PromptLookup(), EarlierReplyLookup(), SchemaLookup()]


def _catching_up(cost: float) -> float:
    """A source that has lain idle must read the recent tokens, and a lone trial bears all of that."""
    return 16 * cost


def _opinions(guesses: dict[_SourceStats, TokenProposal], standing: _SequenceDraftState) -> list[_RatedProposal]:
    opinions = []
    for record, guess in guesses.items():
        seen = evidence(guess, [other for source, other in guesses.items() if source is not record])
        opinions.append(
            _RatedProposal(record, guess.token, seen, record.calibration.chance(seen, standing.offsets.get(record, 0)))
        )
    return opinions


def _gain(
    record: _SourceStats, known: list[_RatedProposal], standing: _SequenceDraftState, prize: float, row: float
) -> float:
    """The seconds that asking this source should save, if its claim is like its recent ones."""
    without = max([0, *(opinion.chance * prize - row for opinion in known)])
    chances = [record.calibration.chance(claim, standing.offsets.get(record, 0)) for claim in record.claims]
    return sum(max(0, chance * prize - row - without) for chance in chances) / len(chances)
