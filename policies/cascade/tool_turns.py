"""A cascade whose turns with tools go to another entry."""

from collections.abc import AsyncGenerator

from agentspec.core.backend import Backend
from agentspec.core.events import Event
from agentspec.core.request import Request
from agentspec.policies.base import Policy


class CascadeWithToolTurns(Policy):
    def __init__(self, cascade: Backend, tool_turns: Backend) -> None:
        super().__init__(cascade)
        self._cascade = cascade
        self._tool_turns = tool_turns

    def stream(self, request: Request) -> AsyncGenerator[Event]:
        backend = self._tool_turns if request.tools else self._cascade
        return backend.stream(request)

    async def aclose(self) -> None:
        await self._cascade.aclose()
