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
from agentspec.engine.costs import ForwardPassCostModel, ForwardPassShape
from agentspec.engine.drafting.base import DraftSource, TokenProposal
from agentspec.engine.drafting.calibration import AcceptanceCalibration, Evidence, evidence
from agentspec.engine.drafting.lookup import (
    EarlierReplyDraftSource,
    ForkHintDraftSource,
    PromptLookup,
    SchemaDraftSource,
)
from agentspec.engine.sequence import Sequence

_STEPS_AVERAGED = 32
_OFFSET_RATE = 0.2
_OFFSET_FADE = 0.99
_TRIAL_SHARE = 0.003
"""The share of all time that goes to asking a source that does not seem to pay, in case it has begun to."""
_INITIAL_BALANCE = 3
_MAX_BALANCE = 32
_ALLOWANCE = 0.005
"""What each step adds to the balance, in tokens' worth of time. It is the most that drafting loses in the long run."""
_MIN_ROW_COST = 0.05
"""The least cost of a row, as a share of a token's time: a noisy cost model can show a row as free."""


class _DraftSourceStats:
    """A draft source, with its calibration and its recent claims."""

    def __init__(self, source: DraftSource) -> None:
        self.source = source
        self.calibration = AcceptanceCalibration()
        self.claims = deque((evidence(TokenProposal(0, tenths / 10), []) for tenths in range(1, 11)), maxlen=24)


class _RatedTokenProposal(NamedTuple):
    stats: _DraftSourceStats
    token: int
    features: Evidence
    chance: float


@dataclass(slots=True)
class _SequenceDraftState:
    """How each source is doing on a sequence, and what the sequence's last draft was made from."""

    offsets: dict[_DraftSourceStats, float] = field(default_factory=dict)
    proposals: list[list[_RatedTokenProposal]] = field(default_factory=list)
    """The proposals for each position of the last draft, and the one at which it stopped."""
    rows: int = 1
    source_seconds: float = 0


class DraftController:
    """Builds each sequence's draft from the sources' guesses, for as long as a further row is likely to pay."""

    def __init__(
        self, cost_model: ForwardPassCostModel, sources: list[DraftSource], min_row_cost: float = _MIN_ROW_COST
    ) -> None:
        self._min_row_cost = min_row_cost
        self._cost_model = cost_model
        self._source_stats = list(map(_DraftSourceStats, sources))
        self._states: WeakKeyDictionary[Sequence, _SequenceDraftState] = WeakKeyDictionary()
        self._mean_rows = self._mean_tokens = 1.0
        self._mean_source_seconds = self._trial_seconds = 0.0
        self._balance = float(_INITIAL_BALANCE)

    def drafts(
        self, limits: dict[Sequence, int], shapes: dict[Sequence, ForwardPassShape]
    ) -> dict[Sequence, list[int]]:
        # The more streams share a pass, the less a token takes, and so the less a guess is worth.
        # A fork does not count, or it would slow its parent by more than its own rows.
        streams = [sequence for sequence in limits if sequence.parent is None] or list(limits)
        usual = [ForwardPassShape(self._mean_rows, sequence.length, self._mean_rows) for sequence in streams]
        token_seconds = (self._cost_model.seconds(usual) / len(streams) + self._mean_source_seconds) / self._mean_tokens
        self._trial_seconds += _TRIAL_SHARE * token_seconds * self._mean_tokens
        shapes = dict(shapes)
        drafts = {}
        for sequence, limit in limits.items():
            drafts[sequence] = self._draft(sequence, limit, shapes, token_seconds)
        return drafts

    def learn(self, sequence: Sequence, picked: list[int]) -> None:
        """Score every source at every position reached, whether or not its guess was drafted."""
        state = self._states[sequence]
        for proposals, token in zip(state.proposals, picked, strict=False):
            for proposal in proposals:
                stats = proposal.stats
                outcome = 1 if proposal.token == token else 0
                surprise = outcome - proposal.chance
                stats.calibration.learn(proposal.features, surprise)
                offset = state.offsets.get(stats, 0)
                state.offsets[stats] = _OFFSET_FADE * offset + _OFFSET_RATE * surprise
        self._balance = min(self._balance + len(picked) - 1 + _ALLOWANCE, _MAX_BALANCE)
        self._mean_rows += (state.rows - self._mean_rows) / _STEPS_AVERAGED
        self._mean_tokens += (len(picked) - self._mean_tokens) / _STEPS_AVERAGED
        self._mean_source_seconds += (state.source_seconds - self._mean_source_seconds) / _STEPS_AVERAGED

    def _draft(
        self, sequence: Sequence, limit: int, shapes: dict[Sequence, ForwardPassShape], token_seconds: float
    ) -> list[int]:
        """Draft for one sequence, and add its rows to `shapes`. `token_seconds` is what a token takes on average."""
        state = self._states.setdefault(sequence, _SequenceDraftState())
        state.proposals = []
        state.source_seconds = 0
        tokens = np.concatenate([sequence.tokens, np.empty(limit, np.int32)])
        end = sequence.length
        reach_chance = 1.0
        seconds = self._cost_model.seconds(shapes.values())
        while end < len(tokens):
            shape = shapes[sequence]
            longer = {sequence: ForwardPassShape(shape.rows + 1, shape.context, shape.outputs + 1)}
            row_seconds = max(
                self._cost_model.seconds((shapes | longer).values()) - seconds, self._min_row_cost * token_seconds
            )
            if reach_chance * token_seconds <= row_seconds:
                break
            asked = state.source_seconds
            affordable = self._balance * token_seconds >= row_seconds
            saving = reach_chance * token_seconds if affordable else 0.0
            proposals = self._collect_proposals(sequence, tokens[:end], state, saving, row_seconds)
            self._balance -= (state.source_seconds - asked) / token_seconds
            state.proposals.append(proposals)
            best = max(proposals, key=lambda proposal: proposal.chance, default=None)
            if best is None or not affordable or reach_chance * best.chance * token_seconds <= row_seconds:
                break
            tokens[end] = best.token
            end += 1
            reach_chance *= best.chance
            self._balance -= row_seconds / token_seconds
            shapes |= longer
            seconds = self._cost_model.seconds(shapes.values())
        sequence.drafting_seconds += state.source_seconds
        state.rows = 1 + end - sequence.length
        return list(tokens[sequence.length : end].tolist())

    def _collect_proposals(
        self, sequence: Sequence, tokens: Ints, state: _SequenceDraftState, saving: float, row_seconds: float
    ) -> list[_RatedTokenProposal]:
        """Collect proposals for the next token from the sources worth asking.

        `saving` is the seconds that a right guess here saves, and `row_seconds` is what its row adds to the pass.
        """
        guesses: dict[_DraftSourceStats, TokenProposal] = {}
        draft = tokens[sequence.length :].tolist()
        for stats in self._source_stats:
            cost = stats.source.seconds(sequence, tokens)
            if cost:
                if _expected_gain(stats, _rate_proposals(guesses, state), state, saving, row_seconds) <= cost:
                    if draft or self._trial_seconds < _catch_up_seconds(cost):
                        continue
                    self._trial_seconds = 0
                state.source_seconds += cost
            guess = stats.source.guess(sequence, tokens)
            if guess and (sequence.grammar is None or sequence.grammar.allows([*draft, guess.token])):
                guesses[stats] = guess
                if cost:
                    stats.claims.append(evidence(guess, []))
        return _rate_proposals(guesses, state)


def lookups() -> list[DraftSource]:
    return [ForkHintDraftSource(), PromptLookup(), EarlierReplyDraftSource(), SchemaDraftSource()]


def _catch_up_seconds(cost: float) -> float:
    """Return the cost of trying an idle source. It must read the recent tokens, and a lone trial bears all of that."""
    return 16 * cost


def _rate_proposals(
    guesses: dict[_DraftSourceStats, TokenProposal], state: _SequenceDraftState
) -> list[_RatedTokenProposal]:
    proposals = []
    for stats, guess in guesses.items():
        features = evidence(guess, [other for source, other in guesses.items() if source is not stats])
        chance = stats.calibration.chance(features, state.offsets.get(stats, 0))
        proposals.append(_RatedTokenProposal(stats, guess.token, features, chance))
    return proposals


def _expected_gain(
    stats: _DraftSourceStats,
    known: list[_RatedTokenProposal],
    state: _SequenceDraftState,
    saving: float,
    row_seconds: float,
) -> float:
    """Return the seconds that asking this source should save, if its claim is like its recent ones."""
    without = max([0, *(proposal.chance * saving - row_seconds for proposal in known)])
    chances = [stats.calibration.chance(claim, state.offsets.get(stats, 0)) for claim in stats.claims]
    return sum(max(0, chance * saving - row_seconds - without) for chance in chances) / len(chances)
