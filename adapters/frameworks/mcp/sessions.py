"""Keeps sessions for clients that begin with `initialize`. Clients of 2026-07-28 and later have none."""

import asyncio
import re
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import anyio
from mcp.server.connection import Connection
from mcp.server.lowlevel import Server
from mcp.server.runner import serve_connection
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, StreamableHTTPServerTransport
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import DEFAULT_MAX_REQUEST_BODY_SIZE, RequestBodyLimitMiddleware
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from sse_starlette.sse import AppStatus
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from agentspec.adapters.frameworks.mcp.subscriptions import LIST_CHANGES, McpSubscriber, McpSubscriptionManager
from agentspec.adapters.wire.callers import caller_in
from agentspec.core.jsontext import Json, object_or_none

_SCOPE_KEY = "agentspec.mcp_session"
_OUR_ID = re.compile(r"[0-9a-f]{32}")
_IDLE_SECONDS = 1800
_MAX_SESSIONS = 1000
"""The limit for each caller."""


class McpSession:
    connection: Connection

    def __init__(self, session_id: str) -> None:
        self.transport = StreamableHTTPServerTransport(session_id, idle_timeout=_IDLE_SECONDS)
        self.subscriber = McpSubscriber(LIST_CHANGES.values())
        self.log_level: str | None = None
        self.started = asyncio.Event()

    async def serve(self, server: Server[Any], version: str | None) -> None:
        """Answer the client until it ends the session or has been idle for too long."""
        async with self.transport.connect() as streams, anyio.create_task_group() as tasks:
            dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(*streams, inline_methods=frozenset({"initialize"}))
            self.connection = Connection.for_loop(dispatcher, protocol_version_hint=version)
            self.connection.initialized.set()  # its handshake may have been before a restart
            self.started.set()
            tasks.start_soon(self._send_notifications)
            with self.transport.idle_scope or anyio.CancelScope():
                await serve_connection(server, dispatcher, connection=self.connection, lifespan_state={})
            tasks.cancel_scope.cancel()

    async def list_roots(self) -> Json:
        return await self.connection.send_raw_request("roots/list", None)

    async def _send_notifications(self) -> None:
        async for notification in self.subscriber:
            await self.connection.outbound.notify(notification.method, notification.params or None)


class McpSessionManager:
    """Routes each HTTP request to its session.

    Unlike the SDK's manager, this takes up a session that it does not know, so a client outlives a restart.
    """

    def __init__(
        self,
        server: Server[Any],
        subscriptions: McpSubscriptionManager,
        on_stream_opened: Callable[[McpSession], Coroutine[Any, Any, None]],
    ) -> None:
        self._server = server
        self._subscriptions = subscriptions
        self._on_stream_opened = on_stream_opened
        self._sessionless = StreamableHTTPSessionManager(server, stateless=True)
        self._by_caller: dict[str, dict[str, McpSession]] = {}
        self.app = RequestBodyLimitMiddleware(self._handle, DEFAULT_MAX_REQUEST_BODY_SIZE)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        AppStatus.enable_automatic_graceful_drain = False  # or SIGTERM would cut off the calls that are running
        async with self._sessionless.run(), anyio.create_task_group() as self._tasks:
            yield
            self._tasks.cancel_scope.cancel()

    def end_streams(self) -> None:
        for sessions in self._by_caller.values():
            for session in sessions.values():
                session.transport.close_standalone_sse_stream()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        version = request.headers.get(MCP_PROTOCOL_VERSION_HEADER)
        if version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS:
            return await self._sessionless.handle_request(scope, receive, send)
        session_id = request.headers.get(MCP_SESSION_ID_HEADER, "")
        if not session_id and request.method == "POST":
            try:
                body = await request.body()
            except ClientDisconnect:
                return None
            receive = _replaying(body, receive)
            if (object_or_none(body) or {}).get("method") == "initialize":
                session_id = uuid.uuid4().hex
        if not _OUR_ID.fullmatch(session_id):
            return await self._sessionless.handle_request(scope, receive, send)
        session = await self._session(caller_in(scope).name, session_id, version)
        scope[_SCOPE_KEY] = session
        if request.method == "GET":
            self._tasks.start_soon(self._on_stream_opened, session)
        return await session.transport.handle_request(scope, receive, send)

    async def _session(self, caller: str, session_id: str, version: str | None) -> McpSession:
        sessions = self._by_caller.setdefault(caller, {})
        session = sessions.pop(session_id, None)
        if session is None:
            session = McpSession(session_id)
            self._tasks.start_soon(self._serve, caller, session_id, session, version)
        sessions[session_id] = session
        if len(sessions) > _MAX_SESSIONS:
            await sessions.pop(next(iter(sessions))).transport.terminate()
        await session.started.wait()
        return session

    async def _serve(self, caller: str, session_id: str, session: McpSession, version: str | None) -> None:
        self._subscriptions.add(session.subscriber)
        try:
            await session.serve(self._server, version)
        finally:
            self._subscriptions.remove(session.subscriber)
            sessions = self._by_caller.get(caller, {})
            if sessions.get(session_id) is session:
                del sessions[session_id]
            if not sessions:
                self._by_caller.pop(caller, None)


def session_in(scope: Scope) -> McpSession | None:
    session: McpSession | None = scope.get(_SCOPE_KEY)
    return session


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that first gives the body that has already been read."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
