"""Weights in 4 bits: the kernel, the runner and the plan's figures."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from agentspec.engine import devices
from agentspec.engine.gpu import fixed_passes, int4_matrix, layout, self_tests, weights
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.gpu.int4_matrix import GpuInt4Matrix, multiply_on_torch
from agentspec.engine.gpu.model import GpuModel
from agentspec.engine.gpu.paths import PATHS
from agentspec.engine.gpu.reference import compare
from agentspec.engine.loading import load_runner
from agentspec.engine.plan import make_plan
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.runners.gpu import GpuRunner
from agentspec.engine.weights.int4 import quantise_int4
from agentspec.engine.weights.source import CheckpointTensors
from tests.gpu.support import DEVICE, DTYPES, ON_CARD, gpu_runner, intercepting, new_capture, verdicts
from tests.support.models import SHAPE, prompt, save_tiny_model, worst_error

SMALL = ModelDimensions(32, 48, 2, 1, 16, 300, 1e-5, True, (None,))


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


def test_the_runner_matches_transformers_on_matrices_that_come_in_4_bits(tmp_path, monkeypatch):
    model, checkpoint = save_tiny_model(tmp_path, "llama3")
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = with_offsets(module.weight.data).dequantised()
    stored = CheckpointTensors.matrix

    def in_4_bits(tensors, *names):
        linear = stored(tensors, *names)
        return linear._replace(weight=with_offsets(linear.weight))

    monkeypatch.setattr(CheckpointTensors, "matrix", in_4_bits)
    narrow = gpu_runner(checkpoint, 1400, int4=True)
    wide = gpu_runner(checkpoint, 1400)
    assert worst_error(narrow, model) < 1e-4
    assert worst_error(wide, model) < 1e-4
    assert narrow.description.startswith("int4 weights")
    assert narrow.identity != wide.identity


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


def test_a_planned_model_loads_and_takes_the_memory_that_its_plan_says(tmp_path):
    shape = SHAPE | {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_attention_heads": 12}
    _, checkpoint = save_tiny_model(tmp_path, "mistral", shape)
    plan = replace(make_plan(checkpoint, str(DEVICE), "int4"), runner="gpu", fast_paths=(), capacity=256)
    runner = load_runner(plan)
    loaded = runner._model.weights
    matrices = [part.weight for layer in loaded.layers for part in layer if isinstance(part, weights.GpuLinear)]
    in_4_bits = sum(matrix.codes.nbytes + matrix.scales.nbytes for matrix in matrices)
    assert plan.step_bytes == in_4_bits + loaded.head.weight.nbytes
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
