"""Tiny random models of many architectures, loaded as a user's would be, against transformers' `generate`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from agentspec.core.errors import SetupError
from agentspec.engine.engine import Engine
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.loading import load_runner
from agentspec.engine.plan import make_plan
from agentspec.engine.runners import general
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from tests.support.architectures import (
    END,
    GENERAL,
    SIZES,
    SLIDING,
    TUNED,
    WINDOW,
    generated,
    random_model,
    sometimes_wrong,
)
from tests.support.models import LONG_ROPE, finish, general_runner, prompt, written

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WITH_VISION = {
    "gemma3": ("gemma3_text", VISION, "tuned"),
    "llama4": ("llama4_text", VISION, "general"),
    "mistral3": ("mistral", VISION, "general"),
    "qwen3_5": ("qwen3_5_text", {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}, "general"),
}


def assert_two_turns_are_as_generated(model, runner):
    """Each outgrows the sliding windows, and is given drafts of which some tokens are wrong."""
    first = [*prompt(0, 20), END, *prompt(1, 9)]
    reply = generated(model, first, 12)
    second = [*first, *reply, END, *prompt(2, 6)]
    wanted = {len(first): reply, len(second): generated(model, second, 12)}
    engine = Engine(runner, sometimes_wrong(lambda sequence: wanted[sequence.prompt_length]))
    sequences = [Sequence(tokens, TokenSampler(), 12, {END}) for tokens in (first, second)]
    progress = [step for sequence in sequences for step in finish(engine, sequence)]

    assert [written(sequence) for sequence in sequences] == list(wanted.values())
    assert 0 < sum(step.accepted for step in progress) < sum(step.drafted for step in progress)
    assert sequences[1].reused >= len(first) - 1


def loaded(folder, precision="float32"):
    plan = make_plan(find_checkpoint(str(folder)), "cpu", precision)
    return plan.runner, load_runner(replace(plan, capacity=400), threads=1)


@pytest.mark.parametrize("model_type", TUNED | GENERAL)
def test_it_writes_what_transformers_writes(tmp_path, model_type):
    model = random_model(model_type)
    model.save_pretrained(tmp_path)
    kind, runner = loaded(tmp_path)
    assert kind == ("tuned" if model_type in TUNED else "general")
    assert_two_turns_are_as_generated(model, runner)


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text"])
def test_a_family_that_a_card_leaves_to_the_general_runner_is_right_there(tmp_path, model_type):
    model = random_model(model_type)
    model.save_pretrained(tmp_path)
    assert_two_turns_are_as_generated(model, general_runner(find_checkpoint(str(tmp_path)), 400))


@pytest.mark.parametrize("stray", [WINDOW, SLIDING])
def test_a_window_that_the_model_ignores_is_not_applied(tmp_path, stray):
    model = random_model("granite", **stray)
    model.save_pretrained(tmp_path)
    tokens = prompt(0, 40)
    sequence = Sequence(tokens, TokenSampler(), 12, {END})
    finish(Engine(loaded(tmp_path)[1]), sequence)
    assert written(sequence) == generated(model, tokens, 12, use_cache=False)


@pytest.mark.parametrize("model_type", ["gpt_oss", "lfm2"])
def test_a_span_whose_scores_would_not_fit_is_run_in_pieces(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(general, "_MOST_SCORES", 400)
    model = random_model(model_type)
    model.save_pretrained(tmp_path)
    assert_two_turns_are_as_generated(model, loaded(tmp_path)[1])


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma4_text", "gpt_oss", "qwen3_5_text"])
def test_the_plan_knows_the_size_of_the_kv_and_of_the_tables(tmp_path, model_type):
    model = random_model(model_type)
    model.save_pretrained(tmp_path)
    plan = make_plan(find_checkpoint(str(tmp_path)), "cpu", "float32")
    assert plan.slot_bytes == loaded(tmp_path)[1].slot_bytes
    assert plan.weight_bytes == sum(one.nbytes for one in model.parameters())
    assert plan.footprint.tables == (203 * 4 * 16 if model_type == "gemma4_text" else 0)


@pytest.mark.parametrize("model_type", WITH_VISION)
def test_a_model_that_also_sees_is_run_for_its_text(tmp_path, model_type):
    text_type, vision, wanted_kind = WITH_VISION[model_type]
    text = {"model_type": text_type} | SIZES | (TUNED | GENERAL)[text_type]
    tied = model_type == "gemma3"
    config = AutoConfig.for_model(
        model_type, text_config=text | {"tie_word_embeddings": tied}, vision_config=vision, tie_word_embeddings=tied
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    kind, runner = loaded(tmp_path)
    assert kind == wanted_kind
    assert_two_turns_are_as_generated(model, runner)


@pytest.mark.parametrize("model_type", ["gpt_oss", "mixtral", "olmo2", "qwen3_5_moe_text", "lfm2"])
def test_in_int8_the_general_runner_keeps_no_large_float_matrix_and_stays_near(tmp_path, model_type):
    model = random_model(model_type, initializer_range=0.05)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    _, runner = loaded(tmp_path, "auto")
    tokens = prompt(0, 40)
    (got,) = runner.forward([SequenceChunk(tokens, np.arange(40, dtype=np.int32), 40)])
    wanted = model.float()(torch.tensor(tokens)[None].long()).logits[0].numpy()

    assert np.median((got - wanted).std(axis=1) / wanted.std(axis=1)) < 0.05
    large = [name for name, one in runner._model.named_parameters() if one.numel() > 4096]
    assert large == ["model.embed_tokens.weight"]


def test_gpt_oss_is_read_in_mxfp4_as_it_is_published(tmp_path):
    """Each number of an expert is four bits, and every 32 share a power of two."""
    model = random_model("gpt_oss")
    model.save_pretrained(tmp_path)
    tensors = {name: one.clone() for name, one in load_file(tmp_path / "model.safetensors").items()}
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, matrices in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = matrices.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            matrices.copy_(torch.cat([sizes, -sizes])[codes.long()].flatten(2).transpose(1, 2) / 16)
            del tensors[name]
            tensors[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 4, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))

    assert_two_turns_are_as_generated(model, loaded(tmp_path)[1])
    assert "int8" in loaded(tmp_path, "auto")[1].description


@pytest.mark.parametrize("kind", ["tuned", "general"])
def test_with_longrope_a_sequence_that_outgrows_the_short_window_is_rotated_anew(tmp_path, kind):
    rope = LONG_ROPE | {"short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 9.0]}
    model = random_model("phi3", rope_parameters=rope, original_max_position_embeddings=40, sliding_window=None)
    model.save_pretrained(tmp_path)
    runner = loaded(tmp_path)[1] if kind == "tuned" else general_runner(find_checkpoint(str(tmp_path)), 400)
    runner.prefill_chunk = 16
    # They share a beginning, and run together. One stays short, one crosses over, and one begins long.
    prompts = [prompt(0, 60)[:length] for length in (20, 34, 60)]
    wanted = {len(tokens): generated(model, tokens, 12, use_cache=False) for tokens in prompts}
    sequences = [Sequence(tokens, TokenSampler(), 12, {END}) for tokens in prompts]
    finish(Engine(runner, sometimes_wrong(lambda sequence: wanted[sequence.prompt_length])), *sequences)
    assert [written(sequence) for sequence in sequences] == list(wanted.values())


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("mamba", {}, "does not go on from its recurrent_states"),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}, "does not go on from its recurrent_states"),
        ("recurrent_gemma", {"lru_width": 64}, "keeps state of its own"),
        ("roberta", {}, "disagrees with transformers' own forward pass: its logits for a prompt"),
        ("rwkv", {}, "takes no cache"),
    ],
)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_what_cannot_go_on_from_a_cache_is_refused_by_name(tmp_path, model_type, options, cause, precision):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | options)).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=rf"\({model_type}\) is refused, because .*{cause}"):
        loaded(tmp_path, precision)
