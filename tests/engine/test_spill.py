"""KV that outlives eviction and the engine, on a real disk and a real Redis."""

import logging
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentspec.engine.engine import Engine
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence
from agentspec.engine.spill.blocks import BLOCK, CHECKSUM_BYTES, block_keys
from agentspec.engine.spill.writer import KvSpillWriter
from agentspec.state.blob_store import DiskBlobCache, RedisBlobCache
from agentspec.state.store import RetentionPolicy
from tests.support.models import (
    ARCHITECTURES,
    HashRunner,
    SetCurve,
    finish,
    general_runner,
    save_tiny_model,
    tuned_runner,
    written,
)
from tests.support.proxy import eventually

ROOMY = RetentionPolicy(3600, 10**9)
PROMPT = np.random.default_rng(0).integers(3, 203, 4 * BLOCK + 10).tolist()
STORED_BYTES = BLOCK * HashRunner.slot_bytes + CHECKSUM_BYTES


@pytest.fixture(params=["disk", "redis"])
def open_shelf(request, tmp_path):
    if request.param == "disk":
        return lambda retention=ROOMY: DiskBlobCache(tmp_path / "kv", retention)
    url = request.getfixturevalue("redis_server").url
    return lambda retention=ROOMY: RedisBlobCache(url, retention)


def engine_on(*blob_stores, runner=None, curve=None):
    """By this curve computing is so slow that loading always wins."""
    return Engine(runner or HashRunner(1000, 64, 50), curve=curve or SetCurve(60), blob_stores=blob_stores)


def run(engine, prompt=PROMPT, scope="", max_tokens=5):
    progress = finish(engine, sequence := Sequence(prompt, TokenSampler(logprobs=0), max_tokens, scope=scope))
    return sequence.reused, [(pick.token, pick.logprob) for step in progress for pick in step.picks]


def one_life(*blob_stores, runner=None, **request):
    engine = engine_on(*blob_stores, runner=runner)
    result = run(engine, **request)
    engine.close()
    return result


def keys_of(prompt=PROMPT):
    return block_keys(HashRunner.identity, "", np.array(prompt))


def test_another_engine_resumes_warm(open_shelf):
    cold, text = one_life(open_shelf())
    assert (cold, one_life(open_shelf(), runner=(runner := HashRunner(1000, 64, 50)))) == (0, (4 * BLOCK, text))
    assert runner.rows_computed == 10 + 4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kind", ["int8", "float32", "general"])
def test_restored_kv_gives_the_same_logits(tmp_path, architecture, kind):
    _, checkpoint = save_tiny_model(tmp_path / "model", architecture)

    def life(**request):
        if kind == "general":
            runner = general_runner(checkpoint, 700)
        else:
            runner = tuned_runner(checkpoint, 700, int8=kind == "int8")
        engine = engine_on(DiskBlobCache(tmp_path / "kv", ROOMY), runner=runner)
        # The blocks then land on other slots than they left, and the first of them is partly in memory.
        if request:
            run(engine, **request)
        result = run(engine)
        engine.close()
        return result

    (_, cold), (reused, warm) = life(), life(prompt=[*PROMPT[:21], 1, 1])
    assert reused == 4 * BLOCK
    assert np.array(warm) == pytest.approx(np.array(cold), abs=1e-4 * (kind == "general"), rel=0)


def test_an_evicted_prefix_comes_back(open_shelf):
    engine = engine_on(open_shelf(), runner=HashRunner(300, 64, 50))
    _, text = run(engine)
    run(engine, prompt=[1] * 290)
    assert run(engine) == (4 * BLOCK, text)
    engine.close()


def test_a_prompt_of_whole_blocks_still_runs_its_last_token(open_shelf):
    _, text = one_life(open_shelf(), prompt=PROMPT[: 2 * BLOCK])
    assert one_life(open_shelf(), prompt=PROMPT[: 2 * BLOCK]) == (2 * BLOCK - 1, text)


def test_blocks_belong_to_one_caller_one_model_and_one_prefix(open_shelf):
    one_life(open_shelf())
    other_model = HashRunner(1000, 64, 50)
    other_model.identity = "other"
    assert one_life(open_shelf(), scope="other")[0] == 0
    assert one_life(open_shelf(), runner=other_model)[0] == 0
    assert one_life(open_shelf(), prompt=[*PROMPT[:100], 1, *PROMPT[101:]])[0] == BLOCK


def test_weights_settings_and_precision_each_change_a_runners_identity(tmp_path):
    model, checkpoint = save_tiny_model(tmp_path / "a")
    _, copy = save_tiny_model(tmp_path / "copy")
    identities = [tuned_runner(checkpoint, 64, int8=int8).identity for int8 in (True, False)]
    assert tuned_runner(copy, 128, threads=1).identity == identities[0]
    model.config.rms_norm_eps *= 2
    model.save_pretrained(tmp_path / "a")
    identities.append(tuned_runner(find_checkpoint(str(tmp_path / "a")), 64).identity)
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] += 1
    model.save_pretrained(tmp_path / "a")
    identities.append(tuned_runner(find_checkpoint(str(tmp_path / "a")), 64).identity)
    assert len(set(identities)) == 4


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "foreign"])
def test_a_bad_block_is_a_miss_and_is_replaced(open_shelf, damage, caplog):
    _, text = one_life(shelf := open_shelf())
    good = shelf.get(key := keys_of()[2])
    flipped = good[:100] + bytes([good[100] ^ 1]) + good[101:]
    shelf.put(key, {"flipped": flipped, "cut": good[:-8], "empty": b"", "foreign": shelf.get(keys_of()[1])}[damage])
    assert one_life(open_shelf()) == (2 * BLOCK, text)
    assert "is damaged" in caplog.text
    assert shelf.get(key) == good


def test_many_bad_blocks_are_replaced_at_once(open_shelf):
    one_life(shelf := open_shelf())
    for key in keys_of():
        shelf.put(key, b"")
    assert [one_life(open_shelf())[0] for _ in range(2)] == [0, 4 * BLOCK]


def test_the_budget_holds_and_the_least_recently_used_go_first(open_shelf):
    tight, prompts = RetentionPolicy(3600, 10 * STORED_BYTES), [[number, *PROMPT] for number in range(3)]
    for prompt in (prompts[0], prompts[1], prompts[0], prompts[2]):
        one_life(open_shelf(tight), prompt=prompt)
    kept = [[open_shelf().get(key) is not None for key in keys_of(prompt)] for prompt in prompts]
    assert kept[0] == kept[2] == [True] * 4
    assert kept[1] in ([True, False, False, False], [True, True, False, False])


def test_a_prompt_larger_than_the_budget_keeps_its_beginning(open_shelf):
    one_life(open_shelf(RetentionPolicy(3600, 3 * STORED_BYTES)))
    assert one_life(open_shelf())[0] == 2 * BLOCK


def test_blocks_expire(open_shelf):
    shelf = open_shelf(RetentionPolicy(0.05, 10**9))
    shelf.put("key", b"value")
    eventually(lambda: shelf.get("key") is None)
    shelf.remove_expired()
    assert shelf.renew(["key"]) == [False]


def test_a_block_that_the_disk_lacks_comes_from_redis(tmp_path, redis_server):
    blob_stores = DiskBlobCache(tmp_path / "kv", ROOMY), RedisBlobCache(redis_server.url, ROOMY)
    _, text = one_life(*blob_stores)
    blob_stores[0].remove(keys_of()[1:3])
    assert one_life(*blob_stores) == (4 * BLOCK, text)


def test_shelves_that_cannot_be_used_cost_one_warning_each(tmp_path, redis_server, caplog):
    (tmp_path / "file").touch()
    redis_server.stop()
    engine = engine_on(DiskBlobCache(tmp_path / "file" / "kv", ROOMY), RedisBlobCache(redis_server.url, ROOMY))
    assert [run(engine, scope=scope) for scope in "ab"] == [one_life()] * 2
    engine.close()
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2


class Stalled(DiskBlobCache):
    """Holds up reads or writes until it is let go."""

    def __init__(self, folder, stalls):
        super().__init__(folder, ROOMY)
        self.stalls, self.let_go, self.calls = stalls, threading.Event(), 0

    def get(self, key):
        self._stall("get")
        return super().get(key)

    def put(self, key, value):
        self._stall("put")
        super().put(key, value)

    def _stall(self, action):
        if action == self.stalls:
            self.calls += 1
            self.let_go.wait()


def test_a_shelf_slower_than_computing_is_given_up_and_then_left_alone(tmp_path):
    _, text = one_life(DiskBlobCache(tmp_path, ROOMY))
    engine = engine_on(shelf := Stalled(tmp_path, "get"), curve=SetCurve(0.3, 0))
    assert (run(engine), run(engine, scope="next")[0], shelf.calls) == ((0, text), 0, 1)
    shelf.let_go.set()
    engine.close()


def test_other_streams_go_on_while_a_prompt_waits_for_its_blocks(tmp_path):
    _, text = one_life(DiskBlobCache(tmp_path, ROOMY))
    engine = engine_on(shelf := Stalled(tmp_path, "get"))
    engine.add(waiting := Sequence(PROMPT, TokenSampler(), 5))
    engine.add(stream := Sequence([1], TokenSampler(), 20))
    for _ in range(20):
        engine.step()
    assert (len(written(stream)), waiting.computed) == (20, 0)
    shelf.let_go.set()
    finish(engine)
    assert (waiting.reused, written(waiting)) == (4 * BLOCK, [token for token, _ in text])
    engine.close()


def test_a_stalled_write_is_waited_for_once_and_saves_no_overwritten_slot(tmp_path, monkeypatch):
    waits, finish_writes = [], KvSpillWriter._finish
    monkeypatch.setattr(KvSpillWriter, "_finish", lambda *given: waits.append(given[-1]) or finish_writes(*given))
    engine = engine_on(shelf := Stalled(tmp_path, "put"), runner=HashRunner(300, 64, 50))
    _, text = run(engine)
    eventually(lambda: shelf.calls)
    for token in range(3):
        run(engine, prompt=[token] * 290)
    assert (sum(map(bool, waits)), waits[-1]) == (1, 0)
    shelf.let_go.set()
    engine.close()
    assert one_life(DiskBlobCache(tmp_path, ROOMY)) == (BLOCK, text)


requests = st.tuples(st.sampled_from([0, 40, 64, 130, 200]), st.integers(0, 1), st.integers(1, 70), st.integers(0, 6))


@settings(max_examples=25)
@given(st.lists(requests, min_size=2, max_size=8))
def test_under_eviction_and_preemption_every_text_is_the_same(tmp_path_factory, requests):
    folder = tmp_path_factory.mktemp("kv")
    for _ in range(2):
        engine, sequences = engine_on(DiskBlobCache(folder, ROOMY), runner=HashRunner(380, 64, 50)), []
        for shared, own, max_tokens, steps in requests:
            sequences.append(Sequence(PROMPT[:shared] + [own] * 90, TokenSampler(), max_tokens))
            engine.add(sequences[-1])
            for _ in range(steps):
                engine.step()
        finish(engine)
        engine.close()
        assert engine.memory.available == 380
        for one in sequences:
            _, text = one_life(prompt=one.tokens[: one.prompt_length], max_tokens=one.length - one.prompt_length)
            assert (written(one), one.length) == ([token for token, _ in text], one.max_length)
