"""A checkpoint's tensors, packed for the C kernels and named."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint, StoredTensor, as_floats
from agentspec.engine.gguf.tensor import GgufTensor
from agentspec.engine.kernels.packing import (
    TILE,
    GateActivation,
    Matrix,
    PackedLinear,
    end_to_end,
    joined,
    pack,
    pack_gated,
    unpack_rows,
)
from agentspec.engine.models.rotation import RopeSpec
from agentspec.engine.models.spec import LayerSpec, MlpSpec, ModelSpec, TensorNames
from agentspec.engine.weights.int4 import GROUP, Int4Matrix, quantise_int4
from agentspec.engine.weights.source import CheckpointTensors, InputSizes, StoredLinear, as_stored, row_slices

Arrays = Mapping[str, NDArray[Any]]
Named = Iterator[tuple[str, NDArray[Any]]]
Track = Callable[[range], Iterable[int]]

_GATES = {"silu": GateActivation.SILU, "gelu_tanh": GateActivation.GELU_TANH}


def packed_arrays(checkpoint: Checkpoint, precision: str, track: Track, input_sizes: InputSizes | None = None) -> Named:
    """Pack a model in "float32", "int8", "int4" or "mixed", which is int8 for all that is not stored in 4 bits.

    The head and the embeddings are never rounded to int4, since they suffer most.
    """
    spec = checkpoint.required_spec
    for index in track(range(len(spec.layers))):
        # Opened for each layer, so that the mapped originals do not pile up in memory.
        tensors = CheckpointTensors.of_layer(checkpoint, spec, index, input_sizes)
        for name, array in _layer(tensors, spec.layers[index], spec.names, precision):
            yield f"{index}.{name}", array
    tensors = CheckpointTensors(checkpoint, spec)
    yield from _named("head", _table(tensors.stored_head(), precision), tensors.final_norm())
    if not tensors.is_tied():
        yield from _embedding(tensors.stored_embedding(), precision)
    for rotation, name in rotation_names(spec).items():
        yield name, rotation.table(checkpoint.context_window).numpy()


def rotation_names(spec: ModelSpec) -> dict[RopeSpec, str]:
    """Name each of the model's rotations. Layers that rotate alike share a table."""
    names: dict[RopeSpec, str] = {}
    for layer in spec.layers:
        for rotation in filter(None, [layer.attention.rotation, layer.attention.long_rotation]):
            names.setdefault(rotation, f"rotation.{len(names)}")
    return names


def projection(arrays: Arrays, name: str) -> PackedLinear:
    inputs, outputs, gate = arrays[f"{name}.shape"].tolist()
    scales, offsets, bias, norm = (arrays.get(f"{name}.{part}") for part in ("scales", "offsets", "bias", "norm"))
    return PackedLinear(arrays[f"{name}.weights"], scales, bias, norm, inputs, outputs, GateActivation(gate), offsets)


def precision_of(arrays: Arrays) -> str:
    """Name the precision of the model's narrowest matrix."""
    if "head.scales" not in arrays:
        return "float32"
    sizes = {array.shape[2] for name, array in arrays.items() if name.endswith(".weights")}
    return "int4" if min(sizes) < GROUP * TILE else "int8"


def embedded(arrays: Arrays, head: PackedLinear, tokens: Ints) -> Floats:
    """Look up these tokens' embeddings. A tied model has them in its head."""
    if "embedding.weights" in arrays:
        return unpack_rows(projection(arrays, "embedding"), tokens)
    if "embedding" not in arrays:
        return unpack_rows(head, tokens)
    rows = arrays["embedding"][tokens]
    if rows.dtype == np.uint16:  # the bits of bfloat16
        return (rows.astype(np.uint32) << 16).view(np.float32)
    return rows.astype(np.float32)


def _embedding(table: StoredTensor, precision: str) -> Named:
    """Pack the embeddings where memory is short or GGUF has rounded them, and otherwise keep their floats."""
    if precision == "int4" or (precision != "float32" and isinstance(table, GgufTensor)):
        yield from _named("embedding", _table(table, precision))
        return
    embedding = as_floats(table)
    if embedding.dtype == torch.bfloat16:
        # numpy has no bfloat16, so its bits are kept.
        embedding = embedding.view(torch.uint16)
    yield "embedding", embedding.numpy()


def _table(table: StoredTensor, precision: str) -> PackedLinear:
    """Pack a matrix that has a row for each token."""
    if precision == "int4":
        precision = "mixed"
    slices = [_plain(StoredLinear([rows]), precision) for rows in row_slices(table)]
    return end_to_end(slices)._replace(outputs=len(table))


def _layer(tensors: CheckpointTensors, layer: LayerSpec, names: TensorNames, precision: str) -> Named:
    norm = tensors.norm(names.attention_norm)
    yield from _named("qkv", _plain(tensors.stored(*names.qkv), precision), norm)
    if layer.attention.head_norms:
        yield "query_norm", tensors.norm(names.query_norm).numpy()
        yield "key_norm", tensors.norm(names.key_norm).numpy()
    yield from _named("attention_out", _plain(tensors.stored(names.attention_out), precision))
    if names.attention_out_norm:
        yield "attention_out_norm", tensors.norm(names.attention_out_norm).numpy()
    yield from _mlp(tensors, layer.mlp, names, precision)
    if names.mlp_out_norm:
        yield "mlp_out_norm", tensors.norm(names.mlp_out_norm).numpy()


def _mlp(tensors: CheckpointTensors, mlp: MlpSpec, names: TensorNames, precision: str) -> Named:
    norm = tensors.norm(names.mlp_norm)
    if mlp.routing is None:
        yield from _named("gated", _gated(tensors.stored(*names.gate_and_up), mlp, precision), norm)
        yield from _named("mlp_out", _plain(tensors.stored(names.mlp_out), precision))
        return
    # It is small, and a rounded score would send tokens to other experts.
    yield from _named("router", _plain(tensors.stored(names.router), "float32"), norm)
    gated = []
    outs = []
    for number in range(mlp.routing.experts):
        gate_and_up, out = tensors.expert(number)
        gated.append(_gated(gate_and_up, mlp, precision))
        outs.append(_plain(out, precision))
    yield from _named("gated", end_to_end(gated), norm)
    yield from _named("mlp_out", end_to_end(outs))


def _plain(linear: StoredLinear, precision: str) -> PackedLinear:
    return pack(_to_pack(linear, precision), linear.bias, int8=precision != "float32")


def _gated(linear: StoredLinear, mlp: MlpSpec, precision: str) -> PackedLinear:
    both = _to_pack(linear, precision)
    gate = both[: len(both) // 2]
    up = both[len(both) // 2 :]
    gate_bias = up_bias = None
    if linear.bias is not None:
        gate_bias, up_bias = linear.bias.chunk(2)
    return pack_gated(gate, up, gate_bias, up_bias, int8=precision != "float32", activation=_GATES[mlp.activation])


def _to_pack(linear: StoredLinear, precision: str) -> Matrix:
    """Join a linear layer's matrices, in 4 bits if the precision allows."""
    if precision in ("float32", "int8"):
        return linear.joined()
    parts = [as_stored(part) for part in linear.parts]
    if precision == "int4":
        parts = [part if isinstance(part, Int4Matrix) else quantise_int4(part, linear.input_sizes) for part in parts]
    return joined(parts)


def _named(name: str, packed: PackedLinear, norm: torch.Tensor | None = None) -> Named:
    parts = {
        "shape": np.array([packed.inputs, packed.outputs, packed.gate], np.int32),
        "norm": None if norm is None else norm.numpy(),
        "bias": packed.bias,
        "scales": packed.scales,
        "offsets": packed.offsets,
        "weights": packed.weights,
    }
    return ((f"{name}.{part}", array) for part, array in parts.items() if array is not None)
