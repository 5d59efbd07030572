"""Both runners against transformers, on tiny random models of each architecture."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from agentspec.engine.engine import Engine
from agentspec.engine.kernels import _native
from agentspec.engine.kernels.packing import pack, unpack_rows
from agentspec.engine.runners import tuned
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from agentspec.engine.weights import packed
from agentspec.engine.weights.int4 import quantise_int4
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
PRECISIONS = ["float32", "int8", "int4"]
ACCELERATORS = [name for name in ("cuda", "mps") if getattr(torch, name).is_available()]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def tiny(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, max_shard_size="100KB")


def with_rounded_weights(model, precision):
    """Rounding makes a random model's logits wander far, so transformers is given the weights as they are packed."""
    model = deepcopy(model)
    for name, parameter in model.named_parameters():
        is_head = parameter is model.lm_head.weight
        is_table = is_head or "embed" in name
        stays_in_floats = name.endswith("mlp.gate.weight") or (is_table and not is_head and precision == "int8")
        if parameter.dim() == 1 or stays_in_floats:
            continue
        matrix = parameter.data.flatten(0, -2)
        rounded = pack(matrix if is_table or precision == "int8" else quantise_int4(matrix), None, int8=True)
        matrix.copy_(torch.from_numpy(unpack_rows(rounded, np.arange(len(matrix)))))
    return model


@pytest.mark.parametrize("device", ["cpu", *ACCELERATORS])
def test_the_general_runner_matches_transformers(tiny, device):
    model, checkpoint = tiny
    assert worst_error(general_runner(checkpoint, CAPACITY, device=device), model) < 1e-4


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_the_tuned_runner_matches_transformers_in_float32(tiny, instruction_set):
    model, checkpoint = tiny
    assert worst_error(tuned_runner(checkpoint, CAPACITY, int8=False, instruction_set=instruction_set), model) < 1e-4


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_tuned_runner_differs_from_transformers_only_by_its_rounding(tiny, precision, instruction_set, monkeypatch):
    model, checkpoint = tiny
    monkeypatch.setattr(tuned, "projection", lambda *given: packed.projection(*given)._replace(refines_all=True))
    runner = tuned_runner(checkpoint, CAPACITY, precision=precision, instruction_set=instruction_set)
    assert runner.description.startswith(precision)
    # Where two experts nearly tie, the last digits decide which one a token goes to.
    allowed = 0.15 if checkpoint.spec.layers[-1].mlp.routing else 0.02
    assert worst_error(runner, with_rounded_weights(model, precision)) < allowed


@pytest.mark.parametrize("other", [one for one in _native.instruction_sets() if one not in ("avx2", "portable")])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_instruction_set_changes_no_bit(tiny, precision, other):
    span = SequenceChunk(prompt(0, 600), np.arange(600, dtype=np.int32), 30)
    plainest = "avx2" if other.startswith("avx") else "portable"
    runners = [tuned_runner(tiny[1], 600, precision=precision, instruction_set=one) for one in (other, plainest)]
    assert np.array_equal(*(runner.forward([span]) for runner in runners))


def test_the_engine_on_the_general_runner_writes_what_generate_does(tiny):
    model, checkpoint = tiny
    tokens = prompt(2, 300)
    sequence = Sequence(tokens, TokenSampler(), 20)
    finish(Engine(general_runner(checkpoint, CAPACITY)), sequence)
    wanted = model.generate(torch.from_numpy(tokens)[None].long(), max_new_tokens=20, eos_token_id=None)
    assert written(sequence) == wanted[0, 300:].tolist()


@pytest.mark.parametrize(("precision", "temperature"), [*zip(PRECISIONS, [1, 1, 1], strict=True), ("int8", 0)])
def test_drafting_caching_batching_and_preemption_change_no_bit(tiny, precision, temperature):
    def sequences():
        prompts = [np.concatenate([prompt(3, 490), prompt(seed, 5 + seed)]) for seed in range(5)]
        return [Sequence(one, TokenSampler(temperature, seed=seed, logprobs=3), 90) for seed, one in enumerate(prompts)]

    def picks(progress, sequence):
        return [pick for step in progress if step.sequence is sequence for pick in step.picks]

    plain, fast = sequences(), sequences()
    alone = Engine(tuned_runner(tiny[1], CAPACITY, precision=precision, threads=1), prefix_cache=False)
    wanted = [picks(finish(alone, sequence), sequence) for sequence in plain]
    drafter = Scripted(
        lambda one: [token if at % 7 else 0 for at, token in enumerate(written(plain[one.sampler.seed]))][
            len(written(one)) :
        ]
    )
    progress = finish(Engine(tuned_runner(tiny[1], 750, precision=precision, threads=2), drafter), *fast)

    assert [picks(progress, sequence) for sequence in fast] == wanted
    assert 0 < sum(step.accepted for step in progress) < sum(step.drafted for step in progress)
    assert [sequence.reused for sequence in fast] == [0, 490, 490, 490, 490]
