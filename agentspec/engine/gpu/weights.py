"""A model's tensors on the device, with the matrices that share an input joined."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.gpu.geometry import Geometry
from agentspec.engine.models import rotation
from agentspec.engine.weights.source import Tensors


class Projection(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias)


class Rotation(NamedTuple):
    angles: torch.Tensor
    """[position, cosines and then sines]"""
    norms: torch.Tensor | None
    """[query heads and then key heads, dimension]"""
    epsilon: float


class Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: Projection
    rotation: Rotation
    attention_out: Projection
    mlp_norm: torch.Tensor
    gated: Projection
    mlp_out: Projection


@dataclass(frozen=True, slots=True)
class Weights:
    geometry: Geometry
    embedding: torch.Tensor
    layers: list[Layer]
    norm: torch.Tensor
    head: Projection


def load_weights(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, track: Callable[[range], Iterable[int]] = iter
) -> Weights:
    spec = checkpoint.required_spec
    names = spec.names
    # Angles of zero leave a head as it is, so a layer without rotation needs no kernel of its own.
    still = rotation.Rotation((0.0,) * (spec.head_dim // 2))
    rotations = [layer.attention.rotation or still for layer in spec.layers]
    angles = {one: one.table(checkpoint.context_window).to(device) for one in set(rotations)}

    def layer(index: int) -> Layer:
        tensors = Tensors.of_layer(checkpoint, spec, index)

        def joined(*modules: str) -> Projection:
            weight, bias = tensors.matrix(*modules)
            return Projection(weight.to(device, dtype), None if bias is None else bias.to(device, dtype))

        def norm(name: str) -> torch.Tensor:
            return tensors.norm(name).to(device)

        norms = None
        if spec.layers[index].attention.head_norms:
            query_norms = norm(names.query_norm).expand(spec.heads, -1)
            key_norms = norm(names.key_norm).expand(spec.kv_heads, -1)
            norms = torch.cat([query_norms, key_norms])
        return Layer(
            norm(names.attention_norm),
            joined(*names.qkv),
            Rotation(angles[rotations[index]], norms, spec.epsilon),
            joined(names.attention_out),
            norm(names.mlp_norm),
            joined(*names.gate_and_up),
            joined(names.mlp_out),
        )

    layers = [layer(index) for index in track(range(len(spec.layers)))]
    tensors = Tensors(checkpoint, spec)
    embedding = tensors.embedding().to(device, dtype)
    head = embedding if tensors.is_tied() else tensors.head().to(device, dtype)
    return Weights(Geometry.of(spec), embedding, layers, tensors.final_norm().to(device), Projection(head))


def random_weights(geometry: Geometry, positions: int, device: torch.device, dtype: torch.dtype) -> Weights:
    """Seeded, and scaled so that activations stay near 1."""
    chance = torch.Generator(device).manual_seed(0)
    width, dim, rotated = geometry.width, geometry.head_dim, geometry.heads + geometry.kv_heads

    def matrix(outputs: int, inputs: int) -> Projection:
        return Projection(
            torch.empty(outputs, inputs, dtype=dtype, device=device).normal_(0, inputs**-0.5, generator=chance)
        )

    def norm(*shape: int) -> torch.Tensor:
        return torch.empty(shape, device=device).normal_(1, 0.1, generator=chance)

    turns = torch.outer(torch.arange(positions), 10_000 ** -(torch.arange(0, dim, 2) / dim)).to(device)
    angles = torch.cat([turns.cos(), turns.sin()], 1)
    layers = [
        Layer(
            norm(width),
            matrix((rotated + geometry.kv_heads) * dim, width),
            Rotation(angles, norm(rotated, dim) if geometry.head_norms else None, geometry.epsilon),
            matrix(width, geometry.heads * dim),
            norm(width),
            matrix(2 * geometry.mlp_width, width),
            matrix(width, geometry.mlp_width),
        )
        for _ in geometry.windows
    ]
    embedding = matrix(geometry.vocabulary, width).weight.mul_(width**0.5)
    return Weights(geometry, embedding, layers, norm(width), matrix(geometry.vocabulary, width))
