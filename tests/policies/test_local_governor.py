"""The governor before a strong model that scores. The models are scripts on a clock of their own."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from agentspec.assembly import open_store
from agentspec.config import Config
from agentspec.core.backend import ReplyScore
from agentspec.core.events import Finish, Usage
from agentspec.core.reply import collect, whole_part
from agentspec.core.request import Request
from agentspec.policies import call as call_module
from agentspec.policies.registry import with_policies
from agentspec.telemetry.ledger import read_ledger, summed
from tests.policies.test_governor import TASK, TOOLS, call

PROMPT, REPLY = 300, 30


@dataclass
class Clock:
    now: float = 0


@dataclass
class Model:
    """Always calls one tool. Every prompt is new to it, unless it has just scored a reply to it."""

    clock: Clock
    tool: str
    read_seconds: float
    write_seconds: float
    cached: int = 0

    async def stream(self, request):
        usage = Usage(PROMPT, REPLY, self.cached)
        self.clock.now += (PROMPT - self.cached) * self.read_seconds + REPLY * self.write_seconds
        self.cached = 0
        for event in whole_part(call(self.tool)):
            yield event
        yield Finish("tool_calls", usage)

    async def score(self, request, reply):
        agrees = reply.parts[0].name == self.tool
        self.clock.now += (PROMPT + REPLY) * self.read_seconds
        self.cached = 0 if agrees else PROMPT
        return ReplyScore((float(agrees),) * REPLY, Usage(PROMPT + REPLY))


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(call_module, "time", SimpleNamespace(perf_counter=lambda: clock.now, time=lambda: clock.now))
    return clock


@asynccontextmanager
async def review(folder, weak, strong, **options):
    local = {"kind": "local", "model": "a/b"}
    entry = {"kind": "review", "weak": "weak", "strong": "strong", "read_only": ["read"], "sample": 0} | options
    config = Config(state_dir=str(folder), models={"weak": local, "strong": local, "agent": entry})
    store = open_store(config)
    backend = with_policies(config, {"weak": weak, "strong": strong}, store)["agent"]
    try:
        yield backend, store
    finally:
        await backend.aclose()
        await store.aclose()


async def paths(backend, turns):
    replies = [await collect(backend.stream(Request("agent", (TASK,), tools=TOOLS))) for _ in range(turns)]
    return [reply.finish.path for reply in replies]


async def test_a_drafter_whose_reads_are_wrong_gets_none_out_and_is_soon_stopped(tmp_path, clock):
    weak, strong = Model(clock, "read", 0.01, 0.05), Model(clock, "write", 0.02, 0.1)
    async with review(tmp_path, weak, strong) as (backend, store):
        assert await paths(backend, 30) == ["strong"] * 3 + ["replaced"] * 3 + ["strong"] * 24
        await backend.aclose()
        booked = summed((await read_ledger(store, 2)).values())["seconds_saved"]
    alone = 30 * (PROMPT * 0.02 + REPLY * 0.1)
    assert booked == pytest.approx(alone - clock.now)


async def test_reads_go_out_unreviewed_once_three_have_been_accepted(tmp_path, clock):
    weak, strong = Model(clock, "read", 0.001, 0.005), Model(clock, "read", 0.02, 0.1)
    async with review(tmp_path, weak, strong) as (backend, _):
        assert await paths(backend, 8) == ["strong"] * 3 + ["accepted"] * 3 + ["read"] * 2


async def test_without_the_governor_reads_go_out_from_the_first_turn(tmp_path, clock):
    weak, strong = Model(clock, "read", 0.01, 0.05), Model(clock, "write", 0.02, 0.1)
    async with review(tmp_path, weak, strong, governor=False) as (backend, _):
        assert await paths(backend, 2) == ["read"] * 2
