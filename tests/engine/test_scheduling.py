"""The scheduler, the prefix cache and the step loop, without a model."""

from queue import SimpleQueue

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentspec.engine.engine import Engine, ForkDroppedError, StepFailure
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from agentspec.engine.thread import EngineThread
from tests.support.models import HashRunner, Scripted, controller, finish, written


def sequence_of(prompt, max_tokens=1, **options):
    return Sequence(prompt, TokenSampler(), max_tokens, **options)


def plainly(prompt, max_tokens, vocabulary=4):
    sequence = sequence_of(prompt, max_tokens)
    finish(Engine(HashRunner(1000, 1000, vocabulary), prefix_cache=False), sequence)
    return written(sequence)


def reused(engine, prompt, **options):
    sequence = sequence_of(prompt, **options)
    finish(engine, sequence)
    return sequence.reused


def census(engine):
    slots = engine.memory.census(engine.scheduler.running)
    assert sorted(np.concatenate(list(slots.values()))) == list(range(engine.memory.capacity))
    assert engine.memory.available == len(slots["free"]) + len(slots["cached"])
    return {holder: len(held) for holder, held in slots.items()}


additions = st.tuples(
    st.just("add"), st.integers(0, 30), st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(1, 70)
)
operations = st.one_of(additions, st.tuples(st.sampled_from(["step", "step", "cancel"]), st.integers(0, 12)))


@given(st.lists(operations, min_size=5, max_size=30), st.integers(120, 260), st.booleans(), st.booleans())
def test_any_operations_keep_every_slot_accounted_for_and_every_text_the_same(operations, capacity, cache, draft):
    engine = Engine(HashRunner(capacity), controller() if draft else None, prefix_cache=cache)
    sequences, cancelled = [], set()
    for operation, number, *details in operations:
        if operation == "add":
            stem = sequences[-1].tokens[:number].tolist() if sequences else []
            sequences.append(sequence_of(stem + details[0], details[1], scope="ab"[number % 5 == 0]))
            engine.add(sequences[-1])
        elif operation == "cancel" and sequences:
            cancelled.add(victim := sequences[number % len(sequences)])
            engine.cancel(victim)
        for _ in range(number if operation == "step" else 0):
            assert not any(isinstance(result, StepFailure) for result in engine.step())
            census(engine)
        census(engine)
    finish(engine)

    assert census(engine)["in use"] == 0
    for sequence in sequences:
        wanted = plainly(sequence.tokens[: sequence.prompt_length], sequence.max_length - sequence.prompt_length)
        assert written(sequence) == (wanted[: len(written(sequence))] if sequence in cancelled else wanted)


def test_interleaved_conversations_compute_only_their_new_tokens():
    runner = HashRunner(1000)
    engine, histories = Engine(runner), [[9] * 40 + [5], [9] * 40 + [6]]
    for turn in range(3):
        for number, history in enumerate(histories):
            before, sequence = runner.rows_computed, sequence_of([*history, 7, 7], 5)
            finish(engine, sequence)
            # A reply's last token was picked but never run.
            assert sequence.reused == (len(history) - 1 if turn else 40 * number)
            assert runner.rows_computed - before == sequence.length - 1 - sequence.reused
            history[:] = sequence.tokens.tolist()


def test_an_edited_history_is_recomputed_from_the_edit():
    engine = Engine(HashRunner(1000))
    reused(engine, range(50))
    assert reused(engine, [*range(17), 99, *range(18, 50)]) == 17
    assert reused(engine, range(50)) == 49


def test_callers_share_nothing():
    engine = Engine(HashRunner(1000))
    assert [reused(engine, range(50), scope=scope) for scope in "aba"] == [0, 0, 49]


def test_the_least_recently_used_prefix_loses_its_tail_first():
    engine = Engine(HashRunner(101))
    old, touched = [1] * 40, [2] * 40
    for prompt in (touched, old, touched, [3] * 30):
        reused(engine, prompt)
    assert reused(engine, touched) == 39
    assert 20 < reused(engine, old) <= 31


@pytest.mark.parametrize("shared", [93, 94, 95])
def test_prompts_that_arrive_together_compute_their_shared_part_once(shared):
    runner = HashRunner(1000, prefill_chunk=16)
    finish(Engine(runner), *(sequence_of([9] * shared + [number] * 3, 2) for number in range(8)))
    assert runner.rows_computed == shared + 8 * 4


def test_a_short_prompt_does_not_wait_for_a_long_one():
    engine, short = Engine(HashRunner(1000)), sequence_of([2] * 5)
    engine.add(sequence_of([1] * 500))
    engine.add(short)
    assert [step.sequence for step in engine.step()] == [short]


def test_the_engines_thread_outlives_a_fault_in_its_bookkeeping(monkeypatch):
    thread, results = EngineThread(Engine(HashRunner(100))), SimpleQueue()
    monkeypatch.setattr(thread.engine.scheduler, "schedule", lambda: 1 / 0)
    thread.add(sequence_of([1]), results.put)
    assert isinstance(results.get(timeout=30), StepFailure)
    thread.add(sequence_of([1]), results.put)
    assert results.get(timeout=30).ending == "length"
    thread.stop()


def test_a_stream_advances_in_every_pass_of_another_prompt():
    runner = HashRunner(1000, prefill_chunk=16)
    engine, stream = Engine(runner), sequence_of([1], 100)
    engine.add(stream)
    engine.step()
    engine.add(sequence_of([2] * 40))
    for _ in range(10):
        engine.step()
    assert runner.passes[1:] == [[1, 4]] * 10
    assert len(written(stream)) == 11


def test_a_backlog_of_prompts_takes_half_of_each_pass_and_the_oldest_is_not_starved():
    runner = HashRunner(1000, prefill_chunk=16)
    engine = Engine(runner)
    engine.add(sequence_of([1], 100))
    engine.step()
    oldest = sequence_of([2] * 100)
    engine.add(oldest)
    for number in range(10):
        engine.add(sequence_of([3 + number] * 4))
        engine.step()
    assert runner.passes[1:] == [[1, 4, 4]] * 10
    assert oldest.computed == 40


@pytest.mark.parametrize("cache", [False, True])
def test_cancelling_frees_the_slots(cache):
    engine, sequence = Engine(HashRunner(200), prefix_cache=cache), sequence_of([1] * 100, 50)
    engine.add(sequence)
    engine.step()
    assert census(engine)["in use"] >= 100
    engine.cancel(sequence)
    assert census(engine) == {"free": 200 - 16 * cache, "cached": 16 * cache, "in use": 0}
    assert engine.idle


def test_sequences_that_outgrow_memory_together_take_turns():
    runner, sequences = HashRunner(120), [sequence_of([number], 110) for number in range(3)]
    finish(Engine(runner), *sequences)
    assert [written(sequence) for sequence in sequences] == [plainly([number], 110) for number in range(3)]
    assert runner.rows_computed > 3 * 110


@pytest.mark.parametrize(("max_tokens", "end_at", "ending"), [(12, 4, "end_token"), (5, None, "length")])
def test_an_ending_inside_an_accepted_block_cuts_there(max_tokens, end_at, ending):
    reply = plainly([1], 12, vocabulary=5000)
    sequence = sequence_of([1], max_tokens, end_tokens=[reply[end_at]] if end_at else [])
    (step,) = finish(Engine(HashRunner(100, vocabulary=5000), Scripted(lambda _: reply)), sequence)
    assert (written(sequence), step.ending) == (reply[:5], ending)


def test_a_failed_pass_fails_its_sequences_and_nothing_else(monkeypatch):
    runner = HashRunner(100)
    engine = Engine(runner)
    engine.add(sequence_of([1] * 30, 5))
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(runner, "forward", lambda spans: 1 / 0)
        (failure,) = engine.step()
    assert isinstance(failure.error, ZeroDivisionError)
    again = sequence_of([1] * 30, 5)
    finish(engine, again)
    assert (written(again), again.reused, census(engine)["in use"]) == (plainly([1] * 30, 5), 16, 0)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=60), st.integers(1, 59), st.booleans())
def test_scores_are_those_of_one_token_at_a_time(tokens, scored, cached):
    scored, engine = min(scored, len(tokens) - 1), Engine(HashRunner(200), controller())
    if cached:
        reused(engine, tokens)
    finish(engine, sequence := sequence_of(tokens, scored=scored))
    expected = []
    for end in range(len(tokens) - scored, len(tokens)):
        (step,) = finish(Engine(HashRunner(200)), Sequence(tokens[:end], TokenSampler(logprobs=4), 1))
        expected.append(np.exp(dict(step.picks[0].alternatives)[tokens[end]] - step.picks[0].logprob))
    assert sequence.odds == pytest.approx(expected, rel=1e-4)
    assert census(engine)["in use"] == 0


def fork_of(parent, more, max_tokens):
    fork = sequence_of([*parent.tokens, *more], max_tokens)
    fork.parent = parent
    return fork


def test_a_fork_shares_its_parents_kv_and_its_passes():
    engine, parent = Engine(runner := HashRunner(300)), sequence_of([1, 2, 3], 30)
    engine.add(parent)
    for _ in range(10):
        engine.step()
    finish(engine, fork := fork_of(parent, [0], 5))
    assert (fork.reused, runner.passes[10:12]) == (12, [[1, 2], [1, 1]])
    assert (written(parent), written(fork)) == (plainly([1, 2, 3], 30), plainly(fork.tokens[:14], 5))


@given(st.integers(0, 60), st.integers(0, 60), st.integers(105, 200))
def test_a_fork_never_takes_the_place_of_a_real_sequence(before, between, capacity):
    def passes_of_the_real_ones(forking):
        engine, real, progress = Engine(HashRunner(capacity, 256)), [sequence_of([n], 70) for n in (1, 2)], []
        engine.add(real[0])
        for step in range(400):
            if step == before and forking:
                engine.add(fork_of(real[0], [3, 3], 40))
            if step == before + between:
                engine.add(real[1])
            progress += [step for one in engine.step() if one.sequence in real and one.ending]
            census(engine)
        return progress, list(map(written, real))

    assert passes_of_the_real_ones(True) == passes_of_the_real_ones(False)


@pytest.mark.parametrize("right", [True, False])
def test_a_hint_is_drafted_once_it_has_begun_and_changes_nothing(right):
    text, sequence = plainly([1], 20, 50), sequence_of([1], 20)
    sequence.hint = text[5:15] if right else [text[5], *((token + 1) % 50 for token in text[6:15])]
    accepted = sum(one.accepted for one in finish(Engine(HashRunner(99, 16, 50), controller()), sequence))
    assert (written(sequence), accepted >= 9) == (text, right)


def passes_until_done(engine, sequence):
    engine.add(sequence)
    return next(count for count in range(1, 1000) if any(step.sequence is sequence for step in engine.step()))


@pytest.mark.parametrize("others", [0, 3])
def test_a_short_prompt_waits_only_for_the_tokens_that_it_shares(others):
    engine, short = Engine(HashRunner(4000, prefill_chunk=16)), sequence_of([7] * 10 + [2] * 5)
    for number in range(others):
        engine.add(sequence_of([10 + number] * 400))
    engine.add(sequence_of([7] * 10 + [1] * 500))
    assert passes_until_done(engine, short) <= 3
    assert short.reused == 10


def test_a_prompt_that_waits_for_a_shared_part_holds_up_no_other():
    engine = Engine(HashRunner(2000, prefill_chunk=16))
    for last in (1, 2):
        engine.add(sequence_of([7] * 500 + [last]))
    assert passes_until_done(engine, sequence_of([3] * 5)) == 1


@pytest.mark.parametrize("fate", ["its parent has ended", "no room", "pushed out"])
def test_a_fork_that_cannot_run_is_told_so(fate):
    engine, parent = Engine(HashRunner(130, 256)), sequence_of([1], 1 if fate == "its parent has ended" else 30)
    engine.add(parent)
    engine.step()
    fork = fork_of(parent, [0] * (100 if fate == "no room" else 1), 20)
    engine.add(fork)
    if fate == "pushed out":
        assert fork in engine.scheduler.running
        engine.add(sequence_of([2] * 60))
    assert not engine.idle
    (failure,) = [result for result in engine.step() if isinstance(result, StepFailure)]
    assert (failure.sequence, type(failure.error)) == (fork, ForkDroppedError)
