"""Keeps what a device evicts in host memory, from where it returns sooner than from disk."""

from collections import OrderedDict
from typing import Protocol

from agentspec.engine.arrays import Ints
from agentspec.engine.sequence import Sequence
from agentspec.engine.spill.blocks import BLOCK, block_keys, rest_of_block


class HostKvBlocks(Protocol):
    """Host memory with `count` places, each for one block. A copy takes effect before any later pass or copy."""

    @property
    def count(self) -> int: ...

    def save(self, place: int, slots: Ints) -> None: ...

    def load(self, place: int, slots: Ints, first: int) -> None:
        """Fill these slots with the block's tokens, from its `first` on."""
        ...


class HostKvCache:
    def __init__(self, blocks: HostKvBlocks) -> None:
        self._blocks = blocks
        self._free = list(range(blocks.count))
        self._places: OrderedDict[str, int] = OrderedDict()

    def keep(self, scope: str, tokens: Ints, slots: Ints, first: int) -> None:
        """Copy a prefix's blocks to host memory, before it loses its slots from `first` on."""
        keys = block_keys("", scope, tokens)
        # The beginning comes last and so stays longest: a block is of use only after all those before it.
        for index in reversed(range(first // BLOCK, len(keys))[: self._blocks.count]):
            key = keys[index]
            if key in self._places:
                self._places.move_to_end(key)
                continue
            if not self._free:
                self._free.append(self._places.popitem(last=False)[1])
            self._blocks.save(self._free[-1], slots[index * BLOCK : (index + 1) * BLOCK])
            self._places[key] = self._free.pop()

    def restore(self, sequence: Sequence) -> None:
        """Fill as many of the sequence's next slots as host memory has blocks for."""
        for key in block_keys("", sequence.kv_scope, sequence.tokens)[sequence.computed // BLOCK :]:
            slots, first = rest_of_block(sequence)
            if key not in self._places or not len(slots):
                break
            self._blocks.load(self._places[key], slots, first)
            sequence.computed += len(slots)
