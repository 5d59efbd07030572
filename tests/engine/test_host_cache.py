"""The books of the cache in host memory, on a runner whose text changes if a slot is wrong."""

import numpy as np
import pytest

from agentspec.engine.engine import Engine
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from tests.support.models import HashRunner, finish, prompt, written


class Blocks:
    def __init__(self, runner, count):
        self.runner, self.count, self.held = runner, count, {}

    def save(self, place, slots):
        assert (0 <= place < self.count, len(slots)) == (True, 64)
        self.held[place] = self.runner.read_kv(slots)

    def load(self, place, slots, first):
        self.runner.write_kv(slots, self.held[place], first)


def engine_with(places, capacity=400):
    runner = HashRunner(capacity, prefill_chunk=200)
    return Engine(runner, host_blocks=Blocks(runner, places))


def reused(engine, seed, scope=""):
    finish(engine, sequence := Sequence(prompt(seed, 390), TokenSampler(), 2, scope=scope))
    return sequence.reused


def test_an_evicted_prefix_comes_back_to_its_own_caller_alone():
    engine = engine_with(100)
    assert [reused(engine, 0), reused(engine, 1), reused(engine, 0, "another"), reused(engine, 0)] == [0, 0, 0, 384]


def test_a_prefix_that_does_not_fit_keeps_its_beginning():
    """The second prompt is evicted into the same places, just before the first is asked for."""
    engine = engine_with(8)
    assert [reused(engine, 0), reused(engine, 1), reused(engine, 0)] == [0, 0, 128]


@pytest.mark.parametrize("seed", range(20))
def test_no_order_of_evictions_and_returns_changes_a_reply(seed):
    chance, brought_back = np.random.default_rng(seed), 0
    engines = engine_with(int(chance.integers(6, 30))), Engine(HashRunner(400, prefill_chunk=200))
    for _ in range(12):
        sizes = [
            (chance.integers(3), chance.integers(1, 300), chance.integers(30)) for _ in range(chance.integers(1, 4))
        ]
        prompts = [[*prompt(which, 300)[:shared], *prompt(9, own)] for which, shared, own in sizes]
        with_host, without = ([Sequence(one, TokenSampler(), 40) for one in prompts] for _ in engines)
        finish(engines[0], *with_host)
        finish(engines[1], *without)
        assert list(map(written, with_host)) == list(map(written, without))
        brought_back += sum(one.reused for one in with_host) - sum(one.reused for one in without)
    assert brought_back > 0
