"""Counts the bytes that a GGUF model takes once it is packed for a tuned runner, from the type of each tensor."""

from math import prod
from typing import NamedTuple

from agentspec.engine.gguf.checkpoint import GgufCheckpoint
from agentspec.engine.gguf.tensor import GgufTensor

# Bits for each weight, with its share of the scales and offsets.
_FLOAT16_BITS = 16
_INT8_BITS = 8.5
_INT4_BITS = 4.5
_INT4_BITS_WITH_OFFSETS = 5


class PackedSizes(NamedTuple):
    whole: int
    step: int
    """The bytes that a pass of one token reads."""


def packed_sizes(checkpoint: GgufCheckpoint, packing: str, *, on_gpu: bool = False) -> PackedSizes:
    """Size the matrices as `packed_arrays` packs them in "int8", "int4" or "mixed".

    The GPU runner has 16 bits in place of int8, and always for the embeddings and the head.
    """
    wide_bits = _FLOAT16_BITS if on_gpu else _INT8_BITS
    spec = checkpoint.required_spec
    names = spec.names

    def size(prefix: str, modules: tuple[str, ...], packing: str = packing) -> int:
        found = [checkpoint.tensors.get(f"{prefix}{module}.weight") for module in modules]
        # The check at load names one that is missing.
        return _joined_size([tensor for tensor in found if tensor is not None], packing, wide_bits)

    table_packing = "int8" if packing == "int8" or on_gpu else "mixed"
    whole = size("", ("model.embed_tokens",), table_packing)
    step = whole
    if not spec.tied:
        step = size("", ("lm_head",), table_packing)
        whole += step
    for index, layer in enumerate(spec.layers):
        prefix = f"model.layers.{index}."
        dense = sum(size(prefix, joined) for joined in (names.qkv, (names.attention_out,)))
        dense += sum(size(prefix, joined) for joined in (names.gate_and_up, (names.mlp_out,)))
        whole += dense
        step += dense
        routing = layer.mlp.routing
        if routing:
            first = f"{prefix}{names.experts}.0."
            expert = size(first, ("gate_proj", "up_proj")) + size(first, ("down_proj",))
            router = 4 * routing.experts * spec.width
            whole += router + routing.experts * expert
            step += router + routing.used * expert
    return PackedSizes(whole, step)


def _joined_size(parts: list[GgufTensor], packing: str, wide_bits: float) -> int:
    """Size matrices that share an input. They are packed as one, in the widest form that any of them needs."""
    bits = wide_bits
    if packing == "int4" or (packing == "mixed" and all(part.is_int4 for part in parts)):
        bits = _INT4_BITS_WITH_OFFSETS if any(part.has_offsets for part in parts) else _INT4_BITS
    return int(sum(prod(part.shape) for part in parts) * bits / 8)
