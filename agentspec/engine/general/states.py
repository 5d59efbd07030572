"""The saved states of a recurrent model. A state cannot be cut back by length, so work resumes from an earlier one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from agentspec.engine.arrays import Ints

BOUNDARY_BYTES = 1_000_000_000
_FEWEST_BOUNDARIES, _MOST_BOUNDARIES = 4, 256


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

    def __init__(self, state_bytes: int) -> None:
        self._room = min(_MOST_BOUNDARIES, max(_FEWEST_BOUNDARIES, BOUNDARY_BYTES // max(1, state_bytes)))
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

    def trim_working(self, count: int) -> None:
        del self._working[:-count]
