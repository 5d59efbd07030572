import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from agentspec.engine.kernels import _native
from agentspec.engine.kernels.cpu import CpuKernels, PackedAttention
from agentspec.engine.kernels.kv import KvPool
from agentspec.engine.kernels.packing import pack, pack_gated

EPSILON = 1e-5
seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module", params=_native.instruction_sets())
def kernels(request):
    return CpuKernels(3, EPSILON, request.param)


def normal(seed, *shape):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def rms(x, weight):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + EPSILON) * weight


def error(got, wanted):
    return np.abs(got - wanted).max() / max(1, np.abs(wanted).max())


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 0.03)])
@given(seed=seeds, rows=st.integers(1, 27), inputs=st.integers(1, 200), outputs=st.integers(1, 70))
def test_projections_match_numpy(kernels, int8, tolerance, seed, rows, inputs, outputs):
    x, norm, residual = normal(seed, rows, inputs), normal(seed + 1, inputs), normal(seed + 2, rows, outputs)
    gate, up = torch.from_numpy(normal(seed, 2, outputs, inputs)) / inputs**0.5
    gate_bias, up_bias = torch.from_numpy(normal(seed + 3, 2, outputs))
    gates, ups = (rms(x, norm) @ w.numpy().T + b.numpy() for w, b in [(gate, gate_bias), (up, up_bias)])

    assert error(kernels.project(x, pack(gate, gate_bias, int8=int8)._replace(norm=norm)), gates) < tolerance
    gated = kernels.project(x, pack_gated(gate, up, gate_bias, up_bias, int8=int8)._replace(norm=norm))
    assert error(gated, gates / (1 + np.exp(-gates)) * ups) < 2 * tolerance
    wanted = residual + x @ up.numpy().T
    kernels.project_onto(residual, x, pack(up, None, int8=int8))
    assert error(residual, wanted) < tolerance


def test_int8_sums_do_not_overflow_at_the_extremes(kernels):
    x = np.array([[1e4] * 4096, [0] * 4096], np.float32)
    got = kernels.project(x, pack(-torch.ones(16, 4096), None, int8=True))
    np.testing.assert_allclose(got, [[-4096e4] * 16, [0] * 16], rtol=1e-5)


@pytest.mark.parametrize("int8", [False, True])
def test_a_projected_row_does_not_depend_on_its_neighbours_or_the_threads(kernels, int8):
    x = normal(0, 75, 4100) * np.logspace(-3, 3, 75, dtype=np.float32)[:, None]
    matrix = pack_gated(*torch.from_numpy(normal(1, 2, 50, 4100)), None, None, int8=int8)
    one_thread = CpuKernels(1, EPSILON, kernels.instruction_set)
    alone = np.concatenate([one_thread.project(row[None], matrix) for row in x])
    for rows in (*range(2, 15), 75):
        assert np.array_equal(kernels.project(x[:rows], matrix), alone[:rows])


def attention_layer(kv_heads, dim, length, half, window=None):
    angles = np.arange(length)[:, None] * np.logspace(0, -3, dim // 2)
    rotation = np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    pool = KvPool(1, kv_heads, dim, 2 * length, half=half)
    return PackedAttention(pool.keys[0], pool.values[0], rotation, window=window or 0)


def attend_in_pieces(kernels, qkv, layer, slots, ends):
    pieces = zip([0, *ends], ends, strict=False)
    return np.concatenate(
        [kernels.attend(qkv[a:b].copy(), layer, np.array([[b - a, b, 0]], np.int32), slots[:b]) for a, b in pieces]
    )


def reference_attention(qkv, layer, kv_heads, dim):
    heads = qkv.reshape(len(qkv), -1, dim).astype(np.float64)
    queries, keys, values = np.split(heads, [-2 * kv_heads, -kv_heads], axis=1)
    turn = (layer.rotation[:, : dim // 2] + 1j * layer.rotation[:, dim // 2 :])[:, None]
    queries, keys = ((x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * turn for x in (queries, keys))
    queries, keys = (np.concatenate([x.real, x.imag], axis=-1) for x in (queries, keys))
    distance = np.arange(len(qkv))[:, None] - np.arange(len(qkv))
    visible = (distance >= 0) & (distance < (layer.window or len(qkv)))
    group, results = queries.shape[1] // kv_heads, []
    for head in range(queries.shape[1]):  # one at a time, so that the scores stay in the cache
        weights = queries[:, head] @ keys[:, head // group].T / dim**0.5
        weights = np.exp(weights, out=np.zeros_like(weights), where=visible)
        results.append(weights @ values[:, head // group] / weights.sum(-1, keepdims=True))
    return np.concatenate(results, axis=1)


@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-5), (True, 2e-3)])
@settings(max_examples=25)
@given(
    seed=seeds,
    kv_heads=st.sampled_from([1, 2, 5]),
    group=st.sampled_from([1, 2, 3, 7]),
    dim=st.sampled_from([6, 32, 80]),
    length=st.sampled_from([1, 33, 513, 1100]),
    window=st.sampled_from([None, 1, 20, 520]),
)
def test_attention_is_right_and_the_same_however_it_is_split_and_placed(
    kernels, half, tolerance, seed, kv_heads, group, dim, length, window
):
    qkv, random = normal(seed, length, (group + 2) * kv_heads * dim), np.random.default_rng(seed)
    layer = attention_layer(kv_heads, dim, length, half, window)
    whole = attend_in_pieces(kernels, qkv, layer, np.arange(length, dtype=np.int32), [length])
    assert error(whole, reference_attention(qkv, layer, kv_heads, dim)) < tolerance

    runs = np.split(np.arange(2 * length, dtype=np.int32), np.sort(random.integers(0, 2 * length, 30)))
    scattered = np.concatenate([runs[at] for at in random.permutation(len(runs))])[:length]
    ends = sorted({length, max(1, length - 1), *random.integers(1, length + 1, 12).tolist()})
    assert np.array_equal(attend_in_pieces(kernels, qkv, layer, scattered, ends), whole)


def test_values_round_to_float16_as_numpy_does_and_saturate(kernels):
    values = np.concatenate([normal(0, 120) * np.logspace(-9, 4, 120), [0, 2049, 2051, 65504, 65520, 1e9, -1e9, 6e-8]])
    qkv = np.concatenate([np.zeros(256), values]).astype(np.float32)[None]
    got = attend_in_pieces(kernels, qkv, attention_layer(1, 128, 1, True), np.zeros(1, np.int32), [1])
    assert np.array_equal(got[0], qkv[0, 256:].clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize(
    ("spans", "slots", "named"),
    [
        ([[1, 1, 1]], [10_000], "slots"),
        ([[1, 1, 1]], [-1], "slots"),
        ([[2, 2, 1]], [0, 1], "spans"),
        ([[1, 3, 1]], [0, 1], "spans"),
        ([[1, 5, 1]], [0, 1, 2, 3, 4], "spans"),
        ([[1, 1, 2]], [0], "spans"),
    ],
)
def test_attention_refuses_to_leave_its_buffers(kernels, spans, slots, named):
    with pytest.raises(ValueError, match=named):
        kernels.attend(normal(0, 1, 24), attention_layer(1, 8, 4, True), np.int32(spans), np.int32(slots))


def test_a_projection_refuses_arrays_that_do_not_fit(kernels):
    matrix = pack(torch.ones(16, 64), None, int8=True)
    for x, by, named in [
        (normal(0, 1, 65), matrix, "x"),
        (np.ones((1, 64)), matrix, "x"),
        (normal(0, 1, 64), matrix._replace(outputs=33), "outputs"),
        (normal(0, 1, 64), matrix._replace(scales=None), "weights"),
    ]:
        with pytest.raises(ValueError, match=f"^{named} has"):
            kernels.project(x, by)


def test_kernels_release_the_gil(kernels):
    x, matrix = normal(0, 512, 1024), pack(torch.ones(1024, 1024), None, int8=True)
    out, go, calls = np.zeros((512, 1024), np.float32), threading.Event(), 0
    other = threading.Thread(target=go.wait)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if the kernel lets it
    try:
        other.start()
        go.set()
        while other.is_alive() and calls < 200:
            kernels.project_onto(out, x, matrix)
            calls += 1
    finally:
        sys.setswitchinterval(interval)
    assert calls < 200
