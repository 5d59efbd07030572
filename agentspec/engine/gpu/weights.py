"""A model's tensors on the device, with the matrices that share an input joined."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.gpu.int4_matrix import GpuInt4Matrix, multiply_on_torch
from agentspec.engine.models import rotation
from agentspec.engine.weights.int4 import Int4Matrix, quantise_int4
from agentspec.engine.weights.source import CheckpointTensors, InputSizes, StoredLinear, as_stored

Int4Matmul = Callable[[torch.Tensor, GpuInt4Matrix], torch.Tensor]


class GpuLinear(NamedTuple):
    weight: torch.Tensor | GpuInt4Matrix
    bias: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor, int4_matmul: Int4Matmul = multiply_on_torch) -> torch.Tensor:
        if isinstance(self.weight, torch.Tensor):
            return linear(x, self.weight, self.bias)
        out = int4_matmul(x, self.weight)
        if self.bias is not None:
            out += self.bias
        return out


class GpuRope(NamedTuple):
    angles: torch.Tensor
    """[position, cosines and then sines]"""
    norms: torch.Tensor | None
    """[query heads and then key heads, dimension]"""
    epsilon: float


class GpuLayerWeights(NamedTuple):
    attention_norm: torch.Tensor
    qkv: GpuLinear
    rotation: GpuRope
    attention_out: GpuLinear
    mlp_norm: torch.Tensor
    gated: GpuLinear
    mlp_out: GpuLinear


@dataclass(frozen=True, slots=True)
class GpuWeights:
    geometry: ModelDimensions
    embedding: torch.Tensor
    layers: list[GpuLayerWeights]
    norm: torch.Tensor
    head: GpuLinear

    @property
    def int4_matrices(self) -> int:
        """Count the matrices that are in 4 bits."""
        linears = [part for layer in self.layers for part in layer if isinstance(part, GpuLinear)]
        return sum(isinstance(part.weight, GpuInt4Matrix) for part in linears)

    @property
    def precision(self) -> str:
        """Name the precision of the narrowest matrix."""
        if self.int4_matrices:
            return "int4"
        return str(self.embedding.dtype).removeprefix("torch.")


def load_weights(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    track: Callable[[range], Iterable[int]] = iter,
    *,
    packing: str = "floats",
    input_sizes: InputSizes | None = None,
) -> GpuWeights:
    """Read a model onto the device, in `dtype`.

    With `packing` "int4" the layers' matrices are in 4 bits, and with "mixed" only those that are stored so.
    """
    spec = checkpoint.required_spec
    names = spec.names
    # Angles of zero leave a head as it is, so a layer without rotation needs no kernel of its own.
    no_rotation = rotation.RopeSpec((0.0,) * (spec.head_dim // 2))
    rotations = [layer.attention.rotation or no_rotation for layer in spec.layers]
    angles = {rope: rope.table(checkpoint.context_window).to(device) for rope in set(rotations)}

    def layer(index: int) -> GpuLayerWeights:
        tensors = CheckpointTensors.of_layer(checkpoint, spec, index, input_sizes)

        def joined(*modules: str) -> GpuLinear:
            stored = tensors.stored(*modules)
            bias = stored.bias
            if bias is not None:
                bias = bias.to(device, dtype)
            return GpuLinear(_joined_on_device(stored, device, dtype, packing), bias)

        def norm(name: str) -> torch.Tensor:
            return tensors.norm(name).to(device)

        norms = None
        if spec.layers[index].attention.head_norms:
            query_norms = norm(names.query_norm).expand(spec.heads, -1)
            key_norms = norm(names.key_norm).expand(spec.kv_heads, -1)
            norms = torch.cat([query_norms, key_norms])
        return GpuLayerWeights(
            norm(names.attention_norm),
            joined(*names.qkv),
            GpuRope(angles[rotations[index]], norms, spec.epsilon),
            joined(names.attention_out),
            norm(names.mlp_norm),
            joined(*names.gate_and_up),
            joined(names.mlp_out),
        )

    layers = [layer(index) for index in track(range(len(spec.layers)))]
    tensors = CheckpointTensors(checkpoint, spec)
    embedding = tensors.embedding().to(dtype).to(device)
    head = embedding if tensors.is_tied() else tensors.head().to(dtype).to(device)
    return GpuWeights(ModelDimensions.of(spec), embedding, layers, tensors.final_norm().to(device), GpuLinear(head))


def _joined_on_device(
    stored: StoredLinear, device: torch.device, dtype: torch.dtype, packing: str
) -> torch.Tensor | GpuInt4Matrix:
    """Join matrices that share an input. Those that are stored in 4 bits are never rounded again."""
    if packing in ("int4", "mixed"):
        parts = [as_stored(part) for part in stored.parts]
        if packing == "int4" or all(isinstance(part, Int4Matrix) for part in parts):
            return GpuInt4Matrix.of(
                Int4Matrix.joined([_in_4_bits(part, device, stored.input_sizes) for part in parts]), device
            )
    return stored.joined().to(dtype).to(device)


def _in_4_bits(weight: torch.Tensor | Int4Matrix, device: torch.device, input_sizes: torch.Tensor | None) -> Int4Matrix:
    if isinstance(weight, torch.Tensor):
        return quantise_int4(weight.to(device), input_sizes)
    offsets = None if weight.offsets is None else weight.offsets.to(device)
    return Int4Matrix(weight.codes.to(device), weight.scales.to(device), offsets, weight.inputs)


def random_weights(
    geometry: ModelDimensions, positions: int, device: torch.device, dtype: torch.dtype, *, int4: bool = False
) -> GpuWeights:
    """Make seeded random weights, scaled so that activations stay near 1."""
    generator = torch.Generator(device).manual_seed(0)
    width = geometry.width
    dim = geometry.head_dim
    rotated = geometry.heads + geometry.kv_heads

    def floats(outputs: int, inputs: int) -> torch.Tensor:
        return torch.empty(outputs, inputs, dtype=dtype, device=device).normal_(0, inputs**-0.5, generator=generator)

    def matrix(outputs: int, inputs: int) -> GpuLinear:
        weight = floats(outputs, inputs)
        return GpuLinear(GpuInt4Matrix.of(quantise_int4(weight), device) if int4 else weight)

    def norm(*shape: int) -> torch.Tensor:
        return torch.empty(shape, device=device).normal_(1, 0.1, generator=generator)

    radians = torch.outer(torch.arange(positions), 10_000 ** -(torch.arange(0, dim, 2) / dim)).to(device)
    angles = torch.cat([radians.cos(), radians.sin()], 1)
    layers = [
        GpuLayerWeights(
            norm(width),
            matrix((rotated + geometry.kv_heads) * dim, width),
            GpuRope(angles, norm(rotated, dim) if geometry.head_norms else None, geometry.epsilon),
            matrix(width, geometry.heads * dim),
            norm(width),
            matrix(2 * geometry.mlp_width, width),
            matrix(width, geometry.mlp_width),
        )
        for _ in geometry.windows
    ]
    embedding = floats(geometry.vocabulary, width).mul_(width**0.5)
    return GpuWeights(geometry, embedding, layers, norm(width), GpuLinear(floats(geometry.vocabulary, width)))
