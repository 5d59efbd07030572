"""The interface that the server needs from the MCP gateway, which is an optional extra."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from starlette.types import Receive, Scope, Send

from agentspec.core.backend import Backend
from agentspec.core.events import Event
from agentspec.core.jsontext import Json
from agentspec.core.request import Request


class McpGatewayInterface(Protocol):
    def running(self) -> AbstractAsyncContextManager[None]: ...
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...
    def watched(self, backend: Backend, request: Request) -> AsyncGenerator[Event]: ...

    def status(self) -> Json:
        """Return the state of each server, and what is wrong with it."""

    def end_streams(self) -> None:
        """End the streams of change notifications, which would hold up a shutdown for ever."""
