"""What the engine asks of a forward pass."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints

SMALLEST_CACHE = 256
"""No runner is given fewer slots."""


@dataclass(frozen=True, slots=True)
class SequenceChunk:
    """One sequence's rows in a pass."""

    tokens: Ints
    slots: Ints
    """Of the whole sequence so far. The last belong to `tokens`, and are written in this pass."""
    outputs: int
    """Logits are wanted for this many of the last rows."""
    scope: str = ""
    boundaries: frozenset[int] = frozenset()
    """The lengths at which a recurrent model should save its state."""
    long: bool = False
    """The sequence has outgrown the runner's `short_window`, which only a model with LongRoPE has."""
    sequence_id: int = 0

    def piece(self, start: int, end: int) -> "SequenceChunk":
        """Take the rows between these positions of the sequence."""
        length = len(self.slots)
        first = length - len(self.tokens)
        outputs = max(0, end - max(start, length - self.outputs))
        return replace(self, tokens=self.tokens[start - first : end - first], slots=self.slots[:end], outputs=outputs)


class ModelRunner(Protocol):
    description: str
    capacity: int
    """The number of KV slots."""
    prefill_chunk: int
    slot_bytes: int

    @property
    def identity(self) -> str:
        """Runners of one identity compute the same KV, and store it in the same form."""
        ...

    def forward(self, spans: list[SequenceChunk]) -> list[Floats]:
        """Logits of [outputs, vocabulary] for each span."""
        ...

    def read_kv(self, slots: Ints) -> NDArray[np.uint8]:
        """A copy of these slots. Another thread may ask for it during a pass that does not write them."""
        ...

    def write_kv(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        """Fills these slots with the tokens of such a copy, from its `first` on."""
        ...


@runtime_checkable
class StatefulRunner(Protocol):
    """A runner whose model has state beside its KV, so that KV alone does not let a sequence go on."""

    max_sequences: int
    """It has memory for the states of this many at once."""

    def resumable(self, scope: str, tokens: Ints) -> int:
        """Count the first of these tokens that a saved state has read."""
        ...


def by_span(logits: Floats, spans: list[SequenceChunk]) -> list[Floats]:
    return np.split(logits, list(accumulate(span.outputs for span in spans[:-1])))
