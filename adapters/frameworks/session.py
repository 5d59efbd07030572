"""Holds one run of an agent in this process: its tools, its guesses, and the turns that are open."""

import asyncio
import secrets
import sys
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from agentspec.adapters.frameworks.background_loop import BackgroundLoop
from agentspec.adapters.frameworks.current import PROCESS_WRITES, active
from agentspec.adapters.frameworks.tools import RegisteredTool
from agentspec.core.messages import Message, ToolResult
from agentspec.core.request import Request, Tool
from agentspec.core.spans import Span
from agentspec.policies.lookahead.run import LookaheadRun
from agentspec.policies.prefetch.pending_call import ToolCallContext, running_loop
from agentspec.policies.prefetch.run import PrefetchRun
from agentspec.policies.prefetch.tools import AgentTools
from agentspec.policies.prefetch.turn import PrefetchTurn
from agentspec.policies.prefetch.writes import WriteTracker
from agentspec.policies.situation import last_calls
from agentspec.telemetry.prefetch_reasons import PrefetchMissReason

if TYPE_CHECKING:
    from agentspec.adapters.frameworks.langgraph_pauses import GraphPauses

_HANG_UP_SECONDS = 1


class AgentPrefetchSession:
    def __init__(self, background: BackgroundLoop, tools: Iterable[RegisteredTool] = (), name: str = "") -> None:
        self.background = background
        self.tools = {tool.name: tool for tool in tools}
        outer = active.get()
        independent = background.prefetcher.settings.independent_runs
        writes: WriteTracker
        if outer:
            writes = outer.run.writes
        elif independent:
            writes = WriteTracker()
        else:
            writes = PROCESS_WRITES
        self.run: PrefetchRun = background.prefetcher.new_run(writes, PROCESS_WRITES)
        self.lookahead: LookaheadRun | None = None
        if background.prefetcher.settings.run_ahead:
            self.lookahead = LookaheadRun(background.ahead_planner, background.prefetcher, self.run, background.loop)
        self.ahead_tasks: set[asyncio.Task[None]] = set()
        self.span = Span("agent", name, background.observer)
        self.span.details["run"] = secrets.token_hex(8)
        self.langchain_handler: object = None
        pauses = _graph_pauses()
        self.outer_graphs: int = len(pauses.nodes) if pauses else 0
        """How many LangGraph graphs were running around this run when it began."""
        self._outer = outer
        self._caller = secrets.token_hex(8) if independent else ""
        self._turns: list[PrefetchTurn] = []
        self._reported_turns: list[PrefetchTurn] = []
        self._lock = threading.Lock()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the current session for the length of the block."""
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)

    def begin(self, request: Request) -> PrefetchTurn:
        """Begin a turn that a framework reports."""
        turn = self._begin(request)
        with self._lock:
            unfinished = [earlier for earlier in self._reported_turns if not earlier.outcome.done()]
            self._reported_turns = [*unfinished, turn]
        return turn

    def begin_or_join(self, request: Request) -> tuple[PrefetchTurn, bool]:
        """Return the turn for a request that is seen on the wire, and whether the turn is new.

        It is not new if a framework has already reported it.
        """
        answered = _answered(request)
        with self._lock:
            for turn in self._reported_turns:
                if not turn.outcome.done() and _answered(turn.request) == answered:
                    self._reported_turns.remove(turn)
                    return turn, False
        return self._begin(request), True

    def is_read(self, name: str) -> bool:
        return name in self.tools and bool(self.tools[name].read_only)

    def close(self) -> None:
        # A run may rightly ask no model, as when it resumes only to run a tool, so the agent's other runs count too.
        if not self.run.closed and self.span.label not in self.background.observed_agents:
            self.background.prefetcher.count(PrefetchMissReason.NOT_WRAPPED)
        self.run.close()
        if self.lookahead:
            self.lookahead.close()
        for turn in self._turns:
            turn.end(finished=False)
        self.span.end()

    async def aclose(self) -> None:
        """Close the run, and let the model calls that it drops hang up before the caller closes its client or loop."""
        self.close()
        if not self.ahead_tasks:
            return
        await asyncio.sleep(0)  # their cancellation has only been scheduled
        loop = asyncio.get_running_loop()
        dropped = [task for task in self.ahead_tasks.copy() if task.get_loop() is loop and task.cancelling()]
        if dropped:
            await asyncio.wait(dropped, timeout=_HANG_UP_SECONDS)

    def _begin(self, request: Request) -> PrefetchTurn:
        self._note_observed()
        pauses = _graph_pauses()
        agent_tools = self._agent_tools(request, pauses)
        call_context = _call_context(pauses)
        span = self.span.child("step", timeline=secrets.token_hex(8))
        span.details["model"] = request.model
        request = replace(request, messages=self._whole_history(request), caller=self._caller, span=span)
        turn = self.background.prefetcher.begin(self.run, request, agent_tools, call_context, _current_requester())
        turn.outcome.add_done_callback(lambda _: span.end())
        turn.outcome.add_done_callback(lambda _: self.background.prefetcher.count_calls(turn))
        if self.lookahead and pauses and any(map(pauses.holds_next_turn, agent_tools.starters)):
            turn.pauses_before_next = True
        with self._lock:
            unfinished = [earlier for earlier in self._turns[:-1] if not earlier.outcome.done()]
            self._turns = [*unfinished, *self._turns[-1:], turn]
        return turn

    def _note_observed(self) -> None:
        """Record that this agent's model requests are seen, and so are those of the agents around it."""
        self.background.observed_agents.add(self.span.label)
        if self._outer:
            self._outer._note_observed()

    def _agent_tools(self, request: Request, pauses: "GraphPauses | None") -> AgentTools:
        offered = {tool.qualified_name for tool in request.tools if isinstance(tool, Tool)}
        reads = {name: tool for name, tool in dict(self.tools).items() if tool.read_only}
        obstacles = {} if reads else dict.fromkeys(offered, PrefetchMissReason.NO_READS)
        starters = {}
        for name, tool in reads.items():
            if pauses and name in offered:
                tool = pauses.own_version(tool)
                if pauses.holds(tool, self.outer_graphs):
                    tool = tool.held_by_interrupt()
            if tool.starter and name in offered:
                starters[name] = tool.starter
            else:
                obstacles[name] = tool.obstacle
        return AgentTools(lambda call: call.qualified_name in reads, starters, obstacles)

    def _whole_history(self, request: Request) -> tuple[Message, ...]:
        """Return the request's messages, after the earlier ones if it leaves those out.

        Where the provider keeps the conversation, a request holds only the results of the last calls.
        """
        if not self._turns:
            return request.messages
        last = self._turns[-1]
        calls = last.outcome.result() if last.outcome.done() else None
        if calls and not last_calls(request.messages) and calls[0].id in _answered(request):
            new = (message for message in request.messages if message.role != "system")
            return (*last.request.messages, Message("assistant", tuple(calls)), *new)
        return request.messages


def _graph_pauses() -> "GraphPauses | None":
    if "langgraph.pregel" not in sys.modules:
        return None
    from agentspec.adapters.frameworks.langgraph_pauses import GraphPauses

    return GraphPauses()


def _call_context(pauses: "GraphPauses | None") -> ToolCallContext:
    if "langchain_core" not in sys.modules:
        return ToolCallContext.here()
    from agentspec.adapters.frameworks.langchain_context import guess_context

    # An async graph calls a sync node on a thread, but still awaits its tools on the event loop.
    graph_loop = pauses.nodes[0].event_loop if pauses and pauses.nodes else None
    return guess_context(running_loop() or graph_loop)


def _answered(request: Request) -> set[str]:
    """Return the ids of the calls whose results have come since the model last spoke."""
    answered: set[str] = set()
    for message in request.messages:
        if message.role == "assistant":
            answered.clear()
        answered.update(part.call_id for part in message.parts if isinstance(part, ToolResult))
    return answered


def _current_requester() -> Hashable:
    """Return the current task, or outside an event loop the current thread."""
    with suppress(RuntimeError):
        return asyncio.current_task()
    return threading.current_thread()
