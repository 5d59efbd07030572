"""Keeps one MCP server behind the proxy connected, and reconnects whenever the connection is lost."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from agentspec.adapters.frameworks.mcp.connection import McpConnection
from agentspec.adapters.frameworks.mcp.exchange import McpNotification, McpRequestChannel
from agentspec.adapters.frameworks.mcp.transport import McpTransport
from agentspec.adapters.frameworks.mcp.versions import created_task, fault_in
from agentspec.config import McpServerSettings
from agentspec.core.jsontext import Json, dumps
from agentspec.core.messages import ToolCall

log = logging.getLogger(__name__)

BRIEF_SECONDS = 2
"""The wait for a server that is known to fail, or whose last list can stand in."""
_CONNECT_SECONDS = 60
"""A server may have to be downloaded first."""
_MIN_BACKOFF_SECONDS = 1
_MAX_BACKOFF_SECONDS = 60
_ROOTS_SECONDS = 10


class McpUpstream:
    def __init__(self, name: str, settings: McpServerSettings) -> None:
        self.name = name
        self.settings = settings
        self.problem: str | None = None
        """Why the last attempt to connect failed."""
        self.on_change: list[Callable[[McpUpstream, McpNotification], None]] = []
        self.while_connected: list[Callable[[McpUpstream, McpConnection], Coroutine[Any, Any, None]]] = []
        """Each is started with every new connection, and cancelled with it."""
        self.on_down: list[Callable[[McpUpstream], None]] = []
        self._transport = McpTransport(name, settings)
        self._rules = [rule_settings.rule for rule_settings in settings.read_only]
        self._connection: McpConnection | None = None
        self._attempt_ended = asyncio.Event()
        self._attempt_began = time.monotonic()
        self._wanted = asyncio.Event()
        self._is_backing_off = False
        self._failed_at = -math.inf
        self._list_roots: Callable[[], Awaitable[Json]] | None = None

    @property
    def connection(self) -> McpConnection | None:
        if self._connection is None or self._connection.closed.is_set():
            return None
        return self._connection

    def is_read(self, tool: Json, arguments: Json | None = None) -> bool:
        """Return whether a call only reads, or with no arguments whether every call does."""
        if self.settings.trusted and (tool.get("annotations") or {}).get("readOnlyHint") is True:
            return True
        call = ToolCall("", tool["name"], "" if arguments is None else dumps(arguments).decode())
        return any(rule.covers(call, self.settings.cwd) for rule in self._rules)

    async def request(
        self,
        method: str,
        params: Json,
        exchange: McpRequestChannel | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Json:
        connection = await self.connected()
        try:
            try:
                result = await connection.request(method, params, exchange, headers=headers)
            except SessionNotFoundError:
                # The server has restarted and turned the request away unread, so even a write may be sent again.
                connection = await self.connected()
                result = await connection.request(method, params, exchange, headers=headers)
        except ConnectionClosedError as error:
            message = f"The MCP server {self.name!r} did not answer: {self._transport.explain(error)}"
            raise MCPError(types.INTERNAL_ERROR, message) from None
        fault = fault_in(method, connection.profile.version, result)
        if fault and created_task(params, result) is None:
            raise MCPError(types.INTERNAL_ERROR, f"The MCP server {self.name!r} gave a malformed result ({fault}).")
        return result

    async def connected(self) -> McpConnection:
        """Return the connection, waiting for a server that is starting. Raises MCPError with the reason."""
        if self.problem:
            await self.settle()
        elif self.connection is None:
            self._wanted.set()
            await self._attempt_ended.wait()
        if self.connection is None:
            raise MCPError(types.INTERNAL_ERROR, f"The MCP server {self.name!r} is {self.state}")
        return self.connection

    async def settle(self) -> None:
        """Give a server that is not connected its time to connect. The time is shared by all who wait."""
        if self.connection:
            return
        self._wanted.set()
        if time.monotonic() < self._failed_at + _MIN_BACKOFF_SECONDS:
            return
        began = time.monotonic() if self._is_backing_off or self._connection else self._attempt_began
        seconds = self.settings.wait_seconds
        if self.problem:
            seconds = min(seconds, BRIEF_SECONDS)
        with anyio.move_on_after(began + seconds - time.monotonic()):
            await self._attempt_ended.wait()

    @property
    def state(self) -> str:
        if self.connection:
            return "connected"
        if self.problem:
            return f"not available: {self.problem}"
        return "starting, and has not answered yet"

    async def offer_roots(self, list_roots: Callable[[], Awaitable[Json]]) -> None:
        """Make a client's roots the ones that this server gets, if the config allows it."""
        if "roots" not in self.settings.client_features:
            return
        self._list_roots = list_roots
        if self.connection and not self.connection.is_modern:
            await self.connection.notify("notifications/roots/list_changed")

    async def run(self) -> None:
        """Keep the server connected until cancelled. The backoff between attempts grows, unless a client wants it."""
        backoff = _MIN_BACKOFF_SECONDS
        while True:
            self._attempt_began = time.monotonic()
            await self._attempt()
            if time.monotonic() - self._attempt_began > _MAX_BACKOFF_SECONDS:
                backoff = _MIN_BACKOFF_SECONDS
            self._is_backing_off = True
            with anyio.move_on_after(backoff):
                keeps_being_lost = backoff > 2 * _MIN_BACKOFF_SECONDS
                if self.problem or keeps_being_lost:
                    await asyncio.sleep(_MIN_BACKOFF_SECONDS)
                await self._wanted.wait()
            self._is_backing_off = False
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    async def _attempt(self) -> None:
        probe_choices = [False] if self.settings.handshake else [True, False]
        for probe in probe_choices:
            try:
                await self._hold(probe=probe)
            except Exception as error:
                problem = self._transport.explain(error)
                # Some older servers crash on a method that they do not know.
                crashed = isinstance(error, ExceptionGroup) and error.subgroup(ConnectionClosedError) is not None
            else:
                problem = "its connection closed"
                crashed = False
            if self._connection:
                self._connection = None
                log.warning("The MCP server %r was lost: %s", self.name, problem)
                return
            if not crashed:
                break
        self._go_down(problem)

    async def _hold(self, *, probe: bool) -> None:
        """Connect, and return when the connection closes. The SDK's streams must open and close in one task."""
        async with self._transport.streams() as streams, anyio.create_task_group() as tasks:
            connection = McpConnection(self.name, streams, self.announce, self._roots)
            await tasks.start(connection.read)
            tasks.start_soon(self._warn_if_slow, connection)
            with anyio.move_on_after(max(_CONNECT_SECONDS, self.settings.wait_seconds)) as limit:
                await connection.negotiate(self.settings, probe=probe)
            if limit.cancelled_caught:
                raise TimeoutError("it did not answer the handshake")
            if self.problem:
                log.info("The MCP server %r is available now.", self.name)
            self.problem = None
            self._connection = connection
            self._end_attempt()
            for job in self.while_connected:
                tasks.start_soon(job, self, connection)
            await connection.closed.wait()
            tasks.cancel_scope.cancel()

    def announce(self, change: McpNotification) -> None:
        for listener in self.on_change:
            listener(self, change)

    def _go_down(self, problem: str) -> None:
        previous = self.problem
        self.problem = problem
        self._failed_at = time.monotonic()
        self._end_attempt()
        if problem != previous:
            log.warning("The MCP server %r is not available: %s", self.name, problem)
        if previous is None:
            for listener in self.on_down:
                listener(self)

    def _end_attempt(self) -> None:
        self._attempt_ended.set()
        self._attempt_ended = asyncio.Event()
        self._wanted.clear()

    async def _warn_if_slow(self, connection: McpConnection) -> None:
        await asyncio.sleep(self.settings.wait_seconds)
        if self._connection is not connection and self.problem is None:
            log.warning("The MCP server %r has not answered yet. It joins the others when it does.", self.name)

    async def _roots(self) -> Json:
        if self._list_roots:
            with suppress(TimeoutError), anyio.fail_after(_ROOTS_SECONDS):
                return await self._list_roots()
        raise MCPError(types.INVALID_REQUEST, "No client has offered its roots.")
