"""The Triton kernels' work in plain torch: what they are checked against, and what runs if one is turned off.

`qkv` is [row, (query, key and value heads) x dimension]. `keys` and `values` are [slot, KV head, dimension].
"""

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from agentspec.engine.gpu.layout import DeviceBatch
from agentspec.engine.gpu.weights import GpuRope

_ROWS_PER_MASK = 256
_TOLERANCE = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4}


class FastPathMismatchError(Exception):
    """A fast path's result is not the reference's."""


def compare(got: torch.Tensor, wanted: torch.Tensor) -> None:
    """Raise unless the two agree. Each row may be off by rounding, at the scale of its largest number."""
    scale = wanted.float().abs().amax(-1, keepdim=True).clamp(min=1e-20)
    error = float(((got.float() - wanted.float()).abs() / scale).max())
    if not error <= _TOLERANCE[got.dtype]:
        raise FastPathMismatchError(f"it differs from the torch reference by {error:.1%}")


def add_and_norm(residual: torch.Tensor, change: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Add `change` to `residual` in place, and return the RMS norm of the sum."""
    return rms_norm(residual.add_(change), weight.shape, weight, epsilon).to(change.dtype)


def rotate_and_cache(
    qkv: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, batch: DeviceBatch, rotation: GpuRope
) -> None:
    """Rotate the queries in place, and write the rotated keys and the values to their slots."""
    _, kv_heads, dim = keys.shape
    by_head = qkv.view(len(qkv), -1, dim)
    targets = batch.targets.long()
    x = by_head[:, :-kv_heads].float()
    if rotation.norms is not None:
        x = rms_norm(x, [dim], eps=rotation.epsilon) * rotation.norms
    low, high = x.chunk(2, -1)
    cosine, sine = rotation.angles.index_select(0, batch.positions)[:, None].chunk(2, -1)
    rotated = torch.cat([low * cosine - high * sine, high * cosine + low * sine], -1).to(qkv.dtype)
    keys.index_copy_(0, targets, rotated[:, -kv_heads:])
    values.index_copy_(0, targets, by_head[:, -kv_heads:])
    by_head[:, : -2 * kv_heads] = rotated[:, :-kv_heads]


def gate(both: torch.Tensor) -> torch.Tensor:
    gates, ups = both.float().chunk(2, -1)
    return (silu(gates) * ups).to(both.dtype)


def attend(
    qkv: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, batch: DeviceBatch, window: int | None
) -> torch.Tensor:
    if batch.chunks is None:
        raise ValueError("torch's attention cannot be part of a graph")
    _, kv_heads, dim = keys.shape
    queries = torch.unflatten(qkv[:, : -2 * kv_heads * dim], 1, (kv_heads, -1, dim))
    out = queries.new_zeros(queries.shape)
    group = queries.shape[2]
    row = slots_at = 0
    for chunk in batch.chunks:
        slots = batch.slots[slots_at : slots_at + len(chunk.slots)]
        end = row + len(chunk.tokens)
        own_keys, own_values = (pool.index_select(0, slots).transpose(0, 1)[None] for pool in (keys, values))
        for first in range(row, end, _ROWS_PER_MASK):
            rows = slice(first, min(end, first + _ROWS_PER_MASK))
            distance = batch.positions[rows, None] - torch.arange(len(slots), dtype=torch.int32, device=qkv.device)
            visible = ((distance >= 0) & (distance < (window or len(slots)))).repeat(group, 1)
            # A group's heads go in as further rows: with a mask, torch's own grouping would keep every score.
            stacked = queries[rows].permute(1, 2, 0, 3).flatten(1, 2)[None]
            mixed = scaled_dot_product_attention(stacked, own_keys, own_values, visible)
            out[rows] = mixed[0].unflatten(1, (group, -1)).permute(2, 0, 1, 3)
        row = end
        slots_at += len(slots)
    return out.flatten(1)
