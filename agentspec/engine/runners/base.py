"""The protocol of a model runner, and its input."""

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
    """The KV slots of the whole sequence so far. The last belong to `tokens`, and are written in this pass."""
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
    """Runs a model's forward pass over a pool of KV slots."""

    description: str
    capacity: int
    """The number of KV slots."""
    prefill_chunk: int
    slot_bytes: int

    @property
    def identity(self) -> str:
        """Return a name shared only by runners that compute the same KV, and store it in the same form."""
        ...

    def forward(self, chunks: list[SequenceChunk]) -> list[Floats]:
        """Return logits of [outputs, vocabulary] for each chunk."""
        ...

    def read_kv(self, slots: Ints) -> NDArray[np.uint8]:
        """Return a copy of these slots. Another thread may call this during a pass that does not write them."""
        ...

    def write_kv(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        """Fill these slots with the tokens of a copy from `read_kv`, from its `first` token on."""
        ...


@runtime_checkable
class RecurrentModelRunner(Protocol):
    """A runner whose model has state beside its KV, so that KV alone does not let a sequence go on."""

    max_sequences: int
    """It has memory for the states of this many at once."""

    def resumable(self, scope: str, tokens: Ints) -> int:
        """Count the first of these tokens that a saved state has read."""
        ...


def split_by_chunk(logits: Floats, chunks: list[SequenceChunk]) -> list[Floats]:
    """Split a pass's logits into those of each chunk."""
    return np.split(logits, list(accumulate(chunk.outputs for chunk in chunks[:-1])))
