"""A spec's forward pass on an NVIDIA card, by whichever fast paths are on."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from agentspec.core.errors import DeviceLostError
from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.gpu.capture import CudaCapture
from agentspec.engine.gpu.fixed_passes import Capture, FixedPasses
from agentspec.engine.gpu.model import Model
from agentspec.engine.gpu.paths import PATHS, Verdict, warn_off
from agentspec.engine.gpu.pinned import PinnedBlocks
from agentspec.engine.gpu.sampling import Picking
from agentspec.engine.gpu.transfer import read_slots, upload, using, write_slots
from agentspec.engine.gpu.trials import problem_in
from agentspec.engine.gpu.weights import Weights
from agentspec.engine.picking import Answer, Ask, answers_on_host
from agentspec.engine.runners.base import Span, by_span

# Raise it with any change to the pool's layout: stored KV must then be a miss.
_LAYOUT = 1


class GpuRunner:
    prefill_chunk = 2048

    def __init__(
        self,
        weights: Weights,
        capacity: int,
        paths: dict[str, Verdict],
        digest: Callable[[], str],
        new_capture: Callable[[], Capture] = CudaCapture,
    ) -> None:
        """`digest` names the weights. It is asked for only if KV is to be stored."""
        self.capacity, self.paths, self._digest = capacity, dict(paths), digest
        self._model = Model(weights, capacity, triton_attention=paths["attention"].on, fused=paths["fused"].on)
        self._device, self._pool = self._model.device, self._model.pool
        self.slot_bytes = self._pool[:, :, 0].nbytes
        self._fixed = None
        if paths["graphs"].on:
            try:
                with using(self._device):
                    self._fixed = FixedPasses(self._model, new_capture())
            except DeviceLostError:
                raise
            except Exception as error:  # the trial's model had one layer, and this one may fail for want of memory
                self.paths["graphs"] = Verdict(False, problem_in(error))
                warn_off("graphs", self.paths["graphs"].why)
        on = ", ".join(PATHS[name] for name, verdict in self.paths.items() if verdict.on)
        precision = str(self._pool.dtype).removeprefix("torch.")
        self.description = f"{precision} weights on {self._device} ({on or 'torch alone'})"

    @cached_property
    def identity(self) -> str:
        return f"gpu {_LAYOUT} {self._pool.dtype} {self._digest()}"

    def forward(self, spans: list[Span]) -> list[Floats]:
        with using(self._device):
            return by_span(self._logits(spans).cpu().float().numpy(), spans)

    def answer(self, spans: list[Span], asks: list[Ask]) -> list[Answer]:
        if not self.paths["sampling"].on:
            return answers_on_host(self, spans, asks)
        with using(self._device):
            return Picking(self._logits(spans), asks).answers()

    def host_blocks(self, budget: int) -> PinnedBlocks | None:
        if not self.paths["host_cache"].on:
            return None
        with using(self._device):
            blocks = PinnedBlocks(self._pool, budget)
        return blocks if blocks.count else None

    def read_kv(self, slots: Ints) -> NDArray[np.uint8]:
        return read_slots(self._pool, slots).flatten().view(torch.uint8).cpu().numpy()

    def write_kv(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        shape = self._pool.shape
        block = upload(data.copy(), self._device).view(self._pool.dtype).view(*shape[:2], -1, *shape[3:])
        write_slots(self._pool, slots, block, first)

    def _logits(self, spans: list[Span]) -> torch.Tensor:
        if replayed := self._fixed and self._fixed.run(spans):
            hidden, batch = replayed
        else:
            hidden = self._model.hidden(batch := self._model.batch(spans))
        outputs = sum(span.outputs for span in spans)
        return self._model.weights.head(hidden.index_select(0, batch.output_rows[:outputs]))
