"""One run of an agent in this process: its tools, its guesses, and the turns that are open."""

import asyncio
import secrets
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from agentspec.adapters.frameworks.background_loop import BackgroundLoop
from agentspec.adapters.frameworks.current import PROCESS_WRITES, active
from agentspec.adapters.frameworks.tools import ToolDescription
from agentspec.core.messages import Message, ToolCall, ToolResult
from agentspec.core.request import Request, Tool
from agentspec.core.spans import Span
from agentspec.policies.prefetch.pending_call import CallContext
from agentspec.policies.prefetch.run import PrefetchRun
from agentspec.policies.prefetch.tools import AgentTools
from agentspec.policies.prefetch.turn import PrefetchTurn
from agentspec.policies.prefetch.writes import WriteTracker
from agentspec.policies.situation import last_calls


class AgentSession:
    def __init__(self, home: BackgroundLoop, tools: Iterable[ToolDescription] = (), name: str = "") -> None:
        self.home = home
        self.tools = {tool.name: tool for tool in tools}
        outer = active.get()
        apart = home.prefetcher.settings.independent_runs
        writes: WriteTracker = outer.run.writes if outer else WriteTracker() if apart else PROCESS_WRITES
        self.run: PrefetchRun = home.prefetcher.new_run(writes, PROCESS_WRITES)
        self.span = Span("agent", name, home.observer)
        self._caller = secrets.token_hex(8) if apart else ""
        self._turns: list[PrefetchTurn] = []
        self._untapped: list[PrefetchTurn] = []
        self._lock = threading.Lock()

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)

    def begin(self, request: Request, surroundings: CallContext | None = None) -> PrefetchTurn:
        """A turn as a framework reports it."""
        turn = self._begin(request, surroundings or CallContext.here())
        with self._lock:
            self._untapped = [*(one for one in self._untapped if not one.outcome.done()), turn]
        return turn

    def begin_or_join(self, request: Request) -> tuple[PrefetchTurn, bool]:
        """A turn as it goes over the wire, and whether a framework has not already reported it."""
        answered = _answered(request)
        with self._lock:
            for turn in self._untapped:
                if not turn.outcome.done() and _answered(turn.request) == answered:
                    self._untapped.remove(turn)
                    return turn, False
        return self._begin(request, CallContext.here()), True

    def is_read(self, name: str) -> bool:
        return name in self.tools and bool(self.tools[name].read_only)

    def close(self) -> None:
        self.run.close()
        for turn in self._turns:
            turn.end(finished=False)
        self.span.end()

    def _begin(self, request: Request, surroundings: CallContext) -> PrefetchTurn:
        offered = {tool.qualified_name for tool in request.tools if isinstance(tool, Tool)}
        tools = dict(self.tools)
        starters = {name: tool.starter for name, tool in tools.items() if tool.starter and name in offered}
        reads = {name for name, tool in tools.items() if tool.read_only}
        toolbox = AgentTools(lambda call: call.qualified_name in reads, starters)
        span = self.span.child("step", timeline=secrets.token_hex(8))
        request = replace(request, messages=self._whole_history(request), caller=self._caller, span=span)
        turn = self.home.prefetcher.begin(self.run, request, toolbox, surroundings, _asker())
        turn.outcome.add_done_callback(lambda _: span.end())
        with self._lock:
            self._turns = [*(one for one in self._turns[:-1] if not one.outcome.done()), *self._turns[-1:], turn]
        return turn

    def _whole_history(self, request: Request) -> tuple[Message, ...]:
        """Where the provider keeps the conversation, a request holds only the results of the last calls."""
        last = self._turns[-1] if self._turns else None
        calls: list[ToolCall] = (last and last.outcome.done() and last.outcome.result()) or []
        if last and calls and not last_calls(request.messages) and calls[0].id in _answered(request):
            new = (message for message in request.messages if message.role != "system")
            return (*last.request.messages, Message("assistant", tuple(calls)), *new)
        return request.messages


def _answered(request: Request) -> set[str]:
    """The calls whose results have come since the model last spoke."""
    answered: set[str] = set()
    for message in request.messages:
        if message.role == "assistant":
            answered.clear()
        answered.update(part.call_id for part in message.parts if isinstance(part, ToolResult))
    return answered


def _asker() -> Hashable:
    with suppress(RuntimeError):
        return asyncio.current_task()
    return threading.current_thread()
