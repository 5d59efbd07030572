"""One request of a client, and what a server sends back before its result."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from mcp import MCPError, types

from agentspec.adapters.frameworks.mcp.meta import is_at_least
from agentspec.core.jsontext import Json

_MAX_BACKLOG = 1000
_CAPABILITY_FOR = {"sampling/createMessage": "sampling", "elicitation/create": "elicitation", "roots/list": "roots"}


@dataclass(frozen=True, slots=True)
class McpNotification:
    method: str
    params: Json


@dataclass(frozen=True, slots=True)
class McpInputRequest:
    """A server's request to the client: sampling, elicitation or roots."""

    method: str
    params: Json
    answer: asyncio.Future[Json]


@dataclass(eq=False)
class McpRequestChannel:
    """Queues the notifications and input requests that a server sends during one client request."""

    meta: Json
    """The request's `_meta`. For a client with a session, the envelope is filled in from its handshake."""
    client: Hashable = None
    """Equal for the requests of one client. None for a guess, which no client has made."""
    log_threshold: str | None = None
    notify_later: Callable[[McpNotification], None] | None = None
    """Reaches the client after the result, if it has a session."""
    was_refused_input: bool = False
    events: asyncio.Queue[McpNotification | McpInputRequest | None] = field(default_factory=asyncio.Queue)
    """None only wakes the reader."""

    def notify(self, method: str, params: Json) -> None:
        if method == "notifications/message" and not is_at_least(params.get("level"), self.log_threshold):
            return
        if self.client is not None and self.events.qsize() < _MAX_BACKLOG:
            self.events.put_nowait(McpNotification(method, params))

    async def ask(self, method: str, params: Json) -> Json:
        """Return the client's answer to a request of the server."""
        if self.client is None:
            self.was_refused_input = True
            raise MCPError(types.INVALID_REQUEST, "This call was started early, so there is no client to ask.")
        if method not in _CAPABILITY_FOR:
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found", method)
        if _CAPABILITY_FOR[method] not in self.meta.get(types.CLIENT_CAPABILITIES_META_KEY, {}):
            raise MCPError(types.INVALID_REQUEST, f"The client does not support {_CAPABILITY_FOR[method]}.")
        request = McpInputRequest(method, params, asyncio.get_running_loop().create_future())
        self.events.put_nowait(request)
        return await request.answer
