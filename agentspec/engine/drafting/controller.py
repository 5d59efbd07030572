"""Chooses which sources to ask, whose guess to take, and when to stop.

A row is drafted if the chance that it is reached and accepted, times the seconds that a token takes on average, is
more than the seconds that the row adds to the pass. That rule maximises tokens a second.

Text can be built to defeat any estimate, so rows are also paid for from a balance of what drafts have really saved.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from agentspec.engine.costs import ForwardPassCostModel, ForwardPassShape
from agentspec.engine.drafting.base import DraftSource, TokenProposal
from agentspec.engine.drafting.calibration import AcceptanceCalibration, Evidence, TokenCalibration, evidence
from agentspec.engine.drafting.lookup import ForkHintDraftSource, PromptLookup, SchemaDraftSource
from agentspec.engine.sequence import Sequence

_STEPS_AVERAGED = 32
_CALLERS_KEPT = 32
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
_MIN_STREAM_SHARE = 0.001
"""The least share of a pass that its streams are taken to cost, for the same reason."""


class _DraftSourceStats:
    """A draft source, with its calibration and its recent claims."""

    def __init__(self, source: DraftSource) -> None:
        self.source = source
        self.calibration = AcceptanceCalibration()
        self.claims = deque((evidence(TokenProposal(0, tenths / 10), []) for tenths in range(1, 11)), maxlen=24)


class _RatedTokenProposal(NamedTuple):
    stats: _DraftSourceStats
    guess: TokenProposal
    features: Evidence
    chance: float


_DraftPosition = tuple[int, int, float, list[_RatedTokenProposal]]
"""The token before a position, the guess for it, its chance, and the proposals. A token of a run has no proposals."""


@dataclass(slots=True)
class _SequenceDraftState:
    """How each source is doing on a sequence, and what the sequence's last draft was made from."""

    token_calibration: TokenCalibration
    offsets: dict[_DraftSourceStats, float] = field(default_factory=dict)
    positions: list[_DraftPosition] = field(default_factory=list)
    """The positions of the last draft, and the one at which it stopped."""
    run: list[int] = field(default_factory=list)
    """The text that the reply seems to be copying, from the position `run_start` on."""
    run_start: int = 0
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
        # It is learned from a caller's text, so it must not shape the drafts of another.
        self._token_calibration_of: Callable[[str], TokenCalibration] = lru_cache(_CALLERS_KEPT)(
            lambda scope: TokenCalibration()
        )
        self._states: WeakKeyDictionary[Sequence, _SequenceDraftState] = WeakKeyDictionary()
        self._mean_rows = self._mean_tokens = 1.0
        self._mean_source_seconds = self._trial_seconds = 0.0
        self._balance = float(_INITIAL_BALANCE)

    def drafts(
        self, limits: dict[Sequence, int], shapes: dict[Sequence, ForwardPassShape]
    ) -> dict[Sequence, list[int]]:
        token_seconds = self._token_seconds(limits, shapes)
        self._trial_seconds += _TRIAL_SHARE * token_seconds * self._mean_tokens
        pass_rows = sum(shape.rows for shape in shapes.values())
        drafts = {}
        for sequence, limit in limits.items():
            row_seconds = self._cost_model.row_seconds(pass_rows, shapes[sequence])
            drafts[sequence] = self._draft(sequence, limit, row_seconds, token_seconds)
            pass_rows += len(drafts[sequence])
        return drafts

    def learn(self, sequence: Sequence, picked: list[int]) -> None:
        """Score every source at every position reached, whether or not its guess was drafted."""
        state = self._states[sequence]
        for (previous, guessed, chance, proposals), token in zip(state.positions, picked, strict=False):
            if not proposals:
                state.token_calibration.learn_run(previous, guessed, (guessed == token) - chance)
                continue
            state.token_calibration.learn(previous, guessed, (guessed == token) - chance)
            for proposal in proposals:
                stats = proposal.stats
                surprise = (proposal.guess.token == token) - proposal.chance
                stats.calibration.learn(proposal.features, surprise)
                offset = state.offsets.get(stats, 0)
                state.offsets[stats] = _OFFSET_FADE * offset + _OFFSET_RATE * surprise
        self._balance = min(self._balance + len(picked) - 1 + _ALLOWANCE, _MAX_BALANCE)
        self._mean_rows += (state.rows - self._mean_rows) / _STEPS_AVERAGED
        self._mean_tokens += (len(picked) - self._mean_tokens) / _STEPS_AVERAGED
        self._mean_source_seconds += (state.source_seconds - self._mean_source_seconds) / _STEPS_AVERAGED

    def _token_seconds(self, limits: dict[Sequence, int], shapes: dict[Sequence, ForwardPassShape]) -> float:
        """Return what a token adds to the time of all requests on average, which is what a right guess saves."""
        # The more streams share a pass, the less a token takes, and so the less a guess is worth.
        # A fork does not count, or it would slow its parent by more than its own rows.
        streams = [sequence for sequence in limits if sequence.parent is None] or list(limits)
        usual = [ForwardPassShape(self._mean_rows, sequence.length, self._mean_rows) for sequence in streams]
        prompts = [shape for sequence, shape in shapes.items() if sequence not in limits]
        seconds = self._cost_model.seconds(usual + prompts)
        if prompts:
            # Their pass reads the weights in any case.
            seconds = max(seconds - self._cost_model.seconds(prompts), _MIN_STREAM_SHARE * seconds)
        return (seconds / len(streams) + self._mean_source_seconds) / self._mean_tokens

    def _draft(self, sequence: Sequence, limit: int, row_seconds: Iterator[float], token_seconds: float) -> list[int]:
        """Draft for one sequence. `row_seconds` yields what each further row adds to the pass."""
        state = self._states.get(sequence)
        if state is None:
            state = self._states[sequence] = _SequenceDraftState(self._token_calibration_of(sequence.scope))
        state.positions = []
        state.source_seconds = 0
        draft: list[int] = []
        previous = int(sequence.tokens[-1])
        run = iter(_rest_of_run(sequence, state))
        reach_chance = 1.0
        for seconds in islice(row_seconds, max(limit, 0)):
            row_cost = max(seconds / token_seconds, self._min_row_cost)
            if reach_chance <= row_cost:
                break
            affordable = self._balance >= row_cost
            token = next(run, None)
            if token is None:
                asked = state.source_seconds
                saving = reach_chance * token_seconds if affordable else 0.0
                proposals = self._collect_proposals(sequence, draft, state, saving, row_cost * token_seconds)
                self._balance -= (state.source_seconds - asked) / token_seconds
                if not proposals:
                    break
                _, guess, _, chance = max(proposals, key=lambda proposal: proposal.chance)
                token = guess.token
                run = iter(_start_run(sequence, state, draft, guess))
            else:
                proposals = []
                chance = state.token_calibration.run_chance(previous, token)
            state.positions.append((previous, token, chance, proposals))
            reach_chance *= chance
            # The model picks an end token from the row before it, and nothing follows one.
            if not affordable or reach_chance <= row_cost or token in sequence.end_tokens:
                break
            draft.append(token)
            previous = token
            self._balance -= row_cost
        sequence.drafting_seconds += state.source_seconds
        state.rows = 1 + len(draft)
        return draft

    def _collect_proposals(
        self, sequence: Sequence, draft: list[int], state: _SequenceDraftState, saving: float, row_seconds: float
    ) -> list[_RatedTokenProposal]:
        """Collect proposals for the token after `draft` from the sources worth asking.

        `saving` is the seconds that a right guess here saves, and `row_seconds` is what its row adds to the pass.
        """
        guesses: dict[_DraftSourceStats, TokenProposal] = {}
        tokens = sequence.with_draft(draft)
        previous = int(tokens[-1])
        for stats in self._source_stats:
            cost = stats.source.seconds(sequence, tokens)
            if cost:
                known = _rate_proposals(guesses, previous, state)
                if _expected_gain(stats, known, state, saving, row_seconds) <= cost:
                    if draft or self._trial_seconds < _catch_up_seconds(cost):
                        continue
                    self._trial_seconds = 0
                state.source_seconds += cost
            guess = stats.source.guess(sequence, tokens)
            if guess and (sequence.grammar is None or sequence.grammar.allows([*draft, guess.token])):
                guesses[stats] = guess
                if cost:
                    stats.claims.append(evidence(guess, []))
        return _rate_proposals(guesses, previous, state)


def lookups() -> list[DraftSource]:
    return [ForkHintDraftSource(), PromptLookup(), SchemaDraftSource()]


def _start_run(sequence: Sequence, state: _SequenceDraftState, draft: list[int], guess: TokenProposal) -> list[int]:
    """Keep the guess's run for later steps, and return it. One that leaves the grammar is dropped."""
    state.run = []
    if not guess.run:
        return []
    run = list(guess.run[: sequence.before_end(guess.run)])
    expected = [*draft, guess.token, *run]
    if sequence.grammar and not sequence.grammar.allows(expected):
        return []
    state.run = expected
    state.run_start = sequence.length
    return run


def _rest_of_run(sequence: Sequence, state: _SequenceDraftState) -> list[int]:
    """Return what is left of an earlier step's run, if the reply has followed it so far."""
    count = sequence.length - state.run_start
    if count < len(state.run) and sequence.tokens[state.run_start :].tolist() == state.run[:count]:
        return state.run[count:]
    return []


def _catch_up_seconds(cost: float) -> float:
    """Return the cost of trying an idle source. It must read the recent tokens, and a lone trial bears all of that."""
    return 16 * cost


def _rate_proposals(
    guesses: dict[_DraftSourceStats, TokenProposal], previous: int, state: _SequenceDraftState
) -> list[_RatedTokenProposal]:
    proposals = []
    for stats, guess in guesses.items():
        features = evidence(guess, [other for source, other in guesses.items() if source is not stats])
        offset = state.offsets.get(stats, 0) + state.token_calibration.offset(previous, guess.token)
        proposals.append(_RatedTokenProposal(stats, guess, features, stats.calibration.chance(features, offset)))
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
