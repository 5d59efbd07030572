import inspect
import textwrap

import numpy as np
import pytest
import torch

from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.bench.engine.precision import logprobs_of
from agentspec.engine.hub import fetch_weights, find_checkpoint
from agentspec.engine.loading import load_runner
from agentspec.engine.plan import make_plan
from agentspec.engine.reference import logits_from_disk, measure_input_sizes
from agentspec.engine.weights.int4 import quantise_int4
from agentspec.engine.weights.source import CheckpointTensors
from tests.support.models import SMALL_MODEL, save_tiny_model


def test_int8_keeps_a_real_models_perplexity_and_int4_most_of_it():
    checkpoint = find_checkpoint(SMALL_MODEL)
    fetch_weights(checkpoint)
    text = PromptBuilder(checkpoint).vocabulary.encode(inspect.getsource(textwrap))[:768]
    logits = torch.from_numpy(logits_from_disk(checkpoint, np.int32(text[:-1])))
    full = float(torch.nn.functional.cross_entropy(logits, torch.tensor(text[1:])).exp())
    int8, int4 = (
        np.exp(-np.mean(logprobs_of(load_runner(make_plan(checkpoint, "cpu", precision, 10**8)), text)))
        for precision in ("int8", "int4")
    )
    assert full < 30
    assert int8 == pytest.approx(full, rel=0.02)
    assert full * 1.02 < int4 < full * 1.25


def test_int4_rounds_the_weights_of_large_inputs_more_closely():
    weight = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    sizes = torch.ones(64).index_fill(0, torch.tensor([3, 40]), 20)
    plain, informed = (((quantise_int4(weight, one).dequantised() - weight) * sizes).norm() for one in (None, sizes))
    assert informed < 0.7 * plain


@pytest.mark.parametrize("architecture", ["llama", "phi3", "qwen3_moe"])
def test_each_matrix_is_given_the_sizes_of_its_own_inputs(tmp_path, architecture):
    _, checkpoint = save_tiny_model(tmp_path, architecture)
    spec = checkpoint.required_spec
    tensors = CheckpointTensors.of_layer(checkpoint, spec, 1, measure_input_sizes(checkpoint))
    linears = [tensors.stored(*spec.names.qkv), tensors.stored(spec.names.attention_out)]
    if spec.layers[1].mlp.routing:
        linears.append(tensors.expert(0)[0])
    else:
        linears += [tensors.stored(*spec.names.gate_and_up), tensors.stored(spec.names.mlp_out)]
    assert [linear.input_sizes.shape for linear in linears] == [linear.parts[0].shape[1:] for linear in linears]
