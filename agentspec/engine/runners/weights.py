"""A checkpoint's tensors, packed for the C kernels and named."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.kernels.packing import Projection, pack, pack_gated

Arrays = Mapping[str, NDArray[Any]]
Named = Iterator[tuple[str, NDArray[Any]]]
Track = Callable[[range], Iterable[int]]


def packed_arrays(checkpoint: Checkpoint, int8: bool, track: Track) -> Named:
    checkpoint.check_weights()
    for index in track(range(checkpoint.layers)):
        # Opened for each layer, so that the mapped originals do not pile up in memory.
        for name, array in _layer(checkpoint.weights(f"model.layers.{index}."), int8):
            yield f"{index}.{name}", array
    weights = checkpoint.weights()
    embedding = weights["model.embed_tokens.weight"]
    head = embedding if checkpoint.config.tie_word_embeddings else weights["lm_head.weight"]
    yield from _named("head", pack(head, None, int8=int8), weights["model.norm.weight"])
    # numpy has no bfloat16, so its bits are kept.
    yield "embedding", (embedding.view(torch.uint16) if embedding.dtype == torch.bfloat16 else embedding).numpy()
    yield "rotation", checkpoint.rotation().numpy()


def projection(arrays: Arrays, name: str) -> Projection:
    inputs, outputs, gated = arrays[f"{name}.shape"].tolist()
    scales, bias, norm = (arrays.get(f"{name}.{part}") for part in ("scales", "bias", "norm"))
    return Projection(arrays[f"{name}.weights"], scales, bias, norm, inputs, outputs, bool(gated))


def embedded(arrays: Arrays, tokens: Ints) -> Floats:
    rows = arrays["embedding"][tokens]
    return (rows.astype(np.uint32) << 16).view(np.float32) if rows.dtype == np.uint16 else rows.astype(np.float32)


def _layer(weights: dict[str, torch.Tensor], int8: bool) -> Named:
    def joined(*names: str) -> Projection:
        biased = f"{names[0]}.bias" in weights
        bias = torch.cat([weights[f"{name}.bias"] for name in names]) if biased else None
        return pack(torch.cat([weights[f"{name}.weight"] for name in names]), bias, int8=int8)

    qkv = joined("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    yield from _named("qkv", qkv, weights["input_layernorm.weight"])
    if "self_attn.q_norm.weight" in weights:
        yield "query_norm", weights["self_attn.q_norm.weight"].float().numpy()
        yield "key_norm", weights["self_attn.k_norm.weight"].float().numpy()
    yield from _named("attention_out", joined("self_attn.o_proj"))
    biases = weights.get("mlp.gate_proj.bias"), weights.get("mlp.up_proj.bias")
    gated = pack_gated(weights["mlp.gate_proj.weight"], weights["mlp.up_proj.weight"], *biases, int8=int8)
    yield from _named("gated", gated, weights["post_attention_layernorm.weight"])
    yield from _named("mlp_out", joined("mlp.down_proj"))


def _named(name: str, packed: Projection, norm: torch.Tensor | None = None) -> Named:
    parts = {
        "shape": np.array([packed.inputs, packed.outputs, packed.gated], np.int32),
        "norm": None if norm is None else norm.float().numpy(),
        "bias": packed.bias,
        "scales": packed.scales,
        "weights": packed.weights,
    }
    return ((f"{name}.{part}", array) for part, array in parts.items() if array is not None)
