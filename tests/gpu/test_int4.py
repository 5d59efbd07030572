"""Weights in 4 bits: the kernel, the runner and the plan's figures."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from agentspec.engine import devices
from agentspec.engine.gpu import fixed_passes, int4_matrix, layout, self_tests, weights
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.gpu.int4_matrix import GpuInt4Matrix, multiply_on_torch
from agentspec.engine.gpu.model import GpuModel
from agentspec.engine.gpu.paths import PATHS
from agentspec.engine.gpu.reference import compare
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.loading import load_runner
from agentspec.engine.plan import make_plan
from agentspec.engine.reference import logits_from_disk
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.runners.gpu import GpuRunner
from agentspec.engine.weights.int4 import quantise_int4
from tests.gpu.support import DEVICE, DTYPES, ON_CARD, gpu_runner, intercepting, new_capture, verdicts
from tests.support.gguf_files import write_gguf
from tests.support.models import SHAPE, prompt, save_tiny_model

SMALL = ModelDimensions(32, 48, 2, 1, 16, 300, 1e-5, True, (None,))


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    """A model with biases, in 4 bits with and without offsets, but for two matrices. Its original is beside it."""
    folder = tmp_path_factory.mktemp("gguf")
    shape = SHAPE | {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model, _ = save_tiny_model(folder / "original", ("qwen2", {}), shape)
    kinds = {"blk.0.attn_v.weight": Kind.Q8_0, "blk.0.ffn_down.weight": Kind.Q8_0, "blk.1.attn_k.weight": Kind.Q4_1}
    return write_gguf(folder / "model.gguf", model, lambda name: kinds.get(name, Kind.Q4_0))


def bytes_of(matrix):
    if torch.is_tensor(matrix):
        return matrix.nbytes
    return sum(part.nbytes for part in (matrix.codes, matrix.scales, matrix.offsets) if part is not None)


def with_offsets(weight):
    matrix = quantise_int4(weight)
    return replace(matrix, offsets=matrix.scales.abs() / 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 128), (17, 70, 72), (70, 5, 100)])
@pytest.mark.parametrize("quantise", [quantise_int4, with_offsets])
def test_both_products_are_that_of_the_dequantised_matrix(monkeypatch, dtype, rows, outputs, inputs, quantise):
    from agentspec.engine.gpu.int4_matmul import multiply

    monkeypatch.setattr(int4_matrix, "_NUMBERS_AT_ONCE", 3000)
    torch.manual_seed(rows)
    matrix = quantise(torch.randn(outputs, inputs))
    x = torch.randn(rows, inputs).to(DEVICE, dtype)
    wanted = x.float() @ matrix.dequantised().T.to(DEVICE)
    for product in (multiply, multiply_on_torch):
        compare(product(x, GpuInt4Matrix.of(matrix, DEVICE)), wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rows_result_does_not_depend_on_its_batch(dtype, monkeypatch):
    from agentspec.engine.gpu.int4_matmul import multiply

    # The interpreter's dot is BLAS, whose order of sums depends on the shape. This one adds the inputs in turn.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: sum(a.T[:, :, None].astype(dtype) * b[:, None]))
    torch.manual_seed(0)
    matrix = GpuInt4Matrix.of(with_offsets(torch.randn(70, 200)), DEVICE)
    x = torch.randn(70, 200).to(DEVICE, dtype)
    together = multiply(x, matrix)
    for rows in (slice(0, 1), slice(69, 70), slice(30, 35), slice(3, 40)):
        assert torch.equal(multiply(x[rows], matrix), together[rows])


def test_the_self_test_passes_the_kernel_but_not_one_that_ignores_offsets(monkeypatch):
    from agentspec.engine.gpu import int4_matmul

    def problem():
        decided = {name: "left out" for name in PATHS if name != "int4"}
        return dict(self_tests.run(self_tests.GpuSelfTestConfig(SMALL, str(DEVICE), "float16", decided, True)))["int4"]

    right = int4_matmul.multiply
    assert problem() is None
    monkeypatch.setattr(int4_matmul, "multiply", lambda x, matrix: right(x, replace(matrix, offsets=None)))
    assert "differs from the torch reference" in problem()


def test_the_runner_matches_transformers_on_a_ggufs_own_4_bit_matrices(gguf_file):
    checkpoint = find_checkpoint(str(gguf_file))
    runner = gpu_runner(checkpoint, 64, packing="mixed")
    tokens = prompt(0, 20)
    [logits] = runner.forward([SequenceChunk(tokens, np.arange(20, dtype=np.int32), 20)])
    np.testing.assert_allclose(logits, logits_from_disk(checkpoint, tokens), atol=0.02)  # offsets are in float16
    assert runner.description.startswith("int4 weights")


def test_stored_kv_is_not_shared_between_packings(gguf_file):
    checkpoint = find_checkpoint(str(gguf_file))
    assert len({gpu_runner(checkpoint, 8, packing=one).identity for one in ("floats", "mixed", "int4")}) == 3


@pytest.mark.parametrize("kernel", [["int4"], []])
def test_a_graph_replays_either_product(monkeypatch, kernel):
    for module in (layout, fixed_passes):
        monkeypatch.setattr(module, "BUCKETS", (4,))
    random = weights.random_weights(SMALL, 64, DEVICE, torch.float32, int4=True)
    plain = GpuRunner(random, 64, verdicts(), str)
    replayed = GpuRunner(random, 64, verdicts("attention", "graphs", *kernel), str, new_capture)
    chunks = [SequenceChunk(prompt(0, 3), np.arange(3, dtype=np.int32), 3)]
    assert replayed.paths["graphs"].on
    np.testing.assert_allclose(replayed.forward(chunks)[0], plain.forward(chunks)[0], atol=1e-3)


@pytest.mark.parametrize(("is_gguf", "precision"), [(False, "int4"), (True, "int4"), (True, "auto")])
def test_a_planned_model_loads_and_takes_the_memory_that_its_plan_says(gguf_file, is_gguf, precision):
    checkpoint = find_checkpoint(str(gguf_file if is_gguf else gguf_file.parent / "original"))
    plan = replace(make_plan(checkpoint, str(DEVICE), precision), runner="gpu", fast_paths=(), capacity=256)
    runner = load_runner(plan)
    loaded = runner._model.weights
    matrices = [part.weight for layer in loaded.layers for part in layer if isinstance(part, weights.GpuLinear)]
    assert loaded.int4_matrices == (6 if precision == "auto" else 8)
    assert plan.step_bytes == sum(map(bytes_of, matrices)) + loaded.head.weight.nbytes
    assert plan.weight_bytes == plan.step_bytes + loaded.embedding.nbytes
    assert plan.slot_bytes == runner.slot_bytes


@pytest.mark.usefixtures("few_buckets")
@pytest.mark.skipif(ON_CARD, reason="it simulates an older card")
def test_before_ampere_a_prompt_goes_to_torch_and_a_step_to_triton(monkeypatch):
    monkeypatch.setattr(devices, "triton_uses_tensor_cores", lambda device: False)
    random = weights.random_weights(SMALL, 64, DEVICE, torch.float32, int4=True)
    fast = GpuModel(random, 64, triton_attention=True, fused=False, triton_int4=True)
    plain = GpuModel(random, 64, triton_attention=False, fused=False)
    launched = set()

    def note(kernel, grid, arguments, constants):
        launched.add(kernel.fn.__name__)
        kernel[grid](*arguments, **constants)

    for rows, wanted in [(20, set()), (1, {"attend_tiles", "join_splits", "multiply_tile"})]:
        chunks = [SequenceChunk(prompt(0, rows), np.arange(20, dtype=np.int32), 1)]
        with intercepting(note):
            compare(fast.hidden(fast.batch(chunks)), plain.hidden(plain.batch(chunks)))
        assert launched == wanted
