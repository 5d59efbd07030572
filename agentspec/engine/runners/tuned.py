"""The Llama family's forward pass on the C kernels."""

import platform

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.kernels.cpu import AttentionLayer, CpuKernels, Layer
from agentspec.engine.kernels.kv import KvPool
from agentspec.engine.runners.base import Span, by_span
from agentspec.engine.runners.weight_cache import PackedWeights
from agentspec.engine.runners.weights import embedded, projection

# Raise it with any change to a kernel's result or to the pool's layout: stored KV must then be a miss.
_ARITHMETIC = 1


class TunedRunner:
    prefill_chunk = 192

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: PackedWeights,
        capacity: int,
        *,
        threads: int,
        instruction_set: str | None = None,
    ) -> None:
        self.capacity = capacity
        self.arrays = weights.arrays
        self._kernels = CpuKernels(threads, checkpoint.config.rms_norm_eps, instruction_set)
        self._head = projection(self.arrays, "head")
        int8, kernels = self._head.scales is not None, self._kernels.instruction_set
        self.description = (
            f"{'int8' if int8 else 'float32'} weights, {kernels} kernels, {threads} thread{'s' * (threads > 1)}"
        )
        rounding = platform.machine() if kernels == "portable" else "fused"
        self.identity = f"tuned {_ARITHMETIC} {rounding} {weights.digest} {checkpoint.digest}"
        self._pool = KvPool(checkpoint.layers, checkpoint.kv_heads, checkpoint.head_dim, capacity, half=int8)
        self.slot_bytes = self._pool.slot_bytes
        layers = (self._layer(index, checkpoint.sliding_window(index)) for index in range(checkpoint.layers))
        self._run_layers = self._kernels.stack(layers, self._head.inputs)

    def forward(self, spans: list[Span]) -> list[Floats]:
        hidden = embedded(self.arrays, np.concatenate([span.tokens for span in spans]))
        sizes = np.array([(len(span.tokens), len(span.slots), span.outputs) for span in spans], np.int32)
        self._run_layers(hidden, sizes, np.concatenate([span.slots for span in spans]))
        if outputs := sum(span.outputs for span in spans):
            return by_span(self._kernels.project(hidden[:outputs], self._head), spans)
        return by_span(np.empty((0, self._head.outputs), np.float32), spans)

    def read_kv(self, slots: Ints) -> NDArray[np.uint8]:
        return self._pool.read(slots)

    def write_kv(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        self._pool.write(slots, data, first)

    def _layer(self, index: int, window: int | None) -> Layer:
        arrays, pool = self.arrays, self._pool
        norms = arrays.get(f"{index}.query_norm"), arrays.get(f"{index}.key_norm")
        return Layer(
            projection(arrays, f"{index}.qkv"),
            AttentionLayer(pool.keys[index], pool.values[index], arrays["rotation"], *norms, window or 0),
            projection(arrays, f"{index}.attention_out"),
            projection(arrays, f"{index}.gated"),
            projection(arrays, f"{index}.mlp_out"),
        )
