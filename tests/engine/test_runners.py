"""Both runners against transformers, on tiny random models of each architecture."""

import numpy as np
import pytest
import torch

from agentspec.engine.engine import Engine
from agentspec.engine.kernels import _native
from agentspec.engine.kernels.packing import GROUP
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from tests.support.models import (
    ARCHITECTURES,
    Scripted,
    finish,
    general_runner,
    prompt,
    save_tiny_model,
    tuned_runner,
    worst_error,
    written,
)

CAPACITY = 1400
ACCELERATORS = [name for name in ("cuda", "mps") if getattr(torch, name).is_available()]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def tiny(request, tmp_path_factory):
    """Its matrices are ones that int8 holds exactly. Rounding would make a random model's logits wander too far."""
    model, checkpoint = save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, max_shard_size="100KB")
    for matrix in (one.data for one in model.parameters() if one.dim() > 1):
        for group in matrix.split(GROUP, dim=-1):
            step = group.abs().amax(-1, keepdim=True) / 127
            group.copy_((group / step).round() * step)
    model.save_pretrained(checkpoint.folder, max_shard_size="100KB")
    return model, checkpoint


@pytest.mark.parametrize("device", ["cpu", *ACCELERATORS])
def test_the_general_runner_matches_transformers(tiny, device):
    model, checkpoint = tiny
    assert worst_error(general_runner(checkpoint, CAPACITY, device=device), model) < 1e-4


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-4), (True, 0.02)])
def test_the_tuned_runner_matches_transformers(tiny, int8, tolerance, instruction_set):
    model, checkpoint = tiny
    runner = tuned_runner(checkpoint, CAPACITY, int8=int8, threads=2, instruction_set=instruction_set)
    assert worst_error(runner, model) < tolerance


@pytest.mark.parametrize("wider", [one for one in _native.instruction_sets() if one.startswith("avx512")])
@pytest.mark.parametrize("int8", [False, True])
def test_wider_vectors_change_no_bit(tiny, int8, wider):
    span = SequenceChunk(prompt(0, 600), np.arange(600, dtype=np.int32), 30)
    wide, narrow = (tuned_runner(tiny[1], 600, int8, instruction_set=one).forward([span]) for one in (wider, "avx2"))
    assert np.array_equal(wide, narrow)


def test_the_engine_on_the_general_runner_writes_what_generate_does(tiny):
    model, checkpoint = tiny
    tokens = prompt(2, 300)
    sequence = Sequence(tokens, TokenSampler(), 20)
    finish(Engine(general_runner(checkpoint, CAPACITY)), sequence)
    wanted = model.generate(torch.from_numpy(tokens)[None].long(), max_new_tokens=20, eos_token_id=None)
    assert written(sequence) == wanted[0, 300:].tolist()


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("temperature", [0, 1])
def test_drafting_caching_batching_and_preemption_change_no_bit(tiny, int8, temperature):
    def sequences():
        prompts = [np.concatenate([prompt(3, 490), prompt(seed, 5 + seed)]) for seed in range(5)]
        return [Sequence(one, TokenSampler(temperature, seed=seed, logprobs=3), 90) for seed, one in enumerate(prompts)]

    def picks(progress, sequence):
        return [pick for step in progress if step.sequence is sequence for pick in step.picks]

    plain, fast = sequences(), sequences()
    alone = Engine(tuned_runner(tiny[1], CAPACITY, int8=int8, threads=1), prefix_cache=False)
    wanted = [picks(finish(alone, sequence), sequence) for sequence in plain]
    drafter = Scripted(
        lambda one: [token if at % 7 else 0 for at, token in enumerate(written(plain[one.sampler.seed]))][
            len(written(one)) :
        ]
    )
    progress = finish(Engine(tuned_runner(tiny[1], 750, int8=int8, threads=2), drafter), *fast)

    assert [picks(progress, sequence) for sequence in fast] == wanted
    assert 0 < sum(step.accepted for step in progress) < sum(step.drafted for step in progress)
    assert [sequence.reused for sequence in fast] == [0, 490, 490, 490, 490]
