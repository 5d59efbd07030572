"""The rules of a run, over random interleavings of guesses, real calls, writes and time."""

import asyncio
import random
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from agentspec.config import PrefetchSettings
from agentspec.policies.prefetch import pending_call, run
from agentspec.policies.prefetch.pending_call import ToolCallContext
from agentspec.policies.prefetch.run import PrefetchOrigin, PrefetchRun
from agentspec.policies.prefetch.tools import ToolInvocation, ValidatedToolCall
from agentspec.policies.prefetch.wait_limit import PrefetchWaitLimit
from agentspec.policies.prefetch.writes import WriteTracker

FRESH, BUDGET = 30, 3
ORIGIN, TOOLS = PrefetchOrigin("patterns", "tool", "anywhere"), (object(), object())
# The same call twice, so that guesses often hit, and others that only look like it.
CALLS = [(0, 1), (0, 1), (0, 1), (0, 1.0), (0, True), (1, 1)]


@dataclass(eq=False)
class Execution:
    caller: int
    call: tuple
    is_guess: bool
    writes_before: int
    began: float
    done: asyncio.Future
    used: bool = False


class World:
    """Two callers who share their writes. A tool returns its own execution, so that a result shows its origin."""

    def __init__(self):
        self.now, self.writes_seen, self.shared = 1.0, 0, WriteTracker()
        limits = PrefetchSettings(fresh_seconds=FRESH, max_in_flight=BUDGET)
        self.runs = [PrefetchRun(limits, self.shared, lambda guess, outcome: event(outcome)) for _ in range(2)]
        self.executions, self.real_calls, self.open_writes, self.faults = [], [], [], []
        self.announced = [False, False]

    async def tool(self, caller, call, is_guess):
        if is_guess and (self.open_writes or any(self.announced) or self.runs[caller].closed):
            self.faults.append("a guess started while a write was outstanding, or after its run")
        done = asyncio.get_running_loop().create_future()
        self.executions.append(execution := Execution(caller, call, is_guess, self.writes_seen, self.now, done))
        await done
        return execution

    def usable(self, caller, call):
        return [
            one
            for one in self.executions
            if one.is_guess
            and one.caller == caller
            and repr(one.call) == repr(call)
            and not one.done.done()
            and one.writes_before == self.writes_seen
            and self.now - one.began <= FRESH
            and not one.used
        ]

    async def real(self, caller, call):
        asked_at, in_flight, count = self.now, self.usable(caller, call), len(self.executions)
        joins = in_flight and not self.runs[caller].closed
        for one in in_flight[:1]:
            one.used = "joined"
        asyncio.get_running_loop().call_soon(self.check_joined, joins, call, caller, count)
        result = await self.runs[caller].aread(invocation(call), lambda: self.tool(caller, call, False))
        assert (result.caller, repr(result.call), result.used in (False, "joined")) == (caller, repr(call), True)
        result.used = True
        if result.is_guess:
            assert (result.writes_before, asked_at - result.began <= FRESH) == (self.writes_seen, True)

    def check_joined(self, joins, call, caller, count):
        if joins and any(one.caller == caller and one.call is call for one in self.executions[count:]):
            self.faults.append("a call in flight was repeated")

    async def do(self, action, caller, call):
        own, unfinished = self.runs[caller], [one for one in self.executions if not one.done.done()]
        match action:
            case "guess":
                prepared = ValidatedToolCall(invocation(call), lambda: self.tool(caller, call, True), is_async=True)
                own.start(prepared, ORIGIN, ToolCallContext.here())
            case "call":
                await settle()
                self.real_calls.append(asyncio.create_task(self.real(caller, call)))
                await settle()
            case "finish" | "fail" if unfinished:
                one = unfinished[-caller]
                one.done.set_exception(OSError()) if action == "fail" and one.is_guess else one.done.set_result(None)
            case "write":
                self.open_writes.append(ExitStack())
                self.open_writes[-1].enter_context(self.shared.writing())
                self.writes_seen += 1
            case "written" if self.open_writes:
                self.open_writes.pop().close()
                self.writes_seen += 1
            case "announce" if not own.closed:
                own.announce_write("id", None)
                self.announced[caller], self.writes_seen = True, self.writes_seen + 1
            case "answer" if self.announced[caller]:
                own.note_request(["id"], None)
                self.announced[caller], self.writes_seen = False, self.writes_seen + 1
            case "wait":
                await settle()
                self.now += FRESH * 0.6
            case "close":
                own.close()
                self.writes_seen += self.announced[caller]
                self.announced[caller] = False
            case "settle":
                await settle()


def invocation(call):
    return ToolInvocation(TOOLS[call[0]], {"value": call[1]})


async def settle():
    for _ in range(6):
        await asyncio.sleep(0)


ACTIONS = ["guess", "call", "finish", "settle"] * 4 + [
    "wait",
    "wait",
    "fail",
    "write",
    "written",
    "written",
    "announce",
    "answer",
    "answer",
    "close",
]


async def play(steps):
    world = World()
    clock = SimpleNamespace(monotonic=lambda: world.now)
    with mock.patch.object(run, "time", clock), mock.patch.object(pending_call, "time", clock):
        for step in steps:
            await world.do(*step)
            for caller in (0, 1):
                assert (
                    sum(one.is_guess and one.caller == caller and not one.done.done() for one in world.executions)
                    <= BUDGET
                )
        for one in world.runs:
            one.close()
        await settle()
        while not all(task.done() for task in world.real_calls):
            for one in world.executions:
                if not one.done.done() and (one.used or not one.is_guess):
                    one.done.set_result(None)
            await settle()
        await asyncio.gather(*world.real_calls)
    assert world.faults == []
    assert all(one.done.done() for one in world.executions), "a guess outlived its run"


@settings(max_examples=400, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from(ACTIONS), st.sampled_from([0, 0, 0, 1]), st.sampled_from(CALLS)),
        min_size=10,
        max_size=30,
    )
)
def test_any_interleaving_keeps_the_rules(steps):
    asyncio.run(asyncio.wait_for(play(steps), 10))


@pytest.mark.parametrize("seed", range(4))
def test_on_real_threads_no_read_is_older_than_a_finished_write(seed):
    writes, state, stale, outcomes = WriteTracker(), [0], [], []
    shared = PrefetchRun(PrefetchSettings(), writes, lambda guess, outcome: outcomes.append(outcome))
    call = ValidatedToolCall(invocation((0, 1)), lambda: state[0], is_async=False)

    def act(chance):
        for _ in range(400):
            if (dice := chance.random()) < 0.45:
                shared.start(call, ORIGIN, ToolCallContext.here())
            elif dice < 0.9:
                at_least = state[0]
                stale.extend(
                    [at_least] if shared.read(call.invocation, call.invoke, PrefetchWaitLimit()) < at_least else []
                )
            else:
                with writes.writing(), lock:
                    state[0] += 1

    lock, usual = threading.Lock(), sys.getswitchinterval()
    threads = [threading.Thread(target=act, args=[random.Random(10 * seed + number)]) for number in range(3)]
    sys.setswitchinterval(1e-5)
    try:
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, threads))
    finally:
        sys.setswitchinterval(usual)
    assert (stale, {"used", "voided"} <= set(outcomes)) == ([], True)


async def test_guesses_have_a_budget_and_a_real_call_needs_none():
    world = World()
    for value in range(BUDGET + 2):
        await world.do("guess", 0, (0, value))
    await world.do("call", 0, (0, "other"))
    assert [one.is_guess for one in world.executions] == [True] * BUDGET + [False]


def test_a_guess_that_waits_for_the_callers_lock_is_given_up():
    lock, wait_limit, own = (
        threading.RLock(),
        PrefetchWaitLimit(),
        PrefetchRun(PrefetchSettings(fresh_seconds=0.5), WriteTracker(), lambda *_: None),
    )

    def tool():
        with lock:
            return "result"

    with lock:
        assert own.start(ValidatedToolCall(invocation((0, 1)), tool, is_async=False), ORIGIN, ToolCallContext.here())
        assert (own.read(invocation((0, 1)), tool, wait_limit), wait_limit.gets_stuck) == ("result", True)
