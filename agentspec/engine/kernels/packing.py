"""Weights in the layout that the C kernels read."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.weights.int4 import GROUP, ZERO_POINT, Int4Matrix

# As in csrc/kernels.h; the extension refuses arrays of any other shape.
TILE = 32
PAGE = 32
_QUAD = 4
_LONGEST_HALF = 181
_INT8_ZERO_POINT = 128

# Packing works on this many tiles at a time, so that its temporaries stay in cache.
_TILES_AT_ONCE = 8

Matrix = torch.Tensor | Int4Matrix
"""[outputs, inputs]"""


class GateActivation(IntEnum):
    NONE = 0
    SILU = 1
    GELU_TANH = 2


class PackedLinear(NamedTuple):
    weights: NDArray[Any]
    scales: NDArray[np.float16] | None
    bias: Floats | None
    norm: Floats | None
    """The weights of an RMS norm that comes first."""
    inputs: int
    outputs: int
    gate: GateActivation = GateActivation.NONE
    offsets: NDArray[np.float16] | None = None
    refines_all: bool = False
    """All inputs get about 16 bits, at twice the cost. Otherwise only the groups that hold an outlier do."""


def pack(weight: Matrix, bias: torch.Tensor | None, *, int8: bool) -> PackedLinear:
    """Pack a matrix. One of floats is rounded if `int8`, and one that is in 4 bits stays so."""
    padded_bias = None
    if bias is not None:
        padded_bias = pad(bias.float(), (0, -len(weight) % TILE)).numpy()
    if isinstance(weight, Int4Matrix):
        return _pack_int4(weight, padded_bias)
    outputs, inputs = weight.shape
    tiles = -(-outputs // TILE)
    groups = -(-inputs // GROUP)
    packed = np.empty((tiles, groups, GROUP * TILE), np.uint8 if int8 else np.float32)
    scales = np.empty((tiles, groups, TILE), np.float16) if int8 else None
    for first in range(0, tiles, _TILES_AT_ONCE):
        chosen = slice(first, first + _TILES_AT_ONCE)
        rows = weight[chosen.start * TILE : chosen.stop * TILE].to(torch.float32, copy=True)
        block = _padded(rows, TILE, GROUP).view(-1, TILE, groups, GROUP)
        if scales is not None:
            steps = _int8_steps(block)
            scales[chosen] = steps.transpose(1, 2).numpy()
            codes = block.div_(steps.float()[..., None]).round_().add_(_INT8_ZERO_POINT).to(torch.uint8)
            block = codes.view(torch.int32)  # so that a quad moves as one
        laid_out = block.permute(0, 2, 3, 1)
        torch.from_numpy(packed[chosen]).view(laid_out.dtype).view(laid_out.shape).copy_(laid_out)
    return PackedLinear(packed, scales, padded_bias, None, inputs, outputs)


def pack_gated(
    gate: Matrix,
    up: Matrix,
    gate_bias: torch.Tensor | None,
    up_bias: torch.Tensor | None,
    *,
    int8: bool,
    activation: GateActivation = GateActivation.SILU,
) -> PackedLinear:
    """Pack activation(gate(x)) * up(x) as one matrix."""
    order = _interleaving(len(gate))
    bias = None
    if gate_bias is not None and up_bias is not None:
        bias = torch.cat([gate_bias, up_bias])[order]
    return pack(joined([gate, up])[order], bias, int8=int8)._replace(outputs=len(gate), gate=activation)


def joined(matrices: list[Matrix]) -> Matrix:
    """Join the outputs of matrices that share an input. The result is in 4 bits only if all of them are."""
    rounded = [matrix for matrix in matrices if isinstance(matrix, Int4Matrix)]
    if len(rounded) == len(matrices):
        return Int4Matrix.joined(rounded)
    return torch.cat([matrix.dequantised() if isinstance(matrix, Int4Matrix) else matrix for matrix in matrices])


def end_to_end(experts: list[PackedLinear]) -> PackedLinear:
    """Join projections of one shape and without biases, as a layer with a router takes them."""
    parts: dict[str, Any] = {}
    for name in ("weights", "scales", "offsets"):
        arrays = [getattr(expert, name) for expert in experts]
        if arrays[0] is not None:
            parts[name] = np.concatenate(arrays)
    return experts[0]._replace(**parts)


def unpack_rows(packed: PackedLinear, rows: Ints) -> Floats:
    """Read back these rows of the matrix that `pack` was given, as they were rounded."""
    tiles, groups, size = packed.weights.shape
    tile, lane = np.divmod(rows, TILE)
    if packed.scales is None:
        numbers = packed.weights.reshape(tiles, groups, GROUP, TILE)[tile, :, :, lane]
    else:
        quads = packed.weights.view(np.uint32).reshape(tiles, groups, -1, TILE)[tile, :, :, lane]
        zero_point = _INT8_ZERO_POINT
        if size < GROUP * TILE:
            quads = np.stack([quads, quads >> 4], axis=-1) & np.uint32(0x0F0F0F0F)
            zero_point = ZERO_POINT
        numbers = np.ascontiguousarray(quads).view(np.uint8).reshape(len(rows), groups, GROUP).astype(np.float32)
        numbers -= zero_point
        numbers *= packed.scales[tile, :, lane, None].astype(np.float32)
        if packed.offsets is not None:
            numbers += packed.offsets[tile, :, lane, None]
    return np.ascontiguousarray(numbers.reshape(len(rows), -1)[:, : packed.inputs], np.float32)


def _int8_steps(groups: torch.Tensor) -> torch.Tensor:
    """Return the finest steps in float16 that keep each group of weights within the limits in csrc/kernels.h."""
    # In float64 the order of a sum, which varies by CPU, is lost in the rounding. So replicas can share their KV.
    squares = groups.double().square_()
    in_front = torch.arange(GROUP) % _QUAD < 2
    halves = squares @ torch.stack([in_front, ~in_front], dim=1).double()
    # Rounding 16 numbers can lengthen them by 2.
    by_length = halves.amax(-1).sqrt_() / (_LONGEST_HALF - 2)
    steps = torch.maximum(by_length, squares.amax(-1).sqrt_() / 127)
    # The margin is more than float16 can round away.
    return (steps * (1 + 2**-10) + 2**-24).half()


def _pack_int4(matrix: Int4Matrix, bias: Floats | None) -> PackedLinear:
    groups = matrix.scales.shape[1]
    quads = _padded(matrix.codes, TILE, 1).contiguous().view(torch.int32).view(-1, TILE, groups, GROUP // _QUAD)
    both = quads[..., 0::2] | quads[..., 1::2] << 4
    packed = both.permute(0, 2, 3, 1).contiguous().view(torch.uint8).flatten(2).numpy()

    def by_tile(numbers: torch.Tensor) -> NDArray[np.float16]:
        return _padded(numbers, TILE, 1).reshape(-1, TILE, groups).transpose(1, 2).contiguous().numpy()

    offsets = None if matrix.offsets is None else by_tile(matrix.offsets)
    return PackedLinear(packed, by_tile(matrix.scales), bias, None, matrix.inputs, len(matrix), offsets=offsets)


def _interleaving(count: int) -> torch.Tensor:
    """Order the rows of `count` gates and their values by half tiles. The last row fills up what is left."""
    half = TILE // 2
    gates = torch.arange(count + -count % half).clamp_(max=count - 1).view(-1, half)
    return torch.cat([gates, gates + count], dim=1).flatten()


def _padded(matrix: torch.Tensor, row_multiple: int, column_multiple: int) -> torch.Tensor:
    rows = -len(matrix) % row_multiple
    columns = -matrix.shape[1] % column_multiple
    if rows or columns:
        return pad(matrix, (0, columns, 0, rows))
    return matrix
