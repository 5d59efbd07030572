"""The response cascade: a router sorts each ask, and the weak model's answer is used as it is or once verified."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from agentspec.config import CascadeSettings
from agentspec.core.backend import Backend
from agentspec.core.events import Event
from agentspec.core.request import EmbeddingRequest, Request
from agentspec.policies.actions import may_be_action, may_want_action
from agentspec.policies.draft import Draft
from agentspec.policies.router import CascadeRouter
from agentspec.policies.rules import Plan, Route
from agentspec.policies.speculation import Speculation
from agentspec.policies.window import ReviewWindow


class CascadeRules:
    rejected_path = "enhanced"

    def __init__(self, settings: CascadeSettings) -> None:
        self._router = CascadeRouter(settings)

    def plan(self, request: Request, window: ReviewWindow) -> Plan | None:
        lane = "strong" if request.tools else self._router.lane(request.messages)
        if lane == "skip" and may_want_action(request):
            lane = "verify"
        return None if lane == "strong" else Plan(lane, may_go_unreviewed=lane == "skip")

    def route(self, request: Request, plan: Plan, draft: Draft) -> Route:
        if not plan.may_go_unreviewed:
            return Route(plan.kind)
        if may_be_action(draft.text, request):
            return Route("verify")
        return Route(plan.kind, unreviewed_path="skipped")


class WithToolTurns:
    """A cascade whose turns with tools go to another entry."""

    def __init__(self, cascade: Speculation, tool_turns: Backend) -> None:
        self._cascade = cascade
        self._tool_turns = tool_turns

    async def stream(self, request: Request) -> AsyncGenerator[Event]:
        async with aclosing((self._tool_turns if request.tools else self._cascade).stream(request)) as events:
            async for event in events:
                yield event

    async def count_tokens(self, request: Request) -> int | None:
        return await self._cascade.count_tokens(request)

    async def embed(self, request: EmbeddingRequest) -> bytes | None:
        return await self._cascade.embed(request)

    async def aclose(self) -> None:
        await self._cascade.aclose()
