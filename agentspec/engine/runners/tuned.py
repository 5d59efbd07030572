"""A spec's forward pass on the C kernels."""

import platform

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.kernels.cpu import CpuKernels, PackedAttention, PackedExpertRouter, PackedLayer
from agentspec.engine.kernels.kv import KvPool
from agentspec.engine.runners.base import SequenceChunk, by_span
from agentspec.engine.weights.cache import PackedWeights
from agentspec.engine.weights.packed import embedded, projection, rotation_names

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
        self._spec = spec = checkpoint.required_spec
        self.capacity = capacity
        self.short_window = checkpoint.short_window
        self.arrays = weights.arrays
        self._rotation_names = rotation_names(spec)
        self._kernels = CpuKernels(threads, spec.epsilon, instruction_set)
        self._head = projection(self.arrays, "head")
        int8 = self._head.scales is not None
        kernels = self._kernels.instruction_set
        self.description = (
            f"{'int8' if int8 else 'float32'} weights, {kernels} kernels, {threads} thread{'s' * (threads > 1)}"
        )
        rounding = platform.machine() if kernels == "portable" else "fused"
        self.identity = f"tuned {_ARITHMETIC} {rounding} {weights.digest} {checkpoint.digest}"
        self._pool = KvPool(len(spec.layers), spec.kv_heads, spec.head_dim, capacity, half=int8)
        self.slot_bytes = self._pool.slot_bytes
        self._stacks = {
            long: self._kernels.stack([self._layer(index, long) for index in range(len(spec.layers))], spec.width)
            for long in (False, True)
        }

    def forward(self, spans: list[SequenceChunk]) -> list[Floats]:
        if len({span.long for span in spans}) == 1:
            return self._forward_alike(spans)
        logits = {long: iter(self._forward_alike([one for one in spans if one.long == long])) for long in self._stacks}
        return [next(logits[span.long]) for span in spans]

    def read_kv(self, slots: Ints) -> NDArray[np.uint8]:
        return self._pool.read(slots)

    def write_kv(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        self._pool.write(slots, data, first)

    def _forward_alike(self, spans: list[SequenceChunk]) -> list[Floats]:
        """Run spans that are all long or all short."""
        hidden = embedded(self.arrays, self._head, np.concatenate([span.tokens for span in spans]))
        hidden *= self._spec.embedding_scale
        sizes = np.array([(len(span.tokens), len(span.slots), span.outputs) for span in spans], np.int32)
        self._stacks[spans[0].long](hidden, sizes, np.concatenate([span.slots for span in spans]))
        outputs = sum(span.outputs for span in spans)
        if not outputs:
            return by_span(np.empty((0, self._head.outputs), np.float32), spans)
        logits = self._kernels.project(hidden[:outputs], self._head)
        if cap := self._spec.logit_cap:
            logits = cap * np.tanh(logits / cap)
        return by_span(logits, spans)

    def _layer(self, index: int, long: bool) -> PackedLayer:
        arrays = self.arrays
        router = None
        if routing := self._spec.layers[index].mlp.routing:
            router = PackedExpertRouter(projection(arrays, f"{index}.router"), routing.used, routing.renormalise)
        return PackedLayer(
            projection(arrays, f"{index}.qkv"),
            self._attention(index, long),
            projection(arrays, f"{index}.attention_out"),
            projection(arrays, f"{index}.gated"),
            projection(arrays, f"{index}.mlp_out"),
            arrays.get(f"{index}.attention_out_norm"),
            arrays.get(f"{index}.mlp_out_norm"),
            router,
        )

    def _attention(self, index: int, long: bool) -> PackedAttention:
        attention = self._spec.layers[index].attention
        rotation = attention.rotation
        if long and attention.long_rotation:
            rotation = attention.long_rotation
        return PackedAttention(
            self._pool.keys[index],
            self._pool.values[index],
            self.arrays[self._rotation_names[rotation]] if rotation else None,
            self.arrays.get(f"{index}.query_norm"),
            self.arrays.get(f"{index}.key_norm"),
            attention.window or 0,
            attention.scale or 0,
            attention.soft_cap or 0,
        )
