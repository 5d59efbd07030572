import os
import time

import numpy as np
import pytest

from agentspec.engine.hub import find_checkpoint
from agentspec.engine.loading import load_runner
from agentspec.engine.plan import make_plan
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.weights.cache import WeightCache
from tests.support.models import save_tiny_model


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "model")[0]


@pytest.fixture
def load(model, tmp_path):
    """Says whether the weights were packed afresh, and what they compute."""

    def load(precision="int8", folder=tmp_path / "weights"):
        packed = []
        plan = make_plan(find_checkpoint(str(tmp_path / "model")), "cpu", precision)
        runner = load_runner(
            plan, 1, lambda layers: packed.append(1) or layers, WeightCache(folder, 3600) if folder else None
        )
        tokens = np.arange(9, dtype=np.int32)
        return bool(packed), runner.identity, runner.forward([SequenceChunk(tokens, tokens, 1)])[0].tolist()

    return load


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_a_second_start_maps_what_the_first_packed(load, precision):
    _, *uncached = load(precision, folder=None)
    load("float32" if precision == "int8" else "int8")
    assert [load(precision), load(precision)] == [(True, *uncached), (False, *uncached)]


@pytest.mark.parametrize(
    "damage", [lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:], lambda b: b[:-1], lambda b: b""]
)
def test_a_damaged_file_is_made_again(load, tmp_path, damage):
    _, *wanted = load()
    (path,) = (tmp_path / "weights").iterdir()
    content = damage(path.read_bytes())
    path.unlink()
    path.write_bytes(content)
    assert [load(), load()] == [(True, *wanted), (False, *wanted)]


def test_a_model_that_is_saved_over_replaces_its_file(load, model, tmp_path):
    before = load()
    model.model.norm.weight.data *= 2
    model.save_pretrained(tmp_path / "model")
    assert load() == load(folder=None) != before
    assert len(list((tmp_path / "weights").iterdir())) == 1


def test_a_folder_that_cannot_be_written_costs_a_warning(load, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert load(folder=tmp_path / "file" / "weights") == load(folder=None)
    assert "each start packs them" in caplog.text


def test_files_long_unused_are_removed(load, tmp_path):
    load("float32")
    (tmp_path / "weights" / "killed.part").touch()
    for path in (tmp_path / "weights").iterdir():
        os.utime(path, (time.time() - 7200,) * 2)
    load()
    assert [path.name.split("-")[1] for path in (tmp_path / "weights").iterdir()] == ["int8.packed"]
