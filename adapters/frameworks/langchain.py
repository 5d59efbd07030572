"""Middleware for LangChain's `create_agent`."""

import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    LLMToolEmulator,
    ModelRequest,
    ModelResponse,
    ToolCallLimitMiddleware,
    ToolCallRequest,
)
from langchain_core.tools import BaseTool

from agentspec.adapters.frameworks.background_loop import BackgroundLoopHandle, ConfigSource
from agentspec.adapters.frameworks.clients import tap
from agentspec.adapters.frameworks.functions import writing
from agentspec.adapters.frameworks.langchain_models import watching
from agentspec.adapters.frameworks.session import AgentSession
from agentspec.adapters.frameworks.tools import describe, names_in, warn_of_misspellings

log = logging.getLogger(__name__)

_MAX_OPEN_RUNS = 256


class Prefetch(AgentMiddleware[Any, Any]):
    """Starts read-only tools before the model asks: `create_agent(..., middleware=[Prefetch(read_only=["get_*"])])`."""

    def __init__(self, read_only: Iterable[str] = (), *, config: ConfigSource = None) -> None:
        self._read_only = names_in(read_only)
        self._address = BackgroundLoopHandle(config)
        self._sessions: dict[object, AgentSession] = {}
        self._lock = threading.Lock()
        self._siblings: list[object] | None = None
        self._pauses = False

    @property
    def name(self) -> str:
        """`create_agent` asks for this, which is the one chance to see which other middleware guards a tool."""
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "create_agent":
            frame = frame.f_back
        if frame and isinstance(siblings := frame.f_locals.get("middleware"), Sequence):
            self._siblings = list({id(one): one for one in (*(self._siblings or ()), *siblings)}.values())
            self._pauses |= any(map(frame.f_locals.get, ("interrupt_before", "interrupt_after")))
        return "agentspec.Prefetch"

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], ModelResponse[Any]]) -> Any:
        with self._asking(request) as go_on_after:
            return go_on_after(handler(request))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[Any]]) -> Any:
        with self._asking(request) as go_on_after:
            return go_on_after(await handler(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Any]) -> Any:
        with self._calling(request):
            return handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        with self._calling(request):
            return await handler(request)

    @contextmanager
    def _asking(self, request: ModelRequest[Any]) -> Iterator[Callable[[Any], Any]]:
        """The run ends with an error or with a reply that calls nothing. Hooks for its end would add graph nodes."""
        if (invocation := _invocation_of(request.runtime)) is None or self._siblings is None:
            log.warning("Prefetch does not know this version of LangChain, so no tool starts early.")
            yield lambda response: response
            return
        session = self._session_of(invocation)
        for known in (describe(one, self._read_only) for one in request.tools if isinstance(one, BaseTool)):
            guarded = self._pauses or any(_guards(sibling, known.name) for sibling in self._siblings)
            session.tools[known.name] = replace(known, starter=None) if guarded else known
        warn_of_misspellings(self._read_only, session.tools)
        tap(request.model)
        goes_on = False

        def go_on_after(response: Any) -> Any:
            nonlocal goes_on
            # Structured output is a call too, but comes with its result.
            goes_on = any(getattr(last, "tool_calls", None) for last in getattr(response, "result", ())[-1:])
            return response

        try:
            with session.entered(), watching(session):
                yield go_on_after
        finally:
            if not goes_on:
                with self._lock:
                    self._sessions.pop(invocation, None)
                session.close()

    def _session_of(self, invocation: object) -> AgentSession:
        """A run that is paused or ends in a tool gives no sign, so the longest idle make room."""
        with self._lock:
            if (session := self._sessions.pop(invocation, None)) is None:
                session = AgentSession(self._address.home)
                session.run.sees_every_call()
            self._sessions[invocation] = session
            if len(self._sessions) > _MAX_OPEN_RUNS:
                self._sessions.pop(next(iter(self._sessions))).close()
            return session

    @contextmanager
    def _calling(self, request: ToolCallRequest) -> Iterator[None]:
        invocation = _invocation_of(request.runtime)
        with ExitStack() as scopes:
            if invocation is not None and (session := self._sessions.get(invocation)):
                scopes.enter_context(session.entered())
            if request.tool is None or not describe(request.tool, self._read_only).read_only:
                scopes.enter_context(writing(request.tool_call["name"]))
            yield


def _invocation_of(runtime: object) -> object | None:
    """LangGraph makes a new stream writer for each invocation, and nothing else that names one."""
    writer = getattr(runtime, "stream_writer", None)
    return writer if "<locals>" in getattr(writer, "__qualname__", "") else None


def _guards(middleware: object, tool: str) -> bool:
    """Whether it may keep the tool from running: for a person's approval or a model's, to ration or to emulate it."""
    if isinstance(middleware, LLMToolEmulator):
        return middleware.emulate_all or tool in middleware.tools_to_emulate
    if isinstance(middleware, ToolCallLimitMiddleware):
        return middleware.tool_name == tool or 0 in (middleware.run_limit, middleware.thread_limit)
    classified = getattr(getattr(middleware, "config", None), "tools", None) or ()
    return tool in (getattr(middleware, "interrupt_on", None) or ()) or any(
        getattr(one, "name", one) == tool for one in classified
    )
