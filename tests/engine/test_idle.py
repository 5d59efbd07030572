"""Work in idle time, on the engine alone."""

import threading
from queue import SimpleQueue

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentspec.engine import radix
from agentspec.engine.engine import Engine
from agentspec.engine.idle import expected_prompt
from agentspec.engine.thread import EngineThread
from tests.engine.test_scheduling import census, plainly, reused, sequence_of
from tests.support.models import HashRunner, SetCurve, finish, written


def engine_of(capacity=1000, **options):
    """An engine whose idle passes have 6 rows."""
    runner = HashRunner(capacity)
    return Engine(runner, curve=SetCurve(base=1.01, row=0.1), **options), runner


def prepare(engine, tokens, scope=""):
    engine.idle_work.add(expected_prompt(list(tokens), scope))
    while engine.idle_work.has_work:
        engine.idle_work.step()


def test_only_what_is_not_cached_is_computed_in_short_passes_for_its_own_caller():
    engine, runner = engine_of()
    reused(engine, range(10), scope="a")
    prepare(engine, range(25), "a")
    assert runner.passes[1:] == [[6], [6], [3]]
    assert [reused(engine, range(30), scope=scope) for scope in "ba"] == [0, 25]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=40), st.integers(0, 4)), max_size=8))
def test_idle_work_at_any_point_changes_no_text_and_loses_no_slot(turns):
    engine, _ = engine_of(90)
    for tokens, passes in turns:
        engine.idle_work.add(expected_prompt([*tokens, 3], ""))
        for _ in range(passes):
            if engine.idle_work.has_work:
                engine.idle_work.step()
            assert census(engine)["in use"] == 0
        sequence = sequence_of([*tokens, 2], 20)
        finish(engine, sequence)
        assert written(sequence) == plainly([*tokens, 2], 20)


def test_a_request_waits_for_one_pass_at_most_and_reuses_it(monkeypatch):
    engine, runner = engine_of()
    thread = EngineThread(engine)
    results = SimpleQueue()
    request = sequence_of(range(15))
    resumed = threading.Event()
    forward = runner.forward

    def forward_as_a_request_comes(chunks):
        if not runner.passes:
            thread.add(request, results.put)
        if len(runner.passes) == 2:
            resumed.set()
        return forward(chunks)

    monkeypatch.setattr(runner, "forward", forward_as_a_request_comes)
    thread.expect(expected_prompt(list(range(100)), ""))
    assert results.get(timeout=30).ending == "length"
    assert resumed.wait(30)
    thread.stop()
    assert runner.passes[:3] == [[6], [9], [6]]
    assert request.reused == 6


def test_a_cancelled_prompt_is_not_computed():
    engine, _ = engine_of()
    expected = expected_prompt([1] * 20, "")
    engine.idle_work.add(expected)
    engine.cancel(expected)
    assert not engine.idle_work.has_work


@pytest.mark.parametrize(("minutes_unused", "computed"), [(4, 18), (6, 48)])
def test_idle_work_evicts_only_stale_kv(monkeypatch, minutes_unused, computed):
    engine, runner = engine_of(100)
    monkeypatch.setattr(radix, "perf_counter", lambda: 0)
    reused(engine, [1] * 80)
    monkeypatch.setattr(radix, "perf_counter", lambda: 60 * minutes_unused)
    prepare(engine, [2] * 48)
    assert runner.rows_computed == 80 + computed
    assert reused(engine, [1] * 80) == min(79, 100 - computed)


def test_idle_work_is_evicted_before_older_kv_of_a_request():
    engine, _ = engine_of(100)
    reused(engine, [1] * 40)
    prepare(engine, [2] * 50)
    reused(engine, [3] * 50)
    assert reused(engine, [1] * 40) == 39


def test_a_failed_idle_pass_is_given_up_and_fails_no_request(monkeypatch):
    engine, runner = engine_of()
    with monkeypatch.context() as patch:
        patch.setattr(runner, "forward", lambda chunks: 1 / 0)
        prepare(engine, [1] * 20)
    assert census(engine)["free"] == 1000
    assert reused(engine, [1] * 20) == 0


def test_idle_passes_teach_the_cost_model_nothing(monkeypatch):
    engine, runner = engine_of()
    recorded = []
    monkeypatch.setattr(engine.curve, "record", lambda shapes, seconds: recorded.append(shapes))
    prepare(engine, [1] * 20)
    assert (runner.rows_computed, recorded) == (20, [])


def test_there_is_no_idle_work_without_a_prefix_cache_or_with_recurrent_state():
    recurrent = HashRunner(100)
    recurrent.max_sequences = 1
    recurrent.resumable = lambda scope, tokens: 0
    for engine in (engine_of(prefix_cache=False)[0], Engine(recurrent)):
        engine.idle_work.add(expected_prompt([1] * 20, ""))
        assert not engine.idle_work.has_work
