"""KV memory in the layout that the C kernels read."""

import math
import mmap
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.arrays import Ints
from agentspec.engine.kernels.packing import PAGE


class KvPool:
    def __init__(self, layers: int, kv_heads: int, head_dim: int, slots: int, *, half: bool) -> None:
        # An odd count of pages keeps the heads from sharing cache sets.
        pages = -(-slots // PAGE) | 1
        dtype = np.float16 if half else np.float32
        self.keys = _lazy_zeros((layers, kv_heads, pages, head_dim, PAGE), dtype)
        self.values = _lazy_zeros((layers, kv_heads, -(-head_dim // PAGE), pages * PAGE, PAGE), dtype)
        self._key_numbers = layers * kv_heads * head_dim
        self.slot_bytes = (self._key_numbers + self.values[:, :, :, 0].size) * self.keys.itemsize

    def read(self, slots: Ints) -> NDArray[np.uint8]:
        data = np.empty(len(slots) * self.slot_bytes, np.uint8)
        for in_pool, in_data in self._pairs(slots, data):
            in_data[...] = in_pool
        return data

    def write(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        """Fill these slots from `data`, which was read from a run of tokens, starting at its `first` token."""
        for in_pool, in_data in self._pairs(slots, data, first):
            in_pool[...] = in_data

    def _pairs(self, slots: Ints, data: NDArray[np.uint8], first: int = 0) -> Iterator[tuple[NDArray[Any], ...]]:
        """Yield matching views of the pool and of `data`, for each run of slots within a page."""
        count = len(data) // self.slot_bytes
        keys, values = np.split(data.view(self.keys.dtype), [count * self._key_numbers])
        keys = keys.reshape(*self.keys.shape[:2], -1, count)
        values = values.reshape(*self.values.shape[:3], count, PAGE)
        breaks = np.flatnonzero((np.diff(slots) != 1) | (slots[1:] % PAGE == 0)) + 1
        for start, end in pairwise([0, *breaks.tolist(), len(slots)]):
            slot = int(slots[start])
            size = end - start
            tokens = slice(first + start, first + end)
            yield self.keys[:, :, slot // PAGE, :, slot % PAGE : slot % PAGE + size], keys[..., tokens]
            yield self.values[:, :, :, slot : slot + size], values[:, :, :, tokens]


def _lazy_zeros(shape: tuple[int, ...], dtype: type[np.floating[Any]]) -> NDArray[Any]:
    """Allocate zeros that take memory only once they are touched.

    numpy would ask for huge pages, and the first token would then take memory for the whole cache.
    """
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, dtype).reshape(shape)
