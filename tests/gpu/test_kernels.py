"""The Triton kernels against torch, on seeded random shapes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from agentspec.engine.gpu import reference
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.gpu.layout import BatchLayout, DeviceBatch
from agentspec.engine.gpu.reference import FastPathMismatchError, compare
from agentspec.engine.gpu.transfer import upload
from agentspec.engine.gpu.weights import GpuRope
from agentspec.engine.runners.base import SequenceChunk
from tests.gpu.support import DEVICE, DTYPES, ON_CARD, kernels

SLOTS = 2000


class Case:
    def __init__(self, seed):
        chance = self.chance = np.random.default_rng(seed)
        self.dtype, self.window = DTYPES[seed % len(DTYPES)], [None, 1, 50, 200, None][seed % 5]
        self.kv_heads, group, self.dim = (
            int(chance.choice(one)) for one in ([1, 2], [1, 3, 4, 7, 20], [12, 48, 64, 128])
        )
        if group > 4 and seed // 2 % 4 and not ON_CARD:  # the interpreter takes 10 ms for each row and head
            self.kv_heads, group = 1, min(group, 7)
        self.heads = self.kv_heads * group
        # A step, a verification, a mix with a prompt, or a prompt that no bucket holds.
        counts = [
            [1],
            chance.integers(1, 5, 3),
            [1, chance.integers(5, 100 if ON_CARD else 15)],
            [chance.integers(20, 60), 2],
        ][seed // 2 % 4]
        longest = 700 if len(counts) == 1 else 300
        slots = np.split(
            chance.permutation(SLOTS).astype(np.int32), np.cumsum(counts + chance.integers(0, longest, len(counts)))
        )
        self.spans = [SequenceChunk(np.zeros(rows, np.int32), own, 0) for rows, own in zip(counts, slots, strict=False)]
        layout = BatchLayout(ModelDimensions(0, 0, self.heads, self.kv_heads, self.dim, 1, 0, False, ()), SLOTS, DEVICE)
        frame, self.rows = layout.frame(self.spans), sum(counts)
        if seed // 2 % 4 == 3:
            frame = replace(frame, rows=int(self.rows), busy_programs=0)
        self.batch = DeviceBatch.over(upload(layout.table(self.spans, frame), DEVICE), frame, self.spans)
        self.qkv = 2 * self.random(frame.rows, (self.heads + 2 * self.kv_heads) * self.dim)
        self.pool = self.random(2, SLOTS + 1, self.kv_heads, self.dim)
        self.pool[:, slots[-1]] = torch.nan  # whatever reads another sequence's slot is found out

    def random(self, *shape, dtype=None):
        return torch.from_numpy(self.chance.standard_normal(shape, np.float32)).to(DEVICE, dtype or self.dtype)


@pytest.mark.parametrize("seed", range(200 if ON_CARD else 24))
def test_attention_matches_torch(seed):
    from agentspec.engine.gpu.attention import attend

    case = Case(seed)
    wanted = reference.attend(case.qkv.float(), *case.pool.float(), case.batch, case.window)
    compare(attend(case.qkv, *case.pool, case.batch, case.window), wanted)


def test_the_cases_split_contexts_and_would_notice_one_key_too_many():
    cases = list(map(Case, range(24)))
    assert {int(case.batch.header[0]) > 1 for case in cases} == {False, True}
    case = cases[2]
    with pytest.raises(FastPathMismatchError):
        compare(*(reference.attend(case.qkv, *case.pool, case.batch, case.window + more) for more in (0, 1)))


@pytest.mark.parametrize("seed", range(12))
def test_the_fused_kernels_match_torch(seed):
    from agentspec.engine.gpu import fused

    case, results = Case(seed), []
    norms = case.random(case.heads + case.kv_heads, case.dim, dtype=torch.float32) if seed % 3 else None
    rotation = GpuRope(case.random(1000, case.dim, dtype=torch.float32), norms, 1e-5)
    width = int(case.chance.integers(8, 1500))
    residual, change, both, weight = (
        case.random(*shape) for shape in [(3, width), (3, width), (3, 2 * width), (width,)]
    )
    for module in (fused, reference):
        qkv, pool, own = case.qkv.clone(), case.pool.nan_to_num(1), residual.float().clone()
        module.rotate_and_cache(qkv, *pool, case.batch, rotation)
        results.append(
            [qkv, pool[:, :-1], module.add_and_norm(own, change, weight.float(), 1e-5), own, module.gate(both)]
        )
    for got, wanted in zip(*results, strict=True):
        compare(got, wanted)


@pytest.mark.parametrize("architecture", [80, *(pytest.param(one, marks=pytest.mark.slow) for one in (75, 90))])
def test_every_launch_of_an_8b_model_compiles_ahead_of_time(architecture, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile", str(architecture)]
    ended = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    built = list(map(json.loads, ended.stdout.splitlines()))
    assert {one["name"] for one in built} == {name for _, name in kernels()}
    for one in built:
        assert one["target"].startswith(f"sm_{architecture}")
        assert one["binary"] > 1000
        assert one["shared"] <= (99 if architecture >= 80 else 64) * 1024  # what a consumer card and a T4 have
        assert one["tensor_cores"] == (architecture >= 80 and one["name"] in ("attend_tiles", "multiply_tile"))
