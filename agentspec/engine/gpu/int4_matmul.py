"""The product with a matrix in 4 bits, in Triton. The weights are dequantised in registers.

One program sums all of a result's inputs, in one order, so that a row's result does not depend on its batch. For the
same reason the weights are the left operand: Triton chooses its instruction by that operand's height, which is fixed.
"""

import torch
import triton
import triton.language as tl

from agentspec.engine import devices
from agentspec.engine.gpu.int4_matrix import GpuInt4Matrix
from agentspec.engine.weights import int4

_TILE_OUTPUTS = 64
_TILE_ROWS = (16, 64)
_TILE_ROWS_WITHOUT_TENSOR_CORES = (1, 16)
"""There a row of padding costs as much as a real one."""


@triton.jit(do_not_specialize=["rows"])
def multiply_tile(
    x,
    codes,
    scales,
    offsets,
    out,
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
):
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    lane = tl.arange(0, GROUP)
    live_row = (row < rows)[None, :]
    live_output = output < OUTPUTS
    total = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for pair in range(PAIRS):
        codes_at = ((pair * OUTPUTS + output) * GROUP)[:, None] + lane[None, :]
        packed = tl.load(codes + codes_at, mask=live_output[:, None], other=0)
        for half in tl.static_range(2):
            group = 2 * pair + half
            levels = ((packed >> 4 * half) & 15).to(tl.float32) - ZERO_POINT
            scale = tl.load(scales + group * OUTPUTS + output, mask=live_output, other=0.0)
            weights = levels * scale.to(tl.float32)[:, None]
            if HAS_OFFSETS:
                offset = tl.load(offsets + group * OUTPUTS + output, mask=live_output, other=0.0)
                weights += offset.to(tl.float32)[:, None]
            column = (group * GROUP + lane)[:, None]
            inputs = tl.load(x + row[None, :] * INPUTS + column, mask=live_row & (column < INPUTS), other=0.0)
            total = tl.dot(weights.to(inputs.dtype), inputs, total, input_precision="ieee")
    out_at = row[None, :] * OUTPUTS + output[:, None]
    tl.store(out + out_at, total.to(out.dtype.element_ty), mask=live_row & live_output[:, None])


def multiply(x: torch.Tensor, matrix: GpuInt4Matrix) -> torch.Tensor:
    rows = len(x)
    few, many = _TILE_ROWS if devices.triton_uses_tensor_cores(x.device) else _TILE_ROWS_WITHOUT_TENSOR_CORES
    tile_rows = few if rows <= few else many
    out = x.new_empty(rows, len(matrix))
    multiply_tile[triton.cdiv(rows, tile_rows), triton.cdiv(len(matrix), _TILE_OUTPUTS)](
        x.contiguous(),
        matrix.codes,
        matrix.scales,
        matrix.scales if matrix.offsets is None else matrix.offsets,
        out,
        rows,
        INPUTS=matrix.inputs,
        OUTPUTS=len(matrix),
        PAIRS=len(matrix.codes),
        GROUP=int4.GROUP,
        ZERO_POINT=int4.ZERO_POINT,
        HAS_OFFSETS=matrix.offsets is not None,
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=_TILE_OUTPUTS,
        num_stages=4,
    )
    return out
