"""What follows from a family's spec: its runner, its window and its size, and the check that it is true."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from agentspec.core.errors import SetupError
from agentspec.engine import devices, plan
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.loading import load_runner
from agentspec.engine.models import FAMILIES, llama
from agentspec.engine.plan import ModelLoadOptions, make_plan
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.weights.cache import WeightCache
from tests.support.models import (
    ARCHITECTURES,
    GPU_ARCHITECTURES,
    SHAPE,
    YARN_ROPE,
    prompt,
    save_tiny_model,
    worst_error,
)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_spec_that_is_wrong_is_caught_at_every_load(tmp_path, monkeypatch, precision):
    """Taken for a Llama, SmolLM3 is rotated in layers where it should not be."""
    monkeypatch.setitem(FAMILIES, "smollm3", llama.spec)
    _, checkpoint = save_tiny_model(tmp_path / "model", ("smollm3", {"no_rope_layers": [0, 0]}))
    for _ in ("packed afresh", "mapped"):
        with pytest.raises(SetupError, match=r"\(smollm3\) is refused, because the local engine disagrees"):
            load_runner(make_plan(checkpoint, "cpu", precision), cache=WeightCache(tmp_path / "weights", 3600))


def test_a_head_that_is_said_to_be_tied_and_is_not_is_read_as_transformers_reads_it(tmp_path):
    _, checkpoint = save_tiny_model(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"lm_head.weight": torch.randn_like(tensors["model.embed_tokens.weight"])}, path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert worst_error(load_runner(make_plan(checkpoint, "cpu", "float32")), model) < 1e-4


def test_an_option_that_no_spec_states_sends_the_model_to_the_general_runner(tmp_path):
    model, checkpoint = save_tiny_model(tmp_path, ("llama", {"hidden_act": "relu"}))
    planned = make_plan(checkpoint, "cpu", "float32")
    assert (planned.runner, planned.why_general) == ("general", "no tuned runner has the activation relu")
    assert worst_error(load_runner(planned), model) < 1e-4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_card_takes_the_specs_that_it_can(tmp_path, architecture):
    _, checkpoint = save_tiny_model(tmp_path, architecture)
    placed = plan._placed(
        ModelLoadOptions(checkpoint, precision="float16"), devices.DeviceChoice(torch.device("cuda:0"), "simulated")
    )
    assert placed.runner == ("gpu" if architecture in GPU_ARCHITECTURES else "general")
    assert bool(placed.why_general) == (placed.runner == "general")


def test_yarn_sets_the_window_where_the_config_states_the_old_one(tmp_path):
    model, checkpoint = save_tiny_model(
        tmp_path, ("qwen3", {"rope_parameters": YARN_ROPE}), SHAPE | {"max_position_embeddings": 350}
    )
    planned = make_plan(checkpoint, "cpu", "float32")
    assert planned.window == 1400
    assert worst_error(load_runner(planned), model) < 1e-4


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_a_tied_head_is_stored_once(tmp_path, precision):
    def sizes(tied):
        shape = SHAPE | {"vocab_size": 32_000, "hidden_size": 192}
        _, checkpoint = save_tiny_model(tmp_path / str(tied), ("llama", {"tie_word_embeddings": tied}), shape)
        planned = make_plan(checkpoint, "cpu", precision)
        return planned.weight_bytes, sum(one.nbytes for one in load_runner(planned).arrays.values())

    (planned, held), (_, held_untied) = sizes(True), sizes(False)
    assert held_untied - held == 32_000 * 192 * 4
    assert planned == pytest.approx(held, rel=0.1)


def test_experts_that_are_stored_stacked_give_the_same_logits(tmp_path):
    def logits(folder, **saving):
        save_tiny_model(folder, "qwen3_moe", **saving)
        planned = replace(make_plan(find_checkpoint(str(folder)), "cpu"), capacity=256)
        tokens = prompt(0, 30)
        return load_runner(planned).forward([SequenceChunk(tokens, tokens.argsort().astype("int32"), 30)])[0].tolist()

    assert logits(tmp_path / "apart") == logits(tmp_path / "stacked", save_original_format=False)
    assert "model.layers.1.mlp.experts.down_proj" in load_file(tmp_path / "stacked" / "model.safetensors")
