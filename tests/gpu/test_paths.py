"""First contact with a device: a path that fails its trial is left off."""

import json
import logging
import re
import sys
from dataclasses import replace

import pytest

from agentspec.bench.engine.gpu import SHAPE_8B, GpuBenchSizes, measured
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.gpu import paths, self_tests
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.gpu.paths import PATHS, check_paths
from agentspec.engine.plan import make_plan
from tests.gpu.support import DEVICE, ON_CARD, needs_card

SMALL = ModelDimensions(32, 48, 2, 1, 16, 300, 1e-5, True, (None,))
# Runs in the trials' process, before them.
SABOTAGE = """
import os
import torch
from agentspec.engine.gpu import attention, fused, sampling

right = attention.attend
attention.attend = lambda qkv, keys, values, batch, window: right(qkv, keys, values, batch, window and window + 1)
fused.gate = lambda both: (os.write(2, b"No Python.h here."), os.abort())
sampling.DeviceSampling.answers = lambda self: 1 / 0
"""


def off(verdicts):
    return {name: verdict.why for name, verdict in verdicts.items() if not verdict.on}


def test_sound_paths_pass():
    assert off(check_paths(SMALL, DEVICE, "float16")) == ({} if ON_CARD else {"graphs": "they need an NVIDIA card"})


@needs_card
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("int4", [False, True])
def test_all_paths_pass_at_the_sizes_of_an_8b_model(tmp_path, precision, int4):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE_8B))
    assert (
        off(
            check_paths(ModelDimensions.of(Checkpoint.open("8B", tmp_path).required_spec), DEVICE, precision, int4=int4)
        )
        == {}
    )


@pytest.mark.slow
def test_a_path_that_differs_crashes_or_raises_is_turned_off_and_the_rest_are_still_tried(
    tmp_path, monkeypatch, caplog
):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.syspath_prepend(tmp_path)
    with caplog.at_level(logging.WARNING):
        problems = off(check_paths(SMALL, DEVICE, "float32"))
    assert problems.pop("attention").startswith("it differs from the torch reference by ")
    assert re.fullmatch(r"its trial crashed with status -6 \(it printed: .*No Python.h here.\)", problems.pop("fused"))
    assert problems == {"graphs": "they need Triton attention", "sampling": "ZeroDivisionError: division by zero"}
    assert [PATHS[name] in caplog.text for name in PATHS] == [True, True, False, True, True, False]


def test_without_a_second_process_or_triton_the_trials_run_here(monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "/absent/python")
    monkeypatch.setitem(sys.modules, "agentspec.engine.gpu.attention", None)
    problems = off(check_paths(SMALL, DEVICE, "float32", ["attention", "sampling"]))
    assert problems.pop("attention").startswith("ModuleNotFoundError")
    assert problems == dict.fromkeys(["fused", "graphs", "host_cache"], "fast_paths leaves it out")
    assert len(caplog.records) == 1


@pytest.mark.parametrize("said", [f'{self_tests.MARK}["fused"]', "nothing yet"])
def test_a_trial_that_hangs_is_given_up(tmp_path, monkeypatch, said):
    hanging = tmp_path / "python"
    hanging.write_text(f"#!/bin/sh\necho '{said}'\nexec sleep 60\n")
    hanging.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(hanging))
    monkeypatch.setattr(paths, "_SELF_TEST_SECONDS", 1)
    assert off(check_paths(SMALL, DEVICE, "float32", ["fused"]))["fused"] == "its trial did not end within 1 s"


@pytest.mark.parametrize(("trained", "precision"), [(False, "int4"), (True, "float32")])
def test_the_benchmark_takes_every_measure(tiny, trained, precision):
    plan = replace(make_plan(tiny[1], str(DEVICE), precision), runner="gpu", fast_paths=PATHS if ON_CARD else ())
    said = [{"role": role, "content": "One two three four five six seven. " * 3} for role in ("user", "assistant")]
    rows = {
        row.measure: row for row in measured(plan, {"talk": [said * 2]}, GpuBenchSizes(100, 3, 40), trained=trained)
    }
    assert "as long" in rows["One-token step after 100 tokens"].ratio
    assert ", 48 tokens, " in rows["Decoding, following talk"].ours
    assert rows["Paths"].ours.startswith(f"{precision} weights")
    flips = "0" if precision == "float32" else r"\d+"
    assert re.fullmatch(f"{flips} of 40", rows["Picks that flip in blocks of 32"].ours)
