"""Where a hybrid model's state is saved, and that no order of work gives it the wrong one."""

import numpy as np
import pytest
import torch

from agentspec.engine.engine import Engine
from agentspec.engine.general.states import RecurrentStateCache
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.plan import ModelLoadPlan
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from agentspec.state.blob_store import DiskBlobCache
from agentspec.state.store import RetentionPolicy
from tests.support.architectures import END, generated, random_model, sometimes_wrong
from tests.support.models import finish, general_runner, prompt, written

SYSTEM = [*prompt(0, 70), END]
HEADER = [5, 6, 7]


@pytest.fixture(scope="module", params=["qwen3_5_text", "lfm2"])
def hybrid(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = random_model(request.param)
    model.save_pretrained(folder)
    return model, find_checkpoint(str(folder))


def message(seed, length=10):
    return [*prompt(seed, length), END]


def reused(model, engine, tokens, scope=""):
    sequence = Sequence(tokens, TokenSampler(), 4, {END}, scope)
    finish(engine, sequence)
    assert written(sequence) == generated(model, tokens, 4)
    return sequence.reused


def test_a_prompt_goes_on_from_the_last_message_that_it_shares(hybrid):
    model, checkpoint = hybrid
    engine = Engine(general_runner(checkpoint, 600))
    asked = [*SYSTEM, *message(1), *message(2), *message(3)]
    assert reused(model, engine, [*asked, *HEADER]) == 0
    assert reused(model, engine, [*asked, *HEADER]) == len(asked) + len(HEADER) - 1
    # A template that drops the last reply's thinking, a last message that is edited, and a new conversation.
    assert reused(model, engine, [*asked, 5, *message(4), *HEADER]) == len(asked)
    assert reused(model, engine, [*asked[:-4], *message(5), *HEADER]) == len(asked) - len(message(3))
    assert reused(model, engine, [*SYSTEM, *message(6), *HEADER]) == len(SYSTEM)
    assert reused(model, engine, [*asked, *HEADER], scope="another caller") == 0


def test_where_two_prompts_part_inside_a_message_a_third_goes_on(hybrid):
    model, checkpoint = hybrid
    engine = Engine(general_runner(checkpoint, 600))
    assert [reused(model, engine, [*SYSTEM[:-1], *message(seed), *HEADER]) for seed in (1, 2, 3)] == [0, 0, 70]


def test_drafts_batching_preemption_and_lost_states_change_no_token(hybrid):
    model, checkpoint = hybrid
    prompts = [[*SYSTEM, *message(seed, 10 + seed), *HEADER] for seed in range(5)]
    wanted = {len(tokens): generated(model, tokens, 40) for tokens in prompts}
    sequences = [Sequence(tokens, TokenSampler(), 40, {END}) for tokens in prompts]
    runner = general_runner(checkpoint, 256)
    runner.prefill_chunk = 32
    runner._states = RecurrentStateCache(budget=12, state_bytes=1)
    finish(Engine(runner, sometimes_wrong(lambda sequence: wanted[sequence.prompt_length])), *sequences)
    assert [written(sequence) for sequence in sequences] == list(wanted.values())


def test_no_more_sequences_run_than_there_is_memory_for_states(hybrid, monkeypatch):
    monkeypatch.setattr(ModelLoadPlan, "state_bytes", 0)
    engine = Engine(general_runner(hybrid[1], 256))
    sequences = [Sequence(message(seed), TokenSampler(), 3) for seed in range(3)]
    order = [sequences.index(step.sequence) for step in finish(engine, *sequences)]
    assert order == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_prompt_that_waits_half_read_is_not_read_again(hybrid, monkeypatch):
    runner = general_runner(hybrid[1], 1200)
    runner.prefill_chunk = 16
    rows, call_model = [], runner._call_model
    monkeypatch.setattr(
        runner, "_call_model", lambda span, layers: rows.append(len(span.tokens)) or call_model(span, layers)
    )
    engine = Engine(runner)
    for seed, length in enumerate([500, 300]):
        engine.add(Sequence(prompt(seed, length), TokenSampler(), 1))
    for _ in range(10):
        engine.step()
    finish(engine, Sequence(prompt(2, 150), TokenSampler(), 1))
    assert sum(rows) == 950


def test_scored_tokens_get_their_odds_across_a_boundary(hybrid):
    model, checkpoint = hybrid
    tokens = [*SYSTEM, *message(1), *HEADER]
    sequence = Sequence(tokens, TokenSampler(), 1, {END}, scored=20)
    finish(Engine(general_runner(checkpoint, 256)), sequence)
    logits = model(torch.tensor([tokens]).long()).logits[0, -21:-1].numpy()
    assert sequence.odds == pytest.approx(np.exp(logits[range(20), tokens[-20:]] - logits.max(axis=1)), rel=0.01)


def test_no_kv_is_stored_without_its_state(hybrid, tmp_path):
    model, checkpoint = hybrid
    engine = Engine(
        general_runner(checkpoint, 256), blob_stores=[DiskBlobCache(tmp_path, RetentionPolicy(3600, 10**9))]
    )
    reused(model, engine, [*SYSTEM, *HEADER])
    engine.close()
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
