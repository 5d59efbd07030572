"""The GPU runner against transformers, and the whole engine on it."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch

from agentspec.engine.engine import Engine
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.gpu.layout import BatchLayout, DeviceBatch
from agentspec.engine.gpu.paths import PATHS
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from tests.gpu.support import DEVICE, DTYPES, ON_CARD, gpu_runner, needs_card, new_capture
from tests.support.models import GPU_ARCHITECTURES, Scripted, finish, prompt, save_tiny_model, worst_error, written

TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}


@pytest.mark.parametrize("architecture", GPU_ARCHITECTURES)
def test_on_torch_it_matches_transformers(architecture, tmp_path):
    model, checkpoint = save_tiny_model(tmp_path, architecture, max_shard_size="100KB")
    for dtype, tolerance in TOLERANCE.items():
        assert worst_error(gpu_runner(checkpoint, 1400, dtype=dtype), model) < tolerance


@pytest.mark.usefixtures("few_buckets")
@pytest.mark.parametrize("dtype", DTYPES if ON_CARD else DTYPES[:1])
def test_on_every_fast_path_the_engine_writes_what_generate_does(tiny, dtype):
    """Two requests share a prefix, outgrow the window, and are given drafts of which some tokens are wrong."""
    model, checkpoint = tiny
    sequences = [Sequence([*prompt(3, 36), *prompt(seed, 2 + seed)], TokenSampler(seed=seed), 12) for seed in range(2)]
    given = [torch.tensor(sequence.tokens)[None].long() for sequence in sequences]
    wanted = [model.generate(one, max_new_tokens=12, eos_token_id=None)[0, -12:].tolist() for one in given]
    drafts = [[token if at % 5 else 0 for at, token in enumerate(one)] for one in wanted]
    runner = gpu_runner(checkpoint, 256, *PATHS, dtype=dtype)

    progress = finish(
        Engine(runner, Scripted(lambda one: drafts[one.sampler.seed][len(written(one)) :][:3])), *sequences
    )

    assert all(verdict.on for verdict in runner.paths.values())
    assert sequences[1].reused == 36
    if dtype == torch.float32:
        assert list(map(written, sequences)) == wanted
        assert 0 < sum(step.accepted for step in progress) < sum(step.drafted for step in progress)
    for sequence in sequences:  # a near-tie may fall the other way, and nothing else
        logits = model(torch.tensor(sequence.tokens[:-1])[None].long()).logits[0, -12:].detach()
        picked = logits[range(12), written(sequence)]
        assert (logits.amax(1) - picked).max() <= TOLERANCE[dtype] * logits.abs().max()


@pytest.mark.usefixtures("few_buckets")
@pytest.mark.slow
def test_padding_changes_no_logit_and_no_slot(tiny):
    plain, padded = gpu_runner(tiny[1], 300), gpu_runner(tiny[1], 300, "attention", "graphs")
    everything, chance = np.arange(300, dtype=np.int32), np.random.default_rng(0)
    plain.forward([SequenceChunk(prompt(0, 300), everything, 0)])
    padded.write_kv(everything, plain.read_kv(everything), 0)
    # A larger pass leaves its table behind for a smaller one, and the last fits no bucket on the interpreter.
    for counts in ([3, 2, 2], [1], [2, 3], [1, 1, 1], [1], [9, 2]):
        slots = np.split(chance.permutation(everything), np.cumsum(counts + chance.integers(0, 90, len(counts))))
        spans = [
            SequenceChunk(prompt(rows, rows), own, int(chance.integers(rows + 1)))
            for rows, own in zip(counts, slots, strict=False)
        ]
        for got, wanted in zip(padded.forward(spans), plain.forward(spans), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-3)
        np.testing.assert_allclose(*(one.read_kv(everything).view(np.float32) for one in (padded, plain)), atol=1e-3)
    assert padded.paths["graphs"].on


@pytest.mark.parametrize("seed", range(30))
def test_every_pass_fits_its_frame_and_each_row_is_in_one_tile(seed):
    chance = np.random.default_rng(seed)
    layout = BatchLayout(ModelDimensions(0, 0, int(chance.choice([1, 4, 7, 80])), 1, 8, 1, 0, False, ()), 9999, DEVICE)
    counts = chance.integers(1, chance.choice([2, 9, 200]), chance.choice([1, 3, 32]))
    spans = [
        SequenceChunk(np.zeros(rows, np.int32), np.arange(rows + chance.integers(9000), dtype=np.int32), 0)
        for rows in counts
    ]
    frame = layout.frame(spans)
    batch = DeviceBatch.over(torch.from_numpy(layout.table(spans, frame)), frame)
    tiles, splits = [tile for tile in batch.tiles.view(-1, 4).tolist() if tile[1]], int(batch.header[0])
    assert [row for first, rows, _, _ in tiles for row in range(first, first + rows)] == list(range(sum(counts)))
    assert len(tiles) * splits <= frame.programs
    assert sum(counts) * splits <= frame.parts or not frame.busy_programs
    assert set(batch.targets[sum(counts) :].tolist()) <= {9999}


def failing(work):
    raise RuntimeError("operation not permitted when stream is capturing")


def stale(work):
    work()
    return lambda: None


@pytest.mark.usefixtures("few_buckets")
@pytest.mark.parametrize(("capture", "why"), [(failing, "operation not permitted"), (stale, "differs")])
@pytest.mark.slow
def test_graphs_that_fail_or_differ_are_turned_off_and_the_engine_goes_on(tiny, caplog, capture, why):
    runners = gpu_runner(tiny[1], 256, "attention", "graphs", capture=lambda: capture), gpu_runner(tiny[1], 256)
    sequences = [Sequence(prompt(0, 5), TokenSampler(), 3) for _ in runners]
    for runner, sequence in zip(runners, sequences, strict=True):
        finish(Engine(runner), sequence)
    assert written(sequences[0]) == written(sequences[1])
    assert "Going on without CUDA graphs" in caplog.text
    assert why in caplog.text
    assert "graphs" not in runners[0].description


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_kv_comes_back_bit_for_bit_from_a_copy(tiny, dtype):
    runner, slots = gpu_runner(tiny[1], 256, dtype=dtype), np.arange(256, dtype=np.int32)
    runner.forward([SequenceChunk(prompt(0, 64), slots[:64], 0)])
    runner.write_kv(slots[:200:-1], runner.read_kv(slots[:64]), 9)
    assert np.array_equal(runner.read_kv(slots[:200:-1]), runner.read_kv(slots[9:64]))
    assert runner.read_kv(slots[9:64]).any()


def test_an_evicted_prefix_comes_back_from_host_memory(tiny):
    runner = gpu_runner(tiny[1], 400, "sampling", "host_cache")
    engine = Engine(runner, host_blocks=runner.host_blocks(1 << 20))
    first, other, again = (Sequence(prompt(seed, 380), TokenSampler(), 8) for seed in (0, 1, 0))
    for sequence in (first, other, again):
        finish(engine, sequence)
    assert (again.reused, written(again)) == (320, written(first))


@needs_card
def test_a_step_waits_for_the_device_once(tiny):
    engine = Engine(gpu_runner(tiny[1], 1400, *PATHS, capture=new_capture), Scripted(lambda _: [5, 6, 7]))
    sampler = partial(TokenSampler, logprobs=2, frequency_penalty=0.5, logit_bias={3: 1})
    for seed, one in enumerate([sampler(0), sampler(1), sampler(0.7, top_p=0.9)]):
        engine.add(Sequence(prompt(seed, 50), one, 30, scored=seed))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(5):
                engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(one.message) for one in caught) == 5
