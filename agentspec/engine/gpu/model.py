"""A spec's layers over a slot pool, on Triton's kernels or torch's."""

import torch

from agentspec.engine import devices
from agentspec.engine.gpu import reference
from agentspec.engine.gpu.int4_matrix import multiply_on_torch
from agentspec.engine.gpu.layout import BatchLayout, DeviceBatch
from agentspec.engine.gpu.transfer import upload
from agentspec.engine.gpu.weights import GpuWeights, Int4Matmul
from agentspec.engine.runners.base import SequenceChunk


class GpuModel:
    def __init__(
        self, weights: GpuWeights, capacity: int, *, triton_attention: bool, fused: bool, triton_int4: bool = False
    ) -> None:
        geometry = weights.geometry
        self.weights = weights
        self.capacity = capacity
        self.device = weights.embedding.device
        self.layout = BatchLayout(geometry, capacity, self.device)
        self.pool = weights.embedding.new_zeros(
            len(weights.layers), 2, capacity + 1, geometry.kv_heads, geometry.head_dim
        )
        """[layer, keys or values, slot, KV head, dimension]. The last slot is the padding's."""
        self._attend = reference.attend
        self._elementwise = reference.add_and_norm, reference.rotate_and_cache, reference.gate
        self._int4_matmul: Int4Matmul = multiply_on_torch
        self._prompts_on_torch = not devices.triton_uses_tensor_cores(self.device)
        if triton_attention:
            from agentspec.engine.gpu.attention import attend  # Triton may be missing

            self._attend = attend
        if fused:
            from agentspec.engine.gpu.fused import add_and_norm, gate, rotate_and_cache

            self._elementwise = add_and_norm, rotate_and_cache, gate
        if triton_int4:
            from agentspec.engine.gpu.int4_matmul import multiply

            self._int4_matmul = multiply

    def batch(self, chunks: list[SequenceChunk]) -> DeviceBatch:
        launch = self.layout.frame(chunks)
        return DeviceBatch.over(upload(self.layout.table(chunks, launch), self.device), launch, chunks)

    def hidden(self, batch: DeviceBatch) -> torch.Tensor:
        """Return the normalised last state of every row. This reads nothing back from the device."""
        weights = self.weights
        epsilon = self.weights.geometry.epsilon
        add_and_norm, rotate_and_cache, gate = self._elementwise
        attend = self._attend
        matmul = self._int4_matmul
        if self._prompts_on_torch and not self.layout.bucket(batch.launch.rows):
            # A large pass is bound by arithmetic, and torch's kernels do use such a card's tensor cores.
            attend = reference.attend
            matmul = multiply_on_torch
        change = weights.embedding.index_select(0, batch.tokens)
        # In 16 bits the sum would lose small changes, and can overflow float16.
        residual = torch.zeros_like(change, dtype=torch.float32)
        for layer, (keys, values), window in zip(weights.layers, self.pool, weights.geometry.windows, strict=True):
            qkv = layer.qkv(add_and_norm(residual, change, layer.attention_norm, epsilon), matmul)
            rotate_and_cache(qkv, keys, values, batch, layer.rotation)
            change = layer.attention_out(attend(qkv, keys, values, batch, window), matmul)
            both = layer.gated(add_and_norm(residual, change, layer.mlp_norm, epsilon), matmul)
            change = layer.mlp_out(gate(both), matmul)
        return add_and_norm(residual, change, weights.norm, epsilon)
