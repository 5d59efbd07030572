"""One tensor of a GGUF file, read on demand as floats or as 4-bit codes."""

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from gguf.quants import Q4_K
from numpy.typing import NDArray

from agentspec.core.errors import SetupError
from agentspec.engine.weights.int4 import GROUP, ZERO_POINT, Int4Matrix

_FLOATS = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_INT4_WITH_OFFSETS = (GGMLQuantizationType.Q4_1, GGMLQuantizationType.Q4_K)
_NUMBERS_AT_ONCE = 1 << 20


@dataclass(frozen=True, slots=True)
class GgufTensor:
    """A tensor's place in a file. It is read and not mapped, so it takes memory only while it is in use."""

    path: Path
    offset: int
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    interleaved_heads: int = 0
    """If not 0, the rows are this many heads in llama.cpp's order, which puts each rotated pair side by side."""
    shift: float = 0
    """What was added to every number when the file was written."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> "GgufTensor":
        """Select one expert of a stack, or a run of rows. This reads nothing."""
        if self.interleaved_heads:
            raise ValueError("interleaved rows are read all at once")
        row_size = self.size // len(self)
        if isinstance(rows, int):
            return replace(self, offset=self.offset + range(len(self))[rows] * row_size, shape=self.shape[1:])
        chosen = range(len(self))[rows]
        return replace(self, offset=self.offset + chosen.start * row_size, shape=(len(chosen), *self.shape[1:]))

    @property
    def size(self) -> int:
        """Return the tensor's bytes in the file."""
        block_numbers, block_bytes = GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // block_numbers * block_bytes

    @property
    def is_int4(self) -> bool:
        """Return whether an `Int4Matrix` can hold the tensor's own codes."""
        return self.kind == GGMLQuantizationType.Q4_0 or self.has_offsets

    @property
    def has_offsets(self) -> bool:
        return self.kind in _INT4_WITH_OFFSETS

    def floats(self) -> torch.Tensor:
        """Read the tensor in the type of float that it is stored in, or else in float32."""
        rows = self._read()
        if self.kind in _FLOATS:
            numbers = torch.from_numpy(rows).view(_FLOATS[self.kind]).view(self.shape)
        else:
            numbers = torch.empty(self.shape)
            # In pieces, since gguf holds two copies of whatever it dequantises.
            step = max(1, _NUMBERS_AT_ONCE // self.shape[-1])
            for first in range(0, len(rows), step):
                numbers.numpy()[first : first + step] = dequantize(rows[first : first + step], self.kind)
        if self.shift:
            return numbers.float() - self.shift
        return numbers

    def int4(self) -> Int4Matrix:
        """Read a matrix that `is_int4` with its codes unchanged."""
        outputs, inputs = self.shape
        blocks = self._read().reshape(-1, GGML_QUANT_SIZES[self.kind][1])
        scales = _half_at(blocks, 0)
        lowest = None
        if self.kind == GGMLQuantizationType.Q4_K:
            # A block has 8 groups. Each has a multiplier of 6 bits for the block's scale, and one for its minimum.
            scale_multipliers, minimum_multipliers = Q4_K.get_scale_min(blocks[:, 4:16])
            scales = scales * torch.from_numpy(scale_multipliers)
            lowest = -_half_at(blocks, 2) * torch.from_numpy(minimum_multipliers)
            codes = _nibbles(blocks[:, 16:], run=GROUP)
        else:
            if self.has_offsets:
                lowest = _half_at(blocks, 2)
            codes = _nibbles(blocks[:, -GROUP // 2 :], run=GROUP // 2)
        offsets = None
        if lowest is not None:
            offsets = (lowest + ZERO_POINT * scales).half().view(outputs, -1)
        return Int4Matrix(codes.view(outputs, inputs), scales.half().view(outputs, -1), offsets, inputs)

    def _read(self) -> NDArray[np.uint8]:
        """Read the bytes of each row, in transformers' order of rows."""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        if len(data) < self.size:
            raise SetupError(f"{self.path} is cut short. Fetch it again.")
        if self.interleaved_heads:
            pairs = data.reshape(self.interleaved_heads, -1, 2, self.size // len(self))
            data = np.ascontiguousarray(pairs.swapaxes(1, 2))
        return data.reshape(*self.shape[:-1], -1) if len(self.shape) > 1 else data[None]


def _half_at(blocks: NDArray[np.uint8], at: int) -> torch.Tensor:
    """Read the float16 at this byte of each block, as float32 [blocks, 1]."""
    return torch.from_numpy(blocks[:, at : at + 2].view(np.float16).astype(np.float32))


def _nibbles(packed: NDArray[np.uint8], run: int) -> torch.Tensor:
    """Unpack codes, where `run` bytes hold that many codes in their low halves and the next in their high halves."""
    runs = torch.from_numpy(packed).reshape(-1, run)
    return torch.cat([runs & 0x0F, runs >> 4], dim=1)
