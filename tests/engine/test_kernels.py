import sys
import threading
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from agentspec.engine.kernels import _native
from agentspec.engine.kernels.cpu import CpuKernels, PackedAttention
from agentspec.engine.kernels.kv import KvPool
from agentspec.engine.kernels.packing import pack, pack_gated, unpack_rows
from agentspec.engine.weights.int4 import quantise_int4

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


def signs(seed, *shape):
    return np.sign(normal(seed, *shape))


@pytest.mark.parametrize("nonzero", [1, 2, 3, 4, 8, 17, 32])
def test_integer_sums_neither_overflow_nor_saturate_where_inputs_and_weights_line_up(kernels, nonzero):
    # Each row of x is a row of the matrix, or minus one, so its product with that row is the largest that can be.
    rows = np.concatenate([np.ones((1, 128), np.float32), signs(0, 15, 128)]) * (np.arange(128) % 32 < nonzero)
    x = np.concatenate([rows * 1e4, rows * -1e4, rows[:1] * 0])
    for matrix in (torch.from_numpy(rows), quantise_int4(torch.from_numpy(rows))):
        packed = pack(matrix, None, int8=True)
        assert error(kernels.project(x, packed), x @ unpack_rows(packed, np.arange(16)).T) < 0.012


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("norm", [None, np.ones(96, np.float32)])
def test_an_input_that_is_not_finite_shows_in_its_own_row_alone(kernels, bad, norm):
    x, weight = normal(0, 3, 96), torch.from_numpy(normal(1, 8, 96))
    x[1, 42] = bad
    for matrix in (weight, quantise_int4(weight)):
        got = kernels.project(x, pack(matrix, None, int8=True)._replace(norm=norm))
        assert np.isfinite(got).sum(1).tolist() == [8, 0, 8]


def test_an_outlier_does_not_drown_the_inputs_beside_it(kernels):
    x, weight = normal(0, 9, 512), normal(1, 40, 512)
    x[:, 7], x[3, 300], weight[:, [7, 300]] = 300, -200, 0
    packed = pack(torch.from_numpy(weight), None, int8=True)
    assert error(kernels.project(x, packed), x @ weight.T) < 0.02  # in int8 alone it is 0.15


@given(seed=seeds, rows=st.integers(1, 14), inputs=st.integers(1, 100), outputs=st.integers(1, 70), shift=st.booleans())
def test_4_bit_weights_are_packed_whole_and_multiplied_as_they_are(kernels, seed, rows, inputs, outputs, shift):
    x, matrix = normal(seed, rows, inputs), quantise_int4(torch.from_numpy(normal(seed + 1, outputs, inputs)))
    if shift:
        matrix = replace(matrix, offsets=torch.from_numpy(normal(seed + 2, *matrix.scales.shape)).half())
    packed = pack(matrix, None, int8=True)
    assert np.array_equal(unpack_rows(packed, np.arange(outputs)), matrix.dequantised())
    assert error(kernels.project(x, packed) / inputs**0.5, x @ matrix.dequantised().numpy().T / inputs**0.5) < 0.04


def test_int4_leaves_less_error_than_ggufs_q4_0():
    weight, kind = normal(0, 64, 256), gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(weight, kind), kind)
    ours = quantise_int4(torch.from_numpy(weight)).dequantised().numpy()
    assert np.square(ours - weight).sum() < 0.93 * np.square(theirs - weight).sum()


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_a_projected_row_does_not_depend_on_its_neighbours_or_the_threads(kernels, precision):
    x = normal(0, 75, 4100) ** 5 * np.logspace(-3, 3, 75, dtype=np.float32)[:, None]
    halves = torch.from_numpy(normal(1, 2, 50, 4100))
    if precision == "int4":
        halves = map(quantise_int4, halves)
    matrix = pack_gated(*halves, None, None, int8=precision != "float32")
    one_thread = CpuKernels(1, EPSILON, kernels.instruction_set)
    alone = np.concatenate([one_thread.project(row[None], matrix) for row in x])
    for rows in (*range(2, 15), 75):
        assert np.array_equal(kernels.project(x[:rows], matrix), alone[:rows])


def attention_layer(kv_heads, dim, length, half, window=None):
    angles = np.arange(length)[:, None] * np.logspace(0, -3, dim // 2)
    rotation = np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    pool = KvPool(1, kv_heads, dim, 2 * length, half=half)
    steps = pool.steps[0] if half else None
    return PackedAttention(pool.keys[0], pool.values[0], rotation, window=window or 0, steps=steps)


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


@pytest.mark.parametrize("size", [0, 1e-9, 1, 1e9])
def test_an_int16_cache_holds_keys_and_values_of_any_size_that_all_line_up(kernels, size):
    head = np.eye(1, 128, dtype=np.float32) * size + normal(0, 1, 128) * size / 100
    qkv = np.tile(head, (600, 3))
    layer = attention_layer(1, 128, 600, True)._replace(rotation=None)
    got = attend_in_pieces(kernels, qkv, layer, np.arange(600, dtype=np.int32), [600])
    assert np.abs(got - head).max() <= 0.01 * size


@pytest.mark.parametrize("half", [False, True])
def test_kv_that_is_read_and_written_to_other_slots_attends_as_before(kernels, half):
    qkv, slots = normal(0, 80, 4 * 2 * 40), np.arange(80, dtype=np.int32)
    moved = np.concatenate([np.arange(101, 144), [7], np.arange(30, 66)]).astype(np.int32)
    pools = [KvPool(1, 2, 40, 160, half=half) for _ in range(2)]
    first, second = (
        PackedAttention(pool.keys[0], pool.values[0], None, steps=pool.steps[0] if half else None) for pool in pools
    )
    whole = attend_in_pieces(kernels, qkv, first, slots, [80])
    data = pools[0].read(slots[:79])
    pools[1].write(moved[:21], data, 0)
    pools[1].write(moved[21:79], data, 21)
    assert np.array_equal(kernels.attend(qkv[79:].copy(), second, np.int32([[1, 80, 0]]), moved), whole[79:])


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
