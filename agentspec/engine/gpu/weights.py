"""A model's tensors on the device, with the matrices that share an input joined."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from agentspec.engine.gpu.geometry import Geometry

Tensors = Callable[[str], Mapping[str, torch.Tensor]]
"""Those whose names begin with a prefix, by the rest of the name."""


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
    geometry: Geometry,
    tensors: Tensors,
    angles: torch.Tensor,
    device: torch.device,
    dtype: torch.dtype,
    *,
    tied: bool,
    track: Callable[[range], Iterable[int]] = iter,
) -> Weights:
    angles = angles.to(device)

    def layer(own: Mapping[str, torch.Tensor]) -> Layer:
        def joined(*names: str) -> Projection:
            parts = ("weight", "bias") if f"{names[0]}.bias" in own else ("weight",)
            return Projection(
                *(torch.cat([own[f"{name}.{part}"] for name in names]).to(device, dtype) for part in parts)
            )

        def norm(name: str) -> torch.Tensor:
            return own[f"{name}.weight"].to(device, torch.float32)

        norms = None
        if geometry.head_norms:
            query, key = norm("self_attn.q_norm"), norm("self_attn.k_norm")
            norms = torch.cat([query.expand(geometry.heads, -1), key.expand(geometry.kv_heads, -1)])
        return Layer(
            norm("input_layernorm"),
            joined("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            Rotation(angles, norms, geometry.epsilon),
            joined("self_attn.o_proj"),
            norm("post_attention_layernorm"),
            joined("mlp.gate_proj", "mlp.up_proj"),
            joined("mlp.down_proj"),
        )

    layers = [layer(tensors(f"model.layers.{index}.")) for index in track(range(len(geometry.windows)))]
    embedding = tensors("model.embed_tokens.")["weight"].to(device, dtype)
    head = embedding if tied else tensors("lm_head.")["weight"].to(device, dtype)
    return Weights(
        geometry, embedding, layers, tensors("model.norm.")["weight"].to(device, torch.float32), Projection(head)
    )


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
