"""The saved states of a recurrent model. A state cannot be cut back by length, so work resumes from an earlier one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from agentspec.engine.arrays import Ints

_FEWEST_BOUNDARIES = 4
_MOST_BOUNDARIES = 256
_STATES_A_SEQUENCE = 3
"""The one that a pass began from, one after the tokens that it read again, and one at its end."""


@dataclass(frozen=True, slots=True, eq=False)
class SavedState:
    scope: str
    tokens: Ints
    """All that the model had read."""
    layers: list[Any]
    """transformers' cache layers. They are copied before use, and so never change."""


class SavedStates:
    """Keeps states of two kinds, and drops the least recently used of each.

    Boundaries are where a later request is likely to go on from. Working states are those of running sequences,
    which make a new one at every step.
    """

    def __init__(self, budget: int, state_bytes: int) -> None:
        each_kind = budget // 2 // max(1, state_bytes)
        self.max_sequences = max(1, each_kind // _STATES_A_SEQUENCE - 1)
        self._room = min(_MOST_BOUNDARIES, max(_FEWEST_BOUNDARIES, each_kind))
        self._boundaries: list[SavedState] = []
        self._working: list[SavedState] = []

    def latest(self, scope: str, tokens: Ints) -> SavedState | None:
        """Find the state that has read the most of these tokens, and nothing else."""
        for state in sorted(self._working + self._boundaries, key=lambda one: -len(one.tokens)):
            if state.scope == scope and np.array_equal(state.tokens, tokens[: len(state.tokens)]):
                kind = self._boundaries if state in self._boundaries else self._working
                kind.remove(state)
                kind.append(state)
                return state
        return None

    def add_boundary(self, state: SavedState) -> None:
        same = [
            one for one in self._boundaries if one.scope == state.scope and np.array_equal(one.tokens, state.tokens)
        ]
        self._boundaries = [one for one in self._boundaries if one not in same]
        self._boundaries.append(state)
        del self._boundaries[: -self._room]

    def add_working(self, state: SavedState) -> None:
        self._working.append(state)

    def trim_working(self, sequences: int) -> None:
        """Keep what this many sequences need, and the states of one more, such as a reply that has just ended."""
        del self._working[: -_STATES_A_SEQUENCE * (sequences + 1)]
