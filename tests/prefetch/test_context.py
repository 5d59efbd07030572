"""A guess is used only if the context variables hold what they did when it was made."""

import contextvars
import threading
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest

from agentspec.config import PrefetchSettings
from agentspec.policies.prefetch.pending_call import ToolCallContext
from agentspec.policies.prefetch.run import PrefetchOrigin, PrefetchRun
from agentspec.policies.prefetch.tools import ToolInvocation, ValidatedToolCall
from agentspec.policies.prefetch.wait_limit import PrefetchWaitLimit
from agentspec.policies.prefetch.writes import WriteTracker
from tests.support.proxy import eventually

SCOPE = contextvars.ContextVar("scope")
CALL = ToolInvocation("get", {})


@dataclass(slots=True)
class User:
    name: str
    is_admin: bool = False


ADA, BOB, BEHIND = User("ada"), User("bob"), {"user": "ada"}


def result_after(value, change, tool=lambda: "guessed"):
    def agent():
        SCOPE.set(value)
        run, ran = PrefetchRun(PrefetchSettings(), WriteTracker(), lambda *settled: None), threading.Event()
        guess = ValidatedToolCall(CALL, lambda: (tool(), ran.set())[0], is_async=False)
        run.start(guess, PrefetchOrigin("stream", "get", ""), ToolCallContext.here())
        assert ran.wait(30)
        change(value)
        return run.read(CALL, lambda: "real", PrefetchWaitLimit())

    return contextvars.Context().run(agent)


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ({"user": "ada"}, lambda scope: scope.update(user="bob")),
        ({"user": "ada"}, lambda scope: SCOPE.set({"user": "bob"})),
        (["ada"], lambda scope: scope.append("bob")),
        ({"ada"}, set.clear),
        (User("ada"), lambda user: setattr(user, "is_admin", True)),
        (User("ada"), lambda user: SCOPE.set(User("bob"))),
        (SimpleNamespace(state={"user": User("ada")}), lambda request: setattr(request.state["user"], "name", "bob")),
        ({"all": [ADA, BOB], "rest": [{"current": ADA}]}, lambda scope: scope["rest"][0].update(current=BOB)),
        (MappingProxyType(BEHIND), lambda view: BEHIND.update(user="bob")),
        (False, lambda flag: SCOPE.set(True)),
    ],
)
def test_a_change_of_any_kind_voids_the_guess(value, change):
    assert result_after(value, change) == "real"


def test_a_value_too_large_to_compare_never_counts_as_unchanged():
    context = contextvars.Context()
    context.run(SCOPE.set, list(range(20_000)))
    assert not context.run(ToolCallContext.here).is_unchanged


def test_a_value_that_stays_or_is_copied_does_not():
    scope = {"user": User("ada"), "lock": threading.Lock()}
    scope["itself"] = scope
    assert result_after(scope, lambda scope: None) == "guessed"
    assert result_after(User("ada"), lambda user: SCOPE.set(User("ada"))) == "guessed"


def test_a_change_before_the_guess_runs_counts_though_it_is_undone():
    def agent():
        SCOPE.set(scope := {"user": "ada"})
        asked_in, outcomes = ToolCallContext.here(), []
        run = PrefetchRun(PrefetchSettings(), WriteTracker(), lambda guess, outcome: outcomes.append(outcome))
        scope["user"] = "bob"
        run.start(
            ValidatedToolCall(CALL, lambda: SCOPE.get()["user"], is_async=False),
            PrefetchOrigin("stream", "get", ""),
            asked_in,
        )
        eventually(lambda: run.sweep() or outcomes)
        scope["user"] = "ada"
        return run.read(CALL, lambda: SCOPE.get()["user"], PrefetchWaitLimit())

    assert contextvars.Context().run(agent) == "ada"


def test_a_change_while_the_guess_runs_counts_though_it_is_undone():
    scope, threads = {"user": "ada"}, []

    def tool():
        scope["user"] = "bob"
        threads.append(threading.current_thread())
        return "guessed"

    assert result_after(scope, lambda scope: (threads[0].join(), scope.update(user="ada")), tool) == "real"
