"""A spec's forward pass on the C kernels."""

import platform

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.kernels.cpu import CpuKernels, PackedAttention, PackedExpertRouter, PackedLayer
from agentspec.engine.kernels.kv import KvPool
from agentspec.engine.runners.base import SequenceChunk, split_by_chunk
from agentspec.engine.weights.cache import PackedWeights
from agentspec.engine.weights.packed import embedded, precision_of, projection, rotation_names

# Raise it with any change to a kernel's result or to the pool's layout: stored KV must then be a miss.
_ARITHMETIC = 2


class TunedCpuRunner:
    """Runs a model that has a spec on the CPU, with packed weights and the C kernels."""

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
        precision = precision_of(self.arrays)
        kernels = self._kernels.instruction_set
        plural = "s" if threads > 1 else ""
        self.description = f"{precision} weights, {kernels} kernels, {threads} thread{plural}"
        rounding = platform.machine() if kernels == "portable" else "fused"
        self.identity = f"tuned {_ARITHMETIC} {rounding} {weights.digest} {checkpoint.digest}"
        self._pool = KvPool(len(spec.layers), spec.kv_heads, spec.head_dim, capacity, half=precision != "float32")
        self.slot_bytes = self._pool.slot_bytes
        self._stacks = {
            long: self._kernels.stack([self._layer(index, long) for index in range(len(spec.layers))], spec.width)
            for long in (False, True)
        }

    def forward(self, chunks: list[SequenceChunk]) -> list[Floats]:
        if len({chunk.long for chunk in chunks}) == 1:
            return self._forward_alike(chunks)
        logits = {}
        for long in self._stacks:
            alike = [chunk for chunk in chunks if chunk.long == long]
            logits[long] = iter(self._forward_alike(alike))
        return [next(logits[chunk.long]) for chunk in chunks]

    def read_kv(self, slots: Ints) -> NDArray[np.uint8]:
        return self._pool.read(slots)

    def write_kv(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        self._pool.write(slots, data, first)

    def _forward_alike(self, chunks: list[SequenceChunk]) -> list[Floats]:
        """Run chunks that are all long or all short."""
        hidden = embedded(self.arrays, self._head, np.concatenate([chunk.tokens for chunk in chunks]))
        hidden *= self._spec.embedding_scale
        sizes = np.array([(len(chunk.tokens), len(chunk.slots), chunk.outputs) for chunk in chunks], np.int32)
        self._stacks[chunks[0].long](hidden, sizes, np.concatenate([chunk.slots for chunk in chunks]))
        outputs = sum(chunk.outputs for chunk in chunks)
        if not outputs:
            return split_by_chunk(np.empty((0, self._head.outputs), np.float32), chunks)
        logits = self._kernels.project(hidden[:outputs], self._head)
        cap = self._spec.logit_cap
        if cap:
            logits = cap * np.tanh(logits / cap)
        return split_by_chunk(logits, chunks)

    def _layer(self, index: int, long: bool) -> PackedLayer:
        arrays = self.arrays
        router = None
        routing = self._spec.layers[index].mlp.routing
        if routing:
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
            None if self._pool.steps is None else self._pool.steps[index],
        )
