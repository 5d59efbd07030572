"""Matrices in 4 bits, as both the CPU and the GPU take them before they lay them out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

GROUP = 32
"""The inputs that share a scale, as in GGUF's 4-bit types and in csrc/kernels.h."""
ZERO_POINT = 8

_PEAK_CODES = (7.0, 7.5, 8.0, 8.5, 9.0)
"""A group's largest weight is tried at minus each of these. Past 8 it is clipped, and the others get finer steps."""
_NUMBERS_AT_ONCE = 1 << 17
_NUMBERS_AT_ONCE_ON_A_GPU = 1 << 24


@dataclass(frozen=True, slots=True)
class Int4Matrix:
    """A matrix whose weights are (code - ZERO_POINT) * scale + offset."""

    codes: torch.Tensor
    """uint8 [outputs, groups * GROUP], from 0 to 15."""
    scales: torch.Tensor
    """float16 [outputs, groups]."""
    offsets: torch.Tensor | None
    """Like `scales`. Only some GGUF types have them."""
    inputs: int

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | torch.Tensor) -> "Int4Matrix":
        offsets = None if self.offsets is None else self.offsets[rows]
        return Int4Matrix(self.codes[rows], self.scales[rows], offsets, self.inputs)

    @classmethod
    def joined(cls, parts: Sequence["Int4Matrix"]) -> "Int4Matrix":
        """Join the outputs of matrices that share an input."""
        offsets = None
        if any(part.offsets is not None for part in parts):
            zeros = [torch.zeros_like(part.scales) if part.offsets is None else part.offsets for part in parts]
            offsets = torch.cat(zeros)
        codes = torch.cat([part.codes for part in parts])
        return cls(codes, torch.cat([part.scales for part in parts]), offsets, parts[0].inputs)

    def dequantised(self) -> torch.Tensor:
        """Return the matrix in float32."""
        weights = (self.codes.view(len(self), -1, GROUP).float() - ZERO_POINT) * self.scales[..., None]
        if self.offsets is not None:
            weights += self.offsets[..., None]
        return weights.flatten(1)[:, : self.inputs]


def quantise_int4(weight: torch.Tensor, input_sizes: torch.Tensor | None = None) -> Int4Matrix:
    """Round a matrix of [outputs, inputs], with the scale for each group that leaves the least squared error.

    `input_sizes` says how large each input tends to be. The weights of large inputs are then rounded more closely.
    """
    inputs = weight.shape[1]
    padding = (0, -inputs % GROUP)
    importance = torch.ones(inputs, device=weight.device)
    if input_sizes is not None:
        importance = input_sizes.to(weight.device, torch.float32).square() + 1e-12
    importance = pad(importance, padding).view(-1, GROUP)
    at_once = _NUMBERS_AT_ONCE if weight.device.type == "cpu" else _NUMBERS_AT_ONCE_ON_A_GPU
    codes = []
    scales = []
    for rows in weight.split(max(1, at_once // inputs)):
        groups = pad(rows.float(), padding).view(len(rows), -1, GROUP)
        scale = _best_scales(groups, importance).half()
        codes.append(_levels(groups, scale.float()).add_(ZERO_POINT).to(torch.uint8).flatten(1))
        scales.append(scale.squeeze(-1))
    return Int4Matrix(torch.cat(codes), torch.cat(scales), None, inputs)


def _best_scales(groups: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """Try a few roundings of each group, fit a scale to each by least squares, and keep the best."""
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    best = torch.zeros_like(peak)
    best_gain = torch.zeros_like(peak)
    for code in _PEAK_CODES:
        levels = _levels(groups, peak / -code)
        weighted = levels * importance
        agreement = (weighted * groups).sum(-1, keepdim=True)
        scale = agreement / weighted.mul_(levels).sum(-1, keepdim=True).clamp_(min=1e-30)
        gain = scale * agreement
        best = torch.where(gain > best_gain, scale, best)
        best_gain = torch.maximum(gain, best_gain)
    return best


def _levels(groups: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    stretch = scales.reciprocal().nan_to_num_(posinf=0, neginf=0)
    return (groups * stretch).round_().clamp_(-ZERO_POINT, ZERO_POINT - 1)
