"""Redis, the disk and the proxy's own processes fail in the middle of a conversation."""

import random
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import psutil
import pytest

from agentspec.bench.episodes import read_episodes
from tests.policies.conftest import accept, calling, reject
from tests.production.conftest import HI, reviewing
from tests.support.agents import AGENTS, API_ERRORS
from tests.support.providers import PROTOCOLS, Say
from tests.support.proxy import COMMAND, eventually, serving
from tests.telemetry.conftest import figures, program, requests_in, samples

MAX_STEPS = 2


class Conversation:
    """The weak model drafts reads, and now and then a write, which the strong one refuses."""

    def __init__(self, models, seed):
        self.models, self.dice, self.agent, self.unreviewed = models, random.Random(seed), None, 0
        models.judge = lambda call, code: (
            reject("No.") if "ls" in str(call.body["messages"][-1]).split('"') else accept
        )(call, code)

    def go_on(self, proxy, steps=4):
        """Gives how many steps went unreviewed."""
        fresh = (type(self.agent) if self.agent else AGENTS[self.dice.choice(PROTOCOLS)])(
            proxy, self.dice.random() < 0.5
        )
        fresh.history, self.agent, free = (self.agent or fresh).history, fresh, 0
        for _ in range(steps):
            writes = self.dice.random() < 0.25
            self.models.weak = calling(("ls" if writes else "cat", {"p": "a"}))
            heard, reviewed = self.agent.ask("agent"), "judge" in self.models.take()
            assert (heard.text, heard.calls) == (("No.", []) if writes else ("", [("cat", {"p": "a"})]))
            self.unreviewed, free = 0 if reviewed else self.unreviewed + 1, free + (not reviewed)
            assert self.unreviewed <= MAX_STEPS
            self.agent.history.append(HI[0]) if writes else self.agent.answer()
        return free


def keeps_state(ask, proxy, other=None):
    earlier = ask(proxy, "strong", "responses").json()["id"]
    return ask(other or proxy, "strong", "responses", previous_response_id=earlier).is_success


@pytest.fixture
def config(models):
    return reviewing(models.server.url, max_steps=MAX_STEPS)


def test_two_replicas_outlive_a_redis_that_freezes_stops_and_returns(tmp_path, models, config, redis_server, ask):
    talk, config = Conversation(models, 1), f'redis_url = "{redis_server.url}"\n{config}'
    (tmp_path / "b").mkdir()
    with serving(tmp_path, config) as one, serving(tmp_path / "b", config) as other:
        assert talk.go_on(one) + talk.go_on(other) and keeps_state(ask, one, other)
        for fail, mend in [
            (
                lambda: redis_server.process.send_signal(signal.SIGSTOP),
                lambda: redis_server.process.send_signal(signal.SIGCONT),
            ),
            (redis_server.stop, redis_server.start),
        ]:
            fail()
            talk.go_on(one, 3)
            talk.go_on(other, 3)
            assert not keeps_state(ask, one)
            mend()
            eventually(lambda: keeps_state(ask, one, other))
            models.take()
            assert talk.go_on(one) + talk.go_on(other)
    assert "Traceback" not in one.log.read_text() + other.log.read_text()


def test_a_full_disk_costs_only_the_state(tmp_path, models, config, ask):
    talk = Conversation(models, 2)
    with serving(tmp_path, config, "--record", "turns.jsonl") as proxy:
        talk.go_on(proxy)
        eventually(lambda: (tmp_path / "turns.jsonl").read_text().count("\n") == 4)
        room = (tmp_path / "turns.jsonl").stat().st_size + 20
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        talk.go_on(proxy)
        assert not keeps_state(ask, proxy)
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert keeps_state(ask, proxy)
        models.take()
        assert talk.go_on(proxy, 6)
        proxy.process.terminate()
        proxy.process.wait(30)
    assert sum(len(episode.steps) for episode in read_episodes(tmp_path / "turns.jsonl")) >= 12


def test_a_start_on_a_full_disk_serves_and_keeps_state_once_there_is_room(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    script = f"""if True:
        import asyncio, pathlib, resource
        from agentspec.state.sqlite import SqliteStore
        from agentspec.state.store import RetentionPolicy
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, {limits[1]}))
        store = SqliteStore(pathlib.Path("state.sqlite"), RetentionPolicy(99, 10**6))
        resource.setrlimit(resource.RLIMIT_FSIZE, {limits})
        asyncio.run(store.put("", "note", {{"k": {{"n": 1}}}}))
        print(asyncio.run(store.get("", "note", ["k"])))
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.stdout, "No state is kept until" in done.stderr) == ("[{'n': 1}]\n", True)


@pytest.mark.parametrize("when", ["between starts", "while it runs"])
def test_a_damaged_state_file_is_set_aside(tmp_path, models, config, ask, when):
    talk, file = Conversation(models, 3), tmp_path / "state/state.sqlite"

    def damage():
        with closing(sqlite3.connect(file)) as database:
            database.execute("UPDATE total SET bytes = bytes + 1").connection.commit()
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        with file.open("r+b") as opened:
            opened.seek(4096)
            opened.write(talk.dice.randbytes(file.stat().st_size - 4096))

    with ExitStack() as running:
        talk.go_on(proxy := running.enter_context(serving(tmp_path, config)))
        figures(proxy, lambda data: requests_in(data) == len(data["recent"]) == 4)
        if when == "between starts":
            running.close()
        damage()
        if when == "between starts":
            proxy = running.enter_context(serving(tmp_path, config))
        talk.go_on(proxy)
        assert eventually(lambda: keeps_state(ask, proxy))
    assert file.with_suffix(".sqlite.damaged").exists()
    assert "Traceback" not in proxy.log.read_text()


def test_a_killed_proxy_leaves_an_error_and_its_successor_goes_on(tmp_path, models, config, ask):
    talk = Conversation(models, 4)
    with serving(tmp_path, config) as proxy:
        earlier = ask(proxy, "strong", "responses").json()["id"]
        models.take()
        talk.go_on(proxy, 5)
        usual, models.weak = models.judge, calling(("ls", {"p": "a"}))
        models.judge = lambda call, code: proxy.process.kill()
        with pytest.raises(API_ERRORS):
            talk.agent.ask("agent")
    models.judge = usual
    with serving(tmp_path, config) as proxy:
        assert ask(proxy, "strong", "responses", previous_response_id=earlier).is_success
        models.take()
        assert talk.go_on(proxy, 6)


def refuses_connections(proxy):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(proxy.url.rpartition(":")[2]))) != 0


@pytest.mark.parametrize("workers", ["1", "2"])
def test_sigterm_lets_open_streams_finish(tmp_path, models, config, workers):
    with serving(tmp_path, config, "--workers", workers) as proxy, ThreadPoolExecutor(3) as pool:

        def after_the_port_has_closed(call):
            events = Say("All of this arrives.").events("chat")
            call.begin_stream()
            call.send(*events[:3])
            eventually(lambda: refuses_connections(proxy))
            call.send(*events[3:], b"")

        models.strong = after_the_port_has_closed
        replies = [pool.submit(AGENTS[protocol](proxy).ask, "strong") for protocol in PROTOCOLS]
        eventually(lambda: len(models.asked) == 3)
        proxy.process.terminate()
        assert [reply.result(30).text for reply in replies] == ["All of this arrives."] * 3
        assert proxy.process.wait(30) in (0, -signal.SIGTERM)


def test_workers_share_state_and_metrics_are_replaced_and_end_with_their_parent(tmp_path, models, config):
    def asked(**fields):
        body = {"model": "strong", "input": "Hi"} | fields
        return httpx.post(f"{proxy.url}/v1/responses", json=body, timeout=30).raise_for_status().json()["id"]

    with serving(tmp_path, config, "--workers", "2") as proxy:
        first, second = psutil.Process(proxy.process.pid).children()
        earlier = None
        for resting in (first, second):
            resting.suspend()
            eventually(lambda resting=resting: resting.status() == "stopped")
            earlier = asked(previous_response_id=earlier)
            resting.resume()
        name = "agentspec_request_duration_seconds_count"
        eventually(
            lambda: sorted((one.labels["worker"], one.value) for one in samples(proxy, name)) == [("0", 1), ("1", 1)]
        )
        subprocess.run(
            [program("promtool"), "check", "metrics"], input=httpx.get(f"{proxy.url}/metrics").content, check=True
        )
        figures(proxy, lambda data: requests_in(data) == 2)

        first.kill()
        second.kill()
        asked(previous_response_id=earlier)
    eventually(lambda: refuses_connections(proxy))


@pytest.mark.parametrize(
    ("entry", "words"),
    [('kind = "local"\nmodel = "a/b"', "into each process"), ('kind = "openai"\napi_key_env = "UNSET"', "UNSET")],
)
def test_workers_that_cannot_start_say_why_once(tmp_path, entry, words):
    (tmp_path / "agentspec.toml").write_text(f'state_dir = "state"\n[models.m]\n{entry}')
    command = [*COMMAND, "--port", "0", "--workers", "2"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, [words in line for line in ended.stderr.splitlines()]) == (1, [True])
