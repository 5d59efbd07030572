"""Small passes, padded to a few sizes and run on buffers that never move. `capture` turns each size into a graph."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from agentspec.engine.gpu.layout import BUCKETS, DeviceBatch, KernelLaunchSizes
from agentspec.engine.gpu.model import GpuModel
from agentspec.engine.gpu.reference import compare
from agentspec.engine.gpu.transfer import staged
from agentspec.engine.runners.base import SequenceChunk

Work = Callable[[], object]
Capture = Callable[[Work], Work]
"""Returns a function that repeats the work's launches, without its Python."""

_TABLE_LENGTH = 1 << 22


class CudaGraphPasses:
    def __init__(self, model: GpuModel, capture: Capture) -> None:
        """Capture a graph for each size, and raise if its replay differs from the same pass run plainly.

        The check writes to the first slots.
        """
        self._model = model
        self._table = torch.zeros(_TABLE_LENGTH, dtype=torch.int32, device=model.device)
        self._hidden = model.weights.embedding.new_zeros(BUCKETS[-1], model.weights.geometry.width)
        self._replays: dict[KernelLaunchSizes, tuple[Work, DeviceBatch]] = {}
        # The largest first, so that the others' scratch memory fits in its own.
        for launch in filter(None, map(model.layout.bucket, reversed(BUCKETS))):
            self._fill([], launch)
            batch = DeviceBatch.over(self._table, launch)
            self._replays[launch] = capture(partial(self._compute, batch)), batch
        for size in BUCKETS:
            self._check(size)

    def run(self, chunks: list[SequenceChunk]) -> tuple[torch.Tensor, DeviceBatch] | None:
        """Return the hidden states, valid until the next run, and the batch. Return None if the pass is too large."""
        launch = self._model.layout.frame(chunks)
        if launch not in self._replays or not self._fill(chunks, launch):
            return None
        replay, batch = self._replays[launch]
        replay()
        return self._hidden[: launch.rows], batch

    def _fill(self, chunks: list[SequenceChunk], launch: KernelLaunchSizes) -> bool:
        table = self._model.layout.table(chunks, launch)
        if len(table) > len(self._table):
            return False
        self._table[: len(table)].copy_(staged(table, self._model.device), non_blocking=True)
        return True

    def _compute(self, batch: DeviceBatch) -> None:
        self._hidden[: batch.launch.rows].copy_(self._model.hidden(batch))

    def _check(self, size: int) -> None:
        model = self._model
        rows = size // 2 + 1
        tokens = np.arange(size, size + rows, dtype=np.int32) % model.weights.geometry.vocabulary
        context = min(model.capacity, len(model.weights.layers[0].rotation.angles), 2 * BUCKETS[-1])
        chunks = [SequenceChunk(tokens[:context], np.arange(context, dtype=np.int32), 0)]
        replayed = self.run(chunks)
        if replayed:
            compare(replayed[0], model.hidden(model.batch(chunks)))
