"""Weights in the layout that the C kernels read."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from agentspec.engine.arrays import Floats, Ints

# As in csrc/kernels.h; the extension refuses arrays of any other shape.
TILE = 32
GROUP = 64
PAGE = 32

# Packing works on this many tiles at a time, so that its temporaries stay in cache.
_TILES_AT_ONCE = 8


class GateActivation(IntEnum):
    NONE = 0
    SILU = 1
    GELU_TANH = 2


class PackedLinear(NamedTuple):
    weights: NDArray[Any]
    scales: Floats | None
    bias: Floats | None
    norm: Floats | None
    """The weights of an RMS norm that comes first."""
    inputs: int
    outputs: int
    gate: GateActivation = GateActivation.NONE


def pack(weight: torch.Tensor, bias: torch.Tensor | None, *, int8: bool) -> PackedLinear:
    """Pack a matrix of [outputs, inputs]."""
    outputs, inputs = weight.shape
    tiles = -(-outputs // TILE)
    groups = -(-inputs // GROUP)
    packed = np.empty((tiles, groups, GROUP * TILE), np.int8 if int8 else np.float32)
    scales = np.empty((tiles, groups, TILE), np.float32) if int8 else None
    for first in range(0, tiles, _TILES_AT_ONCE):
        chosen = slice(first, first + _TILES_AT_ONCE)
        rows = weight[chosen.start * TILE : chosen.stop * TILE].to(torch.float32, copy=True)
        block = _padded(rows, TILE, GROUP).view(-1, TILE, groups, GROUP)
        if scales is None:
            laid_out = block.permute(0, 2, 3, 1)
        else:
            steps = block.abs().amax(-1, keepdim=True).div_(127).clamp_(min=1e-30)
            scales[chosen] = steps.squeeze(-1).transpose(1, 2).numpy()
            # Seen as int16, a pair of neighbouring inputs moves as one.
            laid_out = block.div_(steps).round_().to(torch.int8).view(torch.int16).permute(0, 2, 3, 1)
        torch.from_numpy(packed[chosen]).view(laid_out.dtype).view(laid_out.shape).copy_(laid_out)
    padded_bias = None
    if bias is not None:
        padded_bias = pad(bias.float(), (0, -outputs % TILE)).numpy()
    return PackedLinear(packed, scales, padded_bias, None, inputs, outputs)


def pack_gated(
    gate: torch.Tensor,
    up: torch.Tensor,
    gate_bias: torch.Tensor | None,
    up_bias: torch.Tensor | None,
    *,
    int8: bool,
    activation: GateActivation = GateActivation.SILU,
) -> PackedLinear:
    """Pack activation(gate(x)) * up(x) as one matrix."""
    bias = None
    if gate_bias is not None and up_bias is not None:
        bias = _interleave(gate_bias[:, None], up_bias[:, None])[:, 0]
    return pack(_interleave(gate, up), bias, int8=int8)._replace(outputs=len(gate), gate=activation)


def end_to_end(experts: list[PackedLinear]) -> PackedLinear:
    """Join projections of one shape and without biases, as a layer with a router takes them."""
    scales = [expert.scales for expert in experts if expert.scales is not None]
    weights = np.concatenate([expert.weights for expert in experts])
    return experts[0]._replace(weights=weights, scales=np.concatenate(scales) if scales else None)


def unpack_rows(packed: PackedLinear, rows: Ints) -> Floats:
    """Read back these rows of the matrix that `pack` was given, as they were rounded."""
    tiles, groups, _ = packed.weights.shape
    tile, lane = np.divmod(rows, TILE)
    if packed.scales is None:
        numbers = packed.weights.reshape(tiles, groups, GROUP, TILE)[tile, :, :, lane]
    else:
        pairs = packed.weights.reshape(tiles, groups, GROUP // 2, TILE, 2)[tile, :, :, lane]
        numbers = pairs.reshape(len(rows), groups, GROUP) * packed.scales[tile, :, lane, None]
    return np.ascontiguousarray(numbers.reshape(len(rows), -1)[:, : packed.inputs], np.float32)


def _interleave(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    half = TILE // 2
    inputs = gate.shape[1]
    halves = [_padded(matrix, half, 1).view(-1, half, inputs) for matrix in (gate, up)]
    return torch.cat(halves, dim=1).view(-1, inputs)


def _padded(matrix: torch.Tensor, row_multiple: int, column_multiple: int) -> torch.Tensor:
    rows = -len(matrix) % row_multiple
    columns = -matrix.shape[1] % column_multiple
    if rows or columns:
        return pad(matrix, (0, columns, 0, rows))
    return matrix
