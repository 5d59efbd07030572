"""Tracks which KV slots are free. A slot holds one token's keys and values."""

import numpy as np

from agentspec.engine.arrays import Ints


class FreeKvSlots:
    def __init__(self, capacity: int) -> None:
        self.count = capacity
        self._is_free = np.ones(capacity, np.bool_)

    def take(self, count: int) -> Ints:
        """Take the lowest free slots, so that they come in runs: attention reads neighbours together."""
        if count > self.count:
            raise RuntimeError(f"{count} slots were asked for, and {self.count} are free")
        first = int(self._is_free.argmax())
        is_one_run = self._is_free[first : first + count].all()
        slots = np.arange(first, first + count, dtype=np.int32) if is_one_run else self.all()[:count]
        self._is_free[slots] = False
        self.count -= count
        return slots

    def give_back(self, slots: Ints) -> None:
        self._is_free[slots] = True
        self.count += len(slots)

    def all(self) -> Ints:
        return np.flatnonzero(self._is_free).astype(np.int32)
