"""A spec's forward pass on an NVIDIA card, by whichever fast paths are on."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from agentspec.core.errors import DeviceLostError
from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.gpu.capture import CudaGraphCapture
from agentspec.engine.gpu.fixed_passes import Capture, CudaGraphPasses
from agentspec.engine.gpu.model import GpuModel
from agentspec.engine.gpu.paths import PATHS, GpuFastPathStatus, warn_off
from agentspec.engine.gpu.pinned import PinnedKvBlocks
from agentspec.engine.gpu.sampling import DeviceSampling
from agentspec.engine.gpu.self_tests import problem_in
from agentspec.engine.gpu.transfer import read_slots, upload, using, write_slots
from agentspec.engine.gpu.weights import GpuWeights
from agentspec.engine.picking import SamplingRequest, SamplingResult, answers_on_host
from agentspec.engine.runners.base import SequenceChunk, split_by_chunk

# Raise it with any change to the pool's layout: stored KV must then be a miss.
_LAYOUT = 1


class GpuRunner:
    prefill_chunk = 2048

    def __init__(
        self,
        weights: GpuWeights,
        capacity: int,
        paths: dict[str, GpuFastPathStatus],
        digest: Callable[[], str],
        new_capture: Callable[[], Capture] = CudaGraphCapture,
    ) -> None:
        """Set up the runner. `digest` hashes the weights, and is called only if KV is to be stored."""
        self.capacity = capacity
        self.paths = dict(paths)
        self._digest = digest
        triton_int4 = weights.int4_matrices > 0 and paths["int4"].on
        self._model = GpuModel(
            weights, capacity, triton_attention=paths["attention"].on, fused=paths["fused"].on, triton_int4=triton_int4
        )
        self._device = self._model.device
        self._pool = self._model.pool
        self.slot_bytes = self._pool[:, :, 0].nbytes
        self._graphs = None
        if paths["graphs"].on:
            try:
                with using(self._device):
                    self._graphs = CudaGraphPasses(self._model, new_capture())
            except DeviceLostError:
                raise
            except Exception as error:  # the self-test's model had one layer, and this one may fail for want of memory
                self.paths["graphs"] = GpuFastPathStatus(False, problem_in(error))
                warn_off("graphs", self.paths["graphs"].why)
        on = ", ".join(PATHS[name] for name, status in self.paths.items() if status.on)
        self.description = f"{weights.precision} weights on {self._device} ({on or 'torch alone'})"

    @cached_property
    def identity(self) -> str:
        return f"gpu {_LAYOUT} {self._pool.dtype} {self._model.weights.int4_matrices} {self._digest()}"

    def forward(self, chunks: list[SequenceChunk]) -> list[Floats]:
        with using(self._device):
            return split_by_chunk(self._logits(chunks).cpu().float().numpy(), chunks)

    def answer(self, chunks: list[SequenceChunk], requests: list[SamplingRequest]) -> list[SamplingResult]:
        """Run a pass and sample from it, on the device if that fast path is on."""
        if not self.paths["sampling"].on:
            return answers_on_host(self, chunks, requests)
        with using(self._device):
            return DeviceSampling(self._logits(chunks), requests).answers()

    def host_blocks(self, budget: int) -> PinnedKvBlocks | None:
        if not self.paths["host_cache"].on:
            return None
        with using(self._device):
            blocks = PinnedKvBlocks(self._pool, budget)
        return blocks if blocks.count else None

    def read_kv(self, slots: Ints) -> NDArray[np.uint8]:
        return read_slots(self._pool, slots).flatten().view(torch.uint8).cpu().numpy()

    def write_kv(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        shape = self._pool.shape
        block = upload(data.copy(), self._device).view(self._pool.dtype).view(*shape[:2], -1, *shape[3:])
        write_slots(self._pool, slots, block, first)

    def _logits(self, chunks: list[SequenceChunk]) -> torch.Tensor:
        replayed = None
        if self._graphs:
            replayed = self._graphs.run(chunks)
        if replayed:
            hidden, batch = replayed
        else:
            batch = self._model.batch(chunks)
            hidden = self._model.hidden(batch)
        outputs = sum(chunk.outputs for chunk in chunks)
        return self._model.weights.head(hidden.index_select(0, batch.output_rows[:outputs]))
