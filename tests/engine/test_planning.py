"""Devices and budgets, with a simulated card: only its name and its free memory."""

import json

import pytest
import torch

from agentspec.bench.engine.gpu import SHAPE_8B
from agentspec.core.errors import SetupError
from agentspec.engine import devices, machine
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
    monkeypatch.setattr(machine, "available_memory", lambda: 32 * GB)
    return free


@pytest.fixture
def model(tmp_path):
    def with_shape(**changes):
        (tmp_path / "config.json").write_text(json.dumps(SHAPE_8B | {"max_position_embeddings": 131_072} | changes))
        return Checkpoint.open("m", tmp_path)

    return with_shape


def total(plans):
    return sum(plan.needed_bytes + plan.kv_bytes for plan in plans)


def test_models_on_one_card_get_as_many_tokens_each_and_leave_half_of_the_rest(cards, model):
    plans = make_plans(
        [
            ModelLoadOptions(model()),
            ModelLoadOptions(model(num_hidden_layers=8), "cuda"),
            ModelLoadOptions(model(), "cuda:1"),
        ]
    )
    assert {(plan.runner, plan.precision) for plan in plans} == {("gpu", "bfloat16")}
    assert plans[0].capacity == pytest.approx(plans[1].capacity, rel=0.01)
    assert cards[0] - total(plans[:2]) == pytest.approx(plans[0].kv_bytes + plans[1].kv_bytes, rel=0.01)


def test_a_small_card_gives_more_than_half_only_for_an_agents_context(cards, model):
    assert make_plans([ModelLoadOptions(model(), "cuda:1")])[0].capacity == 32_768
    cards[1] = 20 * GB
    [plan] = make_plans([ModelLoadOptions(model(), "cuda:1")])
    assert plan.kv_bytes == pytest.approx(0.85 * (cards[1] - plan.needed_bytes), rel=0.01)


def test_an_8b_model_in_int4_fits_a_card_of_10_gb(cards, model):
    cards[0] = 10 * GB
    [plan] = make_plans([ModelLoadOptions(model(), precision="int4")])
    assert (plan.runner, plan.gpu_dtype) == ("gpu", torch.bfloat16)
    assert plan.weight_bytes == pytest.approx(6.03 * GB, rel=0.001)


@pytest.mark.parametrize(
    ("free", "changes", "options", "why"),
    [
        (8 * GB, {}, {}, "needs 17.7 GB in bfloat16, and cuda:0 has 8.0 GB free"),
        (18 * GB, {}, {}, "cuda:0 has room for only 2,"),
        (20 * GB, {}, {"kv_bytes": 5 * GB}, "kv_memory is 5.0 GB"),
        (80 * GB, {}, {"precision": "int8"}, "runs only on the CPU"),
        (80 * GB, {"model_type": "gemma2"}, {"precision": "int4"}, "the GPU runner does not take"),
    ],
)
def test_auto_falls_back_to_the_cpu_and_says_why(cards, model, caplog, free, changes, options, why):
    cards[0] = free
    [plan] = make_plans([ModelLoadOptions(model(**changes), **options)])
    assert (plan.device.type, plan.runner) == ("cpu", "tuned")
    assert why in plan.device_reason
    assert why in caplog.text


def test_a_card_goes_first_to_the_models_that_name_it_and_then_in_order(cards, model):
    cards[0] = 45 * GB
    small = model(num_hidden_layers=2)
    large = ModelLoadOptions(model())
    plans = make_plans([large, large, ModelLoadOptions(small), ModelLoadOptions(model(), "cuda")])
    assert [plan.device.type for plan in plans] == ["cuda", "cpu", "cuda", "cuda"]


def test_a_model_that_fits_nowhere_is_refused_with_both_reasons(cards, model):
    with pytest.raises(SetupError, match=r"cpu has 32\.0 GB free.*cuda:0 has 80\.0 GB free"):
        make_plans([ModelLoadOptions(model(num_hidden_layers=320))])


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
    assert [plan.capacity for plan in plans[1:]] == [8 * 512, 10 * GB // 32_768, 2048]
    assert cards[0] - total(plans) == pytest.approx(plans[0].kv_bytes + plans[1].kv_bytes, rel=0.01)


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
