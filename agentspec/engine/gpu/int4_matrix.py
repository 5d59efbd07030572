"""A matrix that stays in 4 bits on the device, and its product in plain torch."""

from dataclasses import dataclass

import torch
from torch.nn.functional import linear, pad

from agentspec.engine.weights.int4 import GROUP, ZERO_POINT, Int4Matrix

_NUMBERS_AT_ONCE = 1 << 24
"""The weights that torch dequantises at a time, which bounds its scratch memory."""


@dataclass(frozen=True, slots=True)
class GpuInt4Matrix:
    """An `Int4Matrix`, laid out so that neighbouring outputs are neighbours in memory."""

    codes: torch.Tensor
    """uint8 [pair of groups, output, GROUP]. The low 4 bits are the first group's, and the high 4 the second's."""
    scales: torch.Tensor
    """float16 [pair of groups, first or second, output]."""
    offsets: torch.Tensor | None
    """Like `scales`."""
    inputs: int

    @classmethod
    def of(cls, matrix: Int4Matrix, device: torch.device) -> "GpuInt4Matrix":
        outputs, groups = matrix.scales.shape

        def by_pair(values: torch.Tensor) -> torch.Tensor:
            return pad(values.to(device), (0, groups % 2)).T.contiguous().view(-1, 2, outputs)

        codes = pad(matrix.codes.to(device), (0, groups % 2 * GROUP))
        first, second = codes.reshape(outputs, -1, 2, GROUP).unbind(2)
        packed = (first | second << 4).transpose(0, 1).contiguous()
        offsets = None if matrix.offsets is None else by_pair(matrix.offsets)
        return cls(packed, by_pair(matrix.scales), offsets, matrix.inputs)

    def __len__(self) -> int:
        return self.codes.shape[1]

    def dequantised(self, outputs: slice, dtype: torch.dtype) -> torch.Tensor:
        """Return the weights of these outputs, as [output, input]."""
        packed = self.codes[:, outputs].transpose(0, 1)
        weights = torch.stack([packed & 15, packed >> 4], 2).float().sub_(ZERO_POINT)
        weights *= self.scales[:, :, outputs, None].permute(2, 0, 1, 3)
        if self.offsets is not None:
            weights += self.offsets[:, :, outputs, None].permute(2, 0, 1, 3)
        return weights.to(dtype).flatten(1)[:, : self.inputs]


def multiply_on_torch(x: torch.Tensor, matrix: GpuInt4Matrix) -> torch.Tensor:
    """Multiply rows of inputs by the matrix, which is dequantised anew, a part at a time."""
    step = max(1, _NUMBERS_AT_ONCE // matrix.inputs)
    parts = [slice(first, first + step) for first in range(0, len(matrix), step)]
    return torch.cat([linear(x, matrix.dequantised(part, x.dtype)) for part in parts], 1)
