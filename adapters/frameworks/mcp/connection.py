"""One open connection to a server. Messages pass as plain JSON, so that nothing in them is lost."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions, as_request_id
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp.shared.subscriptions import LISTEN_STREAM_METHODS, SUBSCRIPTION_ID_META_KEY
from pydantic import ValidationError

from agentspec.adapters.frameworks.mcp.exchange import McpNotification, McpRequestChannel
from agentspec.adapters.frameworks.mcp.handshake import McpHandshakeResult, enveloped, negotiate
from agentspec.adapters.frameworks.mcp.meta import is_at_least, without_envelope
from agentspec.adapters.frameworks.mcp.open_calls import OpenMcpCallTracker
from agentspec.adapters.frameworks.mcp.versions import created_task, is_modern
from agentspec.config import McpServerSettings
from agentspec.core.jsontext import Json

log = logging.getLogger(__name__)

OnNotification = Callable[[McpNotification], None]

_FIRST_ID = 100
"""The dispatcher numbers the handshake's requests itself."""
_SET_LEVEL_SECONDS = 2
_MAX_FOLLOWERS = 1000


@dataclass(frozen=True, slots=True)
class _AwaitedMcpReply:
    waiting: anyio.CancelScope
    exchange: McpRequestChannel | None
    on_stream: OnNotification | None


class McpConnection:
    profile: McpHandshakeResult

    def __init__(
        self, name: str, streams: tuple[Any, Any], on_change: OnNotification, list_roots: Callable[[], Awaitable[Json]]
    ) -> None:
        """Wrap the streams of a connection.

        `on_change` is told of changed lists and resources. `list_roots` answers when no call is open.
        """
        self.closed = asyncio.Event()
        self._name = name
        self._on_change = on_change
        self._list_roots = list_roots
        self._dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(
            *streams, on_stream_exception=self._on_invalid_line
        )
        self._ids = count(_FIRST_ID)
        self._requests: dict[object, _AwaitedMcpReply] = {}
        self._calls = OpenMcpCallTracker()
        self._followers: deque[tuple[object, OnNotification]] = deque(maxlen=_MAX_FOLLOWERS)
        """Whom to tell, after the call, that an elicitation or a task of this id has moved on."""
        self._log_level: str | None = None
        self._has_warned_of_invalid_line = False

    @property
    def is_modern(self) -> bool:
        return is_modern(self.profile.version)

    async def read(self, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        """Handle the server's messages until it closes the connection."""
        try:
            await self._dispatcher.run(self._on_request, self._on_notification, task_status=task_status)
        finally:
            self.closed.set()

    async def negotiate(self, settings: McpServerSettings, *, probe: bool) -> None:
        self.profile = await negotiate(self._dispatcher, settings, probe=probe)

    async def request(
        self,
        method: str,
        params: Json,
        exchange: McpRequestChannel | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        on_stream: OnNotification | None = None,
    ) -> Json:
        """Send a request once, since it may be a write. Cancelling this cancels it at the server."""
        request_id = next(self._ids)
        meta = dict(params.get("_meta") or {})
        # Two clients may choose the same token.
        if meta.pop("progressToken", None) is not None and exchange:
            meta["progressToken"] = request_id
        options = CallOptions(request_id=request_id, headers=self._headers(method, params, headers or {}))
        if self.is_modern:
            meta = enveloped(meta, self.profile.version)
            if exchange and exchange.log_threshold:
                meta[types.LOG_LEVEL_META_KEY] = exchange.log_threshold
        else:
            await self._lower_log_level(meta.get(types.LOG_LEVEL_META_KEY))
            meta = without_envelope(meta)

        request = _AwaitedMcpReply(anyio.CancelScope(), exchange, on_stream)
        self._requests[request_id] = request
        open_call = self._calls.opened(exchange) if exchange else nullcontext()
        try:
            with open_call, request.waiting:
                result = await self._dispatcher.send_raw_request(method, params | {"_meta": meta}, options)
                self._follow(created_task(params, result), exchange)
                return result
        except MCPError as error:
            self._note_error(error, exchange)
            raise
        finally:
            del self._requests[request_id]
        raise MCPError(types.INTERNAL_ERROR, f"The MCP server {self._name!r} gave an answer that is not JSON-RPC.")

    async def notify(self, method: str) -> None:
        await self._dispatcher.notify(method, None)

    def _headers(self, method: str, params: Json, extra: Mapping[str, str]) -> dict[str, str]:
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: self.profile.version}
        if self.is_modern:
            headers |= {**extra, inbound.MCP_METHOD_HEADER: method}
            if method in inbound.NAME_BEARING_METHODS:
                name = params[inbound.NAME_BEARING_METHODS[method]]
                headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
        return headers

    async def _lower_log_level(self, level: str | None) -> None:
        """Keep the server at the most verbose level that any client has asked for."""
        if level is None or "logging" not in self.profile.capabilities or is_at_least(level, self._log_level):
            return
        self._log_level = level
        with suppress(MCPError), anyio.move_on_after(_SET_LEVEL_SECONDS):
            await self.request("logging/setLevel", {"level": level})

    def _note_error(self, error: MCPError, exchange: McpRequestChannel | None) -> None:
        ended = isinstance(error, ConnectionClosedError) and error.message == "Connection closed"
        if ended or isinstance(error, SessionNotFoundError):
            self.closed.set()
        match error.data:
            case {"elicitations": list(elicitations)}:
                for elicitation in elicitations:
                    if isinstance(elicitation, dict):
                        self._follow(elicitation.get("elicitationId"), exchange)

    def _follow(self, followed_id: object, exchange: McpRequestChannel | None) -> None:
        if followed_id is not None and exchange and exchange.notify_later:
            self._followers.append((followed_id, exchange.notify_later))

    async def _on_request(self, context: object, method: str, params: Mapping[str, Any] | None) -> Json:
        if method == "ping":
            return {}
        if method == "roots/list" and not self._calls:
            return await self._list_roots()
        self._follow((params or {}).get("elicitationId"), self._calls.addressee())
        return await self._calls.ask(method, dict(params or {}))

    async def _on_notification(self, context: object, method: str, raw_params: Mapping[str, Any] | None) -> None:
        """Pass a notification on. This never waits, so that it stays ahead of the result that follows it."""
        params = dict(raw_params or {})
        match method, params:
            case "notifications/cancelled", _:
                pass  # the dispatcher has applied it
            case "notifications/progress", {"progressToken": token}:
                request = self._request_with(token)
                if request and request.exchange and "progressToken" in request.exchange.meta:
                    request.exchange.notify(method, params | {"progressToken": request.exchange.meta["progressToken"]})
            case "notifications/elicitation/complete" | "notifications/tasks/status", _:
                followed_id = params.get("elicitationId", params.get("taskId"))
                clients = {notify for known, notify in self._followers if known == followed_id}
                if len(clients) == 1:
                    clients.pop()(McpNotification(method, params))
            case _, {"_meta": dict(meta)} if SUBSCRIPTION_ID_META_KEY in meta:
                request = self._request_with(meta.pop(SUBSCRIPTION_ID_META_KEY))
                if request and request.on_stream:
                    request.on_stream(McpNotification(method, params))
            case _ if method in LISTEN_STREAM_METHODS:
                self._on_change(McpNotification(method, params))
            case _:
                self._pass_to_open_call(method, params)

    def _pass_to_open_call(self, method: str, params: Json) -> None:
        exchange = self._calls.addressee()
        if exchange:
            exchange.notify(method, params)
        elif method == "notifications/message" and is_at_least(params.get("level"), "warning"):
            log.warning("The MCP server %r logged: %.300r", self._name, params.get("data"))

    async def _on_invalid_line(self, error: Exception) -> None:
        """Skip a line that is not a message. If it was meant as an answer, its request fails instead of hanging."""
        lines: list[object] = [error]
        if isinstance(error, ValidationError):
            lines = [detail["input"] for detail in error.errors()]
        if not self._has_warned_of_invalid_line:
            self._has_warned_of_invalid_line = True
            log.warning("The MCP server %r wrote something that is not JSON-RPC: %.200r", self._name, lines[0])
        for line in lines:
            if isinstance(line, dict) and "method" not in line:
                request = self._request_with(line.get("id"))
                if request:
                    request.waiting.cancel()

    def _request_with(self, request_id: object) -> _AwaitedMcpReply | None:
        """Return the pending request with this id. Some servers send a number back as a string."""
        if isinstance(request_id, str) and request_id.isdecimal():
            request_id = int(request_id)
        return self._requests.get(as_request_id(request_id))
