"""Attention over the slot pool, in Triton.

A program takes one KV head and one tile, so it reads each key once for all the tile's rows and grouped heads. With few
tiles, several programs share a tile's context, and a second kernel joins their sums.
"""

import math

import torch
import triton
import triton.language as tl

from agentspec.engine.gpu.layout import MOST_SPLITS, DeviceBatch

_NO_WINDOW = 1 << 30
_BLOCK_BYTES = 16_384
"""The size of a block of keys. With the values and two stages, it fits a consumer card's 99 KB of shared memory."""


@triton.jit(do_not_specialize=["window"])
def attend_tiles(
    qkv,
    keys,
    values,
    header,
    tiles,
    slots,
    out,
    sums,
    measures,
    scale,
    window,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KV_WINDOWS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
):
    splits = tl.load(header)
    split = tl.program_id(0) % splits
    kv_head = tl.program_id(1)
    tile = tiles + 4 * (tl.program_id(0) // splits)
    first_row = tl.load(tile)
    rows = tl.load(tile + 1)
    slots_at = tl.load(tile + 2)
    position = tl.load(tile + 3)
    if rows > 0:
        query_index = tl.arange(0, QUERIES)
        lane = tl.arange(0, KV_WINDOWS)
        offset = query_index // (HEADS // KV_HEADS)
        head = kv_head * (HEADS // KV_HEADS) + query_index % (HEADS // KV_HEADS)
        row = first_row + offset
        live = offset < rows
        live_lanes = live[:, None] & (lane < DIM)[None, :]
        query_at = (row * (HEADS + 2 * KV_HEADS) + head) * DIM
        query = tl.load(qkv + query_at[:, None] + lane[None, :], mask=live_lanes, other=0.0)

        oldest = tl.maximum(position - window + 1, 0)
        end = position + rows
        share = tl.cdiv(tl.cdiv(end - oldest, splits), KEYS) * KEYS
        start = oldest + split * share
        end = tl.minimum(start + share, end)

        # Finite, so that a block in which a row sees no key gives 0 and not NaN.
        peak = tl.full([QUERIES], -1e30, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, KV_WINDOWS], tl.float32)
        for block in range(start, end, KEYS):
            key_position = block + tl.arange(0, KEYS)
            present = key_position < end
            slot = tl.load(slots + slots_at + key_position, mask=present, other=0).to(tl.int64)
            kv_at = ((slot * KV_HEADS + kv_head) * DIM)[:, None] + lane[None, :]
            kv_lanes = present[:, None] & (lane < DIM)[None, :]
            key = tl.load(keys + kv_at, mask=kv_lanes, other=0.0)
            value = tl.load(values + kv_at, mask=kv_lanes, other=0.0)

            distance = (position + offset)[:, None] - key_position[None, :]
            visible = present[None, :] & (distance >= 0) & (distance < window)
            scores = tl.where(visible, tl.dot(query, tl.trans(key), input_precision="ieee") * scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            fade = tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
            peak = new_peak

        if SPLIT:
            part = (row * splits + split) * HEADS + head
            tl.store(sums + (part * DIM)[:, None] + lane[None, :], mixed, mask=live_lanes)
            tl.store(measures + 2 * part, peak, mask=live)
            tl.store(measures + 2 * part + 1, total, mask=live)
        else:
            result = mixed / tl.maximum(total, 1e-30)[:, None]
            out_at = ((row * HEADS + head) * DIM)[:, None] + lane[None, :]
            tl.store(out + out_at, result.to(out.dtype.element_ty), mask=live_lanes)


@triton.jit
def join_splits(
    header, sums, measures, out, HEADS: tl.constexpr, DIM: tl.constexpr, KV_WINDOWS: tl.constexpr, SPLITS: tl.constexpr
):
    """A row of padding becomes zeros."""
    row = tl.program_id(0)
    head = tl.program_id(1)
    splits = tl.load(header)
    split = tl.arange(0, SPLITS)
    lane = tl.arange(0, KV_WINDOWS)
    live = split < tl.where(row < tl.load(header + 1), splits, 0)
    part = (row * splits + split) * HEADS + head
    peak = tl.load(measures + 2 * part, mask=live, other=-1e30)
    total = tl.load(measures + 2 * part + 1, mask=live, other=0.0)
    mixed = tl.load(sums + (part * DIM)[:, None] + lane[None, :], mask=live[:, None] & (lane < DIM)[None, :], other=0.0)
    weight = tl.exp2(peak - tl.max(peak, 0))
    result = tl.sum(mixed * weight[:, None], 0) / tl.maximum(tl.sum(total * weight, 0), 1e-30)
    tl.store(out + (row * HEADS + head) * DIM + lane, result.to(out.dtype.element_ty), mask=lane < DIM)


def attend(
    qkv: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, batch: DeviceBatch, window: int | None
) -> torch.Tensor:
    launch = batch.launch
    _, kv_heads, dim = keys.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    lanes = max(16, triton.next_power_of_2(dim))
    split = launch.busy_programs > 0
    parts = launch.parts if split else 1
    out = qkv.new_empty(launch.rows, heads * dim)
    sums, measures = (qkv.new_empty(parts, heads, size, dtype=torch.float32) for size in (dim, 2))
    sizes = {"HEADS": heads, "DIM": dim, "KV_WINDOWS": lanes}
    attend_tiles[launch.programs, kv_heads](
        *(qkv, keys, values, batch.header, batch.tiles, batch.slots, out, sums, measures),
        math.log2(math.e) / math.sqrt(dim),
        min(window or _NO_WINDOW, _NO_WINDOW),
        **sizes,
        KV_HEADS=kv_heads,
        QUERIES=launch.queries,
        KEYS=max(16, min(64, _BLOCK_BYTES // (lanes * keys.element_size()))),
        SPLIT=split,
        num_stages=2,
    )
    if split:
        join_splits[launch.rows, heads](batch.header, sums, measures, out, **sizes, SPLITS=MOST_SPLITS)
    return out
