import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from agentspec.core.errors import SetupError
from agentspec.engine import machine, plan
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.loading import load_runner
from agentspec.engine.plan import ModelLoadOptions, make_plan, make_plans
from agentspec.engine.runners.general import TransformersRunner
from tests.support.models import save_tiny_model


@pytest.fixture
def checkpoint(tmp_path):
    return save_tiny_model(tmp_path)[1]


def with_config(checkpoint, **changes):
    path = checkpoint.folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return find_checkpoint(str(checkpoint.folder))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "is a BertForMaskedLM"),
        ({"model_type": "novel", "architectures": None}, "is a novel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is a LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 1e4}}, "rope_type = 'novel'"),
        ({"hidden_size": "wide"}, "config.json that transformers cannot read"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(checkpoint, changes, named):
    with pytest.raises(SetupError, match=named):
        with_config(checkpoint, **changes)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(SetupError, match="absent is not a folder"):
        find_checkpoint(str(tmp_path / "absent"))
    with pytest.raises(SetupError, match=r"has no config\.json"):
        find_checkpoint(str(tmp_path))
    with pytest.raises(SetupError, match="neither a folder nor a model"):
        find_checkpoint("not a/model/name")


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_missing_or_damaged_weights_are_named(checkpoint, precision):
    path = checkpoint.folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    load = partial(load_runner, make_plan(checkpoint, "cpu", precision))

    save_file(tensors | {"model.layers.1.mlp.up_proj.weight": torch.ones(3, 3)}, path)
    with pytest.raises(SetupError, match=r"layers\.1\.mlp\.up_proj\.weight"):
        load()
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    with pytest.raises(SetupError, match=r"lacks the tensor model\.norm\.weight"):
        load()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"model\.safetensors is damaged"):
        load()
    path.unlink()
    with pytest.raises(SetupError, match=r"has no model\.safetensors"):
        load()


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_read(checkpoint):
    huge = with_config(checkpoint, hidden_size=60_000, intermediate_size=600_000, num_hidden_layers=500)
    with pytest.raises(SetupError, match=r"needs \d+\.\d GB in int8, and cpu has .* free\. Choose a smaller model"):
        make_plan(huge, "cpu")


def test_the_kv_budget_sets_the_capacity(checkpoint, monkeypatch):
    slot_bytes = 2 * 2 * 2 * (12 * 2 + 4)
    assert make_plan(checkpoint, "cpu", kv_bytes=1000 * slot_bytes).capacity == 1000
    assert make_plan(checkpoint, "cpu", "float32", kv_bytes=1000 * slot_bytes).capacity == 583
    with pytest.raises(SetupError, match="holds only 10 tokens"):
        make_plan(checkpoint, "cpu", kv_bytes=10 * slot_bytes)
    monkeypatch.setattr(machine, "available_memory", lambda: 3 * 10**9)
    make_plan(checkpoint, "cpu", kv_bytes=2 * 10**9)
    with pytest.raises(SetupError, match="Lower kv_memory"):
        make_plans(
            [
                ModelLoadOptions(checkpoint, "cpu", kv_bytes=2 * 10**9),
                ModelLoadOptions(checkpoint, "cpu", kv_bytes=10**9),
            ]
        )


def test_a_device_that_is_not_there_is_named(checkpoint):
    with pytest.raises(SetupError, match="finds no cuda:99 device"):
        make_plan(checkpoint, "cuda:99")


def test_without_the_kernels_torch_runs_and_the_log_says_so(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(plan, "kernels_built", lambda: False)
    assert isinstance(load_runner(make_plan(checkpoint, "cpu")), TransformersRunner)
    assert "C kernels were not built" in caplog.text
