"""What lies between a layer's matrix products, each as one Triton kernel. `reference` says what they compute."""

import torch
import triton
import triton.language as tl

from agentspec.engine.gpu.layout import DeviceBatch
from agentspec.engine.gpu.weights import GpuRope

_GATE_LANES = 1024


@triton.jit
def add_and_norm_row(residual, change, weight, out, epsilon, WIDTH: tl.constexpr, KV_WINDOWS: tl.constexpr):
    lane = tl.arange(0, KV_WINDOWS)
    at = tl.program_id(0) * WIDTH + lane
    live = lane < WIDTH
    x = tl.load(residual + at, mask=live, other=0.0) + tl.load(change + at, mask=live, other=0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * tl.load(weight + lane, mask=live, other=0.0)
    tl.store(residual + at, x, mask=live)
    tl.store(out + at, normed.to(out.dtype.element_ty), mask=live)


@triton.jit
def rotate_and_cache_row(
    qkv,
    keys,
    values,
    positions,
    targets,
    angles,
    norms,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    KV_WINDOWS: tl.constexpr,
    NORMED: tl.constexpr,
):
    row = tl.program_id(0)
    head = tl.arange(0, HEAD_LANES)[:, None]
    lane = tl.arange(0, KV_WINDOWS)[None, :]
    is_query = (head < HEADS) & (lane < HALF)
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS) & (lane < HALF)
    within = head * 2 * HALF + lane
    at = qkv + row * (HEADS + 2 * KV_HEADS) * 2 * HALF + within
    low = tl.load(at, mask=is_query | is_key, other=0.0).to(tl.float32)
    high = tl.load(at + HALF, mask=is_query | is_key, other=0.0).to(tl.float32)
    if NORMED:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= shrink * tl.load(norms + within, mask=is_query | is_key, other=0.0)
        high *= shrink * tl.load(norms + within + HALF, mask=is_query | is_key, other=0.0)
    angle_at = angles + tl.load(positions + row).to(tl.int64) * 2 * HALF + lane
    cosine = tl.load(angle_at, mask=lane < HALF, other=0.0)
    sine = tl.load(angle_at + HALF, mask=lane < HALF, other=0.0)
    new_low = (low * cosine - high * sine).to(qkv.dtype.element_ty)
    new_high = (high * cosine + low * sine).to(qkv.dtype.element_ty)

    cached = (tl.load(targets + row).to(tl.int64) * KV_HEADS - HEADS) * 2 * HALF + within
    tl.store(keys + cached, new_low, mask=is_key)
    tl.store(keys + cached + HALF, new_high, mask=is_key)
    tl.store(values + cached, tl.load(at + KV_HEADS * 2 * HALF, mask=is_key), mask=is_key)
    tl.store(values + cached + HALF, tl.load(at + KV_HEADS * 2 * HALF + HALF, mask=is_key), mask=is_key)
    tl.store(at, new_low, mask=is_query)
    tl.store(at + HALF, new_high, mask=is_query)


@triton.jit
def gate_row(both, out, WIDTH: tl.constexpr, KV_WINDOWS: tl.constexpr):
    row = tl.program_id(0)
    lane = tl.program_id(1) * KV_WINDOWS + tl.arange(0, KV_WINDOWS)
    gate = tl.load(both + row * 2 * WIDTH + lane, mask=lane < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(both + row * 2 * WIDTH + WIDTH + lane, mask=lane < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + lane, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), mask=lane < WIDTH)


def add_and_norm(residual: torch.Tensor, change: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    out = torch.empty_like(change)
    rows, width = change.shape
    lanes = triton.next_power_of_2(width)
    add_and_norm_row[rows,](residual, change, weight, out, float(epsilon), WIDTH=width, KV_WINDOWS=lanes, num_warps=8)
    return out


def rotate_and_cache(
    qkv: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, batch: DeviceBatch, rotation: GpuRope
) -> None:
    _, kv_heads, dim = keys.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    rotate_and_cache_row[len(qkv),](
        *(qkv, keys, values, batch.positions, batch.targets, rotation.angles),
        rotation.angles if rotation.norms is None else rotation.norms,
        float(rotation.epsilon),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=dim // 2,
        HEAD_LANES=triton.next_power_of_2(heads + kv_heads),
        KV_WINDOWS=triton.next_power_of_2(dim // 2),
        NORMED=rotation.norms is not None,
        num_warps=8,
    )


def gate(both: torch.Tensor) -> torch.Tensor:
    rows = len(both)
    width = both.shape[1] // 2
    out = both.new_empty(rows, width)
    gate_row[rows, triton.cdiv(width, _GATE_LANES)](both, out, WIDTH=width, KV_WINDOWS=_GATE_LANES)
    return out
