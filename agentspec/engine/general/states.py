"""The saved states of a recurrent model. A state cannot be cut back by length, so work resumes from an earlier one."""

from collections import deque
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from agentspec.engine.arrays import Ints

_MIN_BOUNDARIES = 4
_MAX_STATES = 256
_STATES_PER_SEQUENCE = 3
"""A sequence keeps the state that a pass began from, one after the tokens that it read again, and one at its end."""


@dataclass(frozen=True, slots=True, eq=False)
class SavedRecurrentState:
    scope: str
    tokens: Ints
    """All that the model had read."""
    layers: list[Any]
    """transformers' cache layers. They are copied before use, and so never change."""


class RecurrentStateCache:
    """Keeps states of two kinds, and drops the least recently used of each.

    Boundaries are where a later request is likely to go on from. Working states are those of running sequences,
    which make a new one at every step.
    """

    def __init__(self, budget: int, state_bytes: int) -> None:
        each_kind = min(_MAX_STATES, budget // 2 // max(1, state_bytes))
        self.max_sequences = max(1, each_kind // _STATES_PER_SEQUENCE - 1)
        self._boundaries: deque[SavedRecurrentState] = deque(maxlen=max(_MIN_BOUNDARIES, each_kind))
        self._working: dict[int, deque[SavedRecurrentState]] = {}

    def latest(self, scope: str, tokens: Ints) -> SavedRecurrentState | None:
        """Find the state that has read the most of these tokens, and nothing else."""
        states = [*self._boundaries, *chain.from_iterable(self._working.values())]
        for state in sorted(states, key=lambda saved: -len(saved.tokens)):
            if state.scope == scope and np.array_equal(state.tokens, tokens[: len(state.tokens)]):
                if state in self._boundaries:
                    _put_last(self._boundaries, state)
                return state
        return None

    def add_boundary(self, state: SavedRecurrentState) -> None:
        for other in list(self._boundaries):
            if other.scope == state.scope and np.array_equal(other.tokens, state.tokens):
                self._boundaries.remove(other)
        self._boundaries.append(state)

    def add_working(self, sequence_id: int, state: SavedRecurrentState) -> None:
        own = self._working.pop(sequence_id, deque(maxlen=_STATES_PER_SEQUENCE))
        _put_last(own, state)
        self._working[sequence_id] = own
        # One more than can run, for a reply that has just ended.
        if len(self._working) > self.max_sequences + 1:
            del self._working[next(iter(self._working))]


def _put_last(states: deque[SavedRecurrentState], state: SavedRecurrentState) -> None:
    if state in states:
        states.remove(state)
    states.append(state)
