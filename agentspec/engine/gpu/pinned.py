"""Blocks of KV in pinned host memory. Copies are queued in order with the passes, so the host never waits for one."""

import logging

import torch

from agentspec.engine.arrays import Ints
from agentspec.engine.gpu.transfer import read_slots, write_slots
from agentspec.engine.spill.blocks import BLOCK

log = logging.getLogger(__name__)

_SLAB_BYTES = 1 << 28
"""torch rounds a pinned allocation up to a power of two."""


class PinnedKvBlocks:
    def __init__(self, pool: torch.Tensor, budget: int) -> None:
        self._pool = pool
        self._blocks: list[torch.Tensor] = []
        shape = (*pool.shape[:2], BLOCK, *pool.shape[3:])
        size = BLOCK * pool[:, :, 0].nbytes
        while (slab := min(budget, max(_SLAB_BYTES, 2 * size))) >= size:
            slab = 1 << (slab.bit_length() - 1)
            try:
                self._blocks += torch.empty(slab // size, *shape, dtype=pool.dtype, pin_memory=pool.is_cuda).unbind()
            except RuntimeError as error:
                log.warning("Only %.1f GB could be pinned for KV: %s", self.count * size / 1e9, error)
                break
            budget -= slab

    @property
    def count(self) -> int:
        return len(self._blocks)

    def save(self, place: int, slots: Ints) -> None:
        self._blocks[place].copy_(read_slots(self._pool, slots), non_blocking=True)

    def load(self, place: int, slots: Ints, first: int) -> None:
        write_slots(self._pool, slots, self._blocks[place].to(self._pool.device, non_blocking=True), first)
