"""Why calls were not faster: in the ledger, and in the summary at exit."""

import asyncio
import subprocess
import sys
import threading
import time

import openai
import pytest

import agentspec
from agentspec.adapters.frameworks.background_loop import BackgroundLoopHandle
from agentspec.adapters.frameworks.summary import summary_of
from agentspec.assembly import open_store
from agentspec.config import load_config
from agentspec.policies.governor import Governor
from agentspec.telemetry.ledger import PREFETCH, LedgerKey, read_ledger
from agentspec.telemetry.prefetch_reasons import PREFETCH_ADVICE
from agentspec.telemetry.prefetch_reasons import PrefetchMissReason as Reason
from tests.prefetch import shop
from tests.prefetch.conftest import PATIENCE
from tests.prefetch.loops import chat_loop, client_for
from tests.support.providers import Say


def counted(config):
    """Return the ledger's counts by reason, with those that gained under ""."""

    async def read():
        store = open_store(load_config(config))
        rows = await read_ledger(store, 1)
        await store.aclose()
        return rows

    BackgroundLoopHandle(config).background.flush()
    rows = {row: dict(counts) for row, counts in asyncio.run(read()).items() if row.route == "not faster"}
    for row, counts in rows.items():
        assert row == LedgerKey(PREFETCH, "live", "not faster", row.tool)
        assert list(counts) == ["missed" if row.tool else "gained"]
    return {row.tool: sum(counts.values()) for row, counts in rows.items()}


@pytest.fixture
def run(model, log, config):
    """Run a task. The tool takes a while, and the model holds a guessed reply until the tool has returned."""

    def get_order(id):
        time.sleep(0.02)
        return log.note("get_order", id)

    read = agentspec.tool(get_order, read_only=True)
    pay = agentspec.tool(lambda id: f"pay of {id}", name="pay")

    def run(order, client=None, before_tool=lambda: None, tool=read):
        calls = {"get_order": lambda id: (before_tool(), tool(id))[1], "pay": pay}
        loop = agentspec.accelerate([tool, pay], config=config)(chat_loop)
        return loop(client or client_for("chat", model.url), calls, f"Find {order}.")

    return run


def test_every_reason_has_advice_and_fits_the_ledger():
    assert set(PREFETCH_ADVICE) == set(Reason)
    assert max(map(len, Reason)) <= 64


def test_a_gain_follows_a_first_run(model, config, run):
    run("A-1")
    model.hold = "before"
    run("A-2")
    assert counted(config) == {Reason.NO_GUESS: 1, "": 1}
    headline, share, advice, _ = summary_of([BackgroundLoopHandle(config).background.prefetcher.gains]).splitlines()
    assert headline.startswith("agentspec: 1 of 2 calls were faster, by about ")
    assert (share.strip(), advice.strip()) == (f"50% were not: {Reason.NO_GUESS}.", PREFETCH_ADVICE[Reason.NO_GUESS])


def test_no_reads(config, run):
    run("A-1", tool=agentspec.tool(shop.get_order))
    assert counted(config) == {Reason.NO_READS: 1}


def test_a_client_that_is_not_wrapped(model, config, run):
    run("A-1", openai.OpenAI(base_url=f"{model.url}/v1", api_key="k"))
    assert counted(config) == {Reason.NOT_WRAPPED: 1}


def test_a_write(model, config, run):
    model.tool = "pay"
    run("A-1")
    assert counted(config) == {Reason.WRITE: 1}


def test_a_wrong_guess(model, config, run):
    def script(call):
        if call.body["messages"][-1]["role"] == "tool":
            return Say("Done.")(call)
        return model.reply(call, [("get_order", {"id": "B-9"})], ("get_order", "A-2"))

    run("A-1")
    model.hold = "before"
    model.server.script = script
    run("A-2")
    assert counted(config) == {Reason.NO_GUESS: 1, Reason.WRONG_GUESS: 1}


def test_a_write_that_voids_a_right_guess(model, config, run):
    run("A-1")
    model.hold = "before"
    run("A-2", before_tool=agentspec.tool(lambda: None, name="save"))
    assert counted(config) == {Reason.NO_GUESS: 1, Reason.VOIDED: 1}


def test_a_quick_tool(model, log, config, run, monkeypatch):
    monkeypatch.setattr("agentspec.policies.prefetch.gains._LEAST_GAIN_SECONDS", 60)
    run("A-1")
    model.hold = "before"
    run("A-2")
    assert counted(config) == {Reason.NO_GUESS: 1, Reason.TOO_QUICK: 1}


def test_a_governor_that_has_stopped(config, run):
    governor = BackgroundLoopHandle(config).background.prefetcher._governors["patterns"]

    async def lose():
        for _ in range(40):
            governor.observe("any", {"seconds": -1})

    asyncio.run_coroutine_threadsafe(lose(), BackgroundLoopHandle(config).background.loop).result()
    for order in ("A-1", "A-2"):  # one of them may be the turn in 40 that is tried anyway
        run(order)
    assert counted(config)[Reason.GOVERNOR] >= 1


def test_run_ahead_that_is_ruled_out(model, configure, monkeypatch):
    was_ruled_out = threading.Event()
    monkeypatch.setattr(Governor, "note_ruled_out", lambda *arguments: was_ruled_out.set())
    config = configure("[prefetch]\nrun_ahead = 2")
    script = shop.Shop(model.server)
    tool = agentspec.tool(shop.get_order, read_only=True)
    client = client_for("chat", model.url)
    client._client.event_hooks["response"].append(lambda response: None)
    loop = agentspec.accelerate([tool], config=config)(chat_loop)
    script.expect(["get_order"])
    loop(client, {"get_order": tool}, "Find A-1.")
    # The reply is held until the planner has looked at the request, however busy the machine is.
    script.scripts[0] = lambda call: (was_ruled_out.wait(PATIENCE), script(call))
    loop(client, {"get_order": tool}, "Find A-2.")
    assert counted(config)[Reason.AHEAD_UNSENDABLE] == 1


def test_the_summary_is_printed_once_at_exit_for_the_configs_that_want_it(tmp_path):
    for name, setting in (("one", "true"), ("two", "true"), ("quiet", "false")):
        (tmp_path / f"{name}.toml").write_text(f'state_dir = "{name}"\n[prefetch]\nsummary = {setting}')
    script = f"""
import agentspec
for name in ("one", "two", "quiet"):
    agentspec.accelerate(config=f"{tmp_path}/{{name}}.toml")(lambda: None)()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr.count("agentspec: ")) == ("", 1)
    assert f"0 of 2 calls were faster.\n  100% were not: {Reason.NOT_WRAPPED}." in done.stderr
