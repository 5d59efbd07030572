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
    """Holds keys and values in float32, or if `half` in int16 with a step for each."""

    def __init__(self, layers: int, kv_heads: int, head_dim: int, slots: int, *, half: bool) -> None:
        # An odd count of pages keeps the heads from sharing cache sets.
        pages = -(-slots // PAGE) | 1
        strips = -(-head_dim // PAGE)
        dtype = np.int16 if half else np.float32
        self.keys = _lazy_zeros((layers, kv_heads, pages, head_dim, PAGE), dtype)
        self.values = _lazy_zeros((layers, kv_heads, strips, pages * PAGE, PAGE), dtype)
        self.steps = _lazy_zeros((layers, kv_heads, 2, pages * PAGE), np.float32) if half else None
        # Each is [heads, runs of slots, ..., slots of a run], in words of whatever moves as one.
        heads = layers * kv_heads
        keys = self.keys.view(np.uint32).reshape(heads, pages, -1, PAGE)
        pair = 2 if half else 1
        self._views = [keys, self.values.reshape(heads * strips, -1, PAGE, pair)]
        if self.steps is not None:
            self._views.append(self.steps.reshape(2 * heads, pages, 1, PAGE))
        self._slot_sizes = [view[:, 0, :, 0].nbytes for view in self._views]
        self.slot_bytes = sum(self._slot_sizes)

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
        parts = np.split(data, count * np.cumsum(self._slot_sizes[:-1]))
        breaks = np.flatnonzero((np.diff(slots) != 1) | (slots[1:] % PAGE == 0)) + 1
        for start, end in pairwise([0, *breaks.tolist(), len(slots)]):
            tokens = slice(first + start, first + end)
            for view, part in zip(self._views, parts, strict=True):
                yield from _matching(view, part.view(view.dtype), int(slots[start]), tokens)


def _matching(view: NDArray[Any], data: NDArray[Any], slot: int, tokens: slice) -> Iterator[tuple[NDArray[Any], ...]]:
    """Yield matching views of one of the pool's arrays and of its data, for slots that follow `slot` in its page."""
    heads, _, numbers, run = view.shape
    size = tokens.stop - tokens.start
    if run == PAGE:
        lane = slot % PAGE
        yield view[:, slot // PAGE, :, lane : lane + size], data.reshape(heads, numbers, -1)[..., tokens]
        return
    by_token = data.reshape(heads, -1, numbers)[:, tokens]
    for skipped in range(min(run, size)):
        line, lane = divmod(slot + skipped, run)
        in_data = by_token[:, skipped::run]
        yield view[:, line : line + in_data.shape[1], :, lane], in_data


def _lazy_zeros(shape: tuple[int, ...], dtype: type[np.number[Any]]) -> NDArray[Any]:
    """Allocate zeros that take memory only once they are touched.

    numpy would ask for huge pages, and the first token would then take memory for the whole cache.
    """
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, dtype).reshape(shape)
