"""Devices and budgets, with a simulated card: only its name and its free memory."""

import json

import pytest
import torch

from agentspec.bench.engine.gpu import SHAPE_8B
from agentspec.core.errors import SetupError
from agentspec.engine import devices
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.plan import ModelLoadOptions, make_plans

GB = 10**9


@pytest.fixture
def cards(monkeypatch):
    free = [80 * GB, 24 * GB]
    answers = {"is_available": True, "device_count": 2, "current_device": 0, "get_device_capability": (8, 0)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free[device.index], 0))
    monkeypatch.setattr(devices, "_problem", lambda card: None)
    return free


@pytest.fixture
def model(tmp_path):
    def with_shape(**changes):
        (tmp_path / "config.json").write_text(json.dumps(SHAPE_8B | {"max_position_embeddings": 131_072} | changes))
        return Checkpoint.open("m", tmp_path)

    return with_shape


def total(plans):
    return sum(plan.needed_bytes + plan.kv_bytes for plan in plans)


def test_models_on_one_card_get_as_many_tokens_each_and_fill_most_of_it(cards, model):
    plans = make_plans(
        [
            ModelLoadOptions(model()),
            ModelLoadOptions(model(num_hidden_layers=8), "cuda"),
            ModelLoadOptions(model(), "cuda:1"),
        ]
    )
    assert {(plan.runner, plan.precision) for plan in plans} == {("gpu", "bfloat16")}
    assert plans[0].capacity == pytest.approx(plans[1].capacity, rel=0.01)
    assert 0.85 * cards[0] < total(plans[:2]) < 0.95 * cards[0]
    assert 0.85 * cards[1] < total(plans[2:]) < cards[1]


def test_what_a_set_budget_or_a_short_window_leaves_goes_to_the_rest(cards, model):
    small = model(num_hidden_layers=8, max_position_embeddings=512)
    plans = make_plans(
        [
            ModelLoadOptions(model()),
            ModelLoadOptions(small),
            ModelLoadOptions(small, kv_bytes=10 * GB),
            ModelLoadOptions(small, kv_tokens=2048),
        ]
    )
    assert [plan.capacity for plan in plans[1:]] == [32 * 512, 10 * GB // 32_768, 2048]
    assert 0.85 * cards[0] < total(plans) < 0.97 * cards[0]


def test_models_that_fit_only_alone_are_refused_before_any_is_loaded(cards, model):
    with pytest.raises(SetupError, match=r"cuda:1 has 24\.0 GB free, of which other models need 17\.7 GB.*vLLM"):
        make_plans([ModelLoadOptions(model(), "cuda:1")] * 2)


def test_an_8b_model_in_int4_gets_a_context_of_8192_in_7_gb(model, monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda device: 7 * GB)
    (plan,) = make_plans([ModelLoadOptions(model(), "cpu", "int4")])
    assert plan.capacity == 8192
    assert total([plan]) < 7 * GB


def test_tied_embeddings_count_once(cards, model):
    apart, tied = (make_plans([ModelLoadOptions(model(tie_word_embeddings=tie))])[0] for tie in (False, True))
    assert (apart.weight_bytes - tied.weight_bytes, apart.step_bytes) == (2 * 128_256 * 4096, tied.step_bytes)


def test_a_card_before_ampere_gets_float16(cards, model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert make_plans([ModelLoadOptions(model())])[0].precision == "float16"


def test_a_card_that_torch_cannot_run_on_is_passed_over_unless_it_is_named(cards, monkeypatch, caplog):
    monkeypatch.setattr(devices, "_problem", lambda card: "no kernel image is available")
    assert devices.choose_device("auto").device.type == "cpu"
    assert "no kernel image" in caplog.text
    with pytest.raises(SetupError, match="no kernel image"):
        devices.choose_device("cuda")
