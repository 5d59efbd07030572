"""A weak and a strong model that follow recorded episodes, behind a Chat Completions server. They take real time."""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from agentspec.adapters.wire import chat
from agentspec.adapters.wire.chat.writer import ChatWriter
from agentspec.bench.episodes import Episode, EpisodeStep, action_of
from agentspec.config import Price
from agentspec.core.estimate import estimate_text, estimate_tokens
from agentspec.core.events import Finish, Usage
from agentspec.core.jsontext import Json, dumps, loads
from agentspec.core.messages import ReplyPart, Text, ToolCall, joined_text, new_call_id
from agentspec.core.reply import fold, whole_part
from agentspec.core.request import Request
from agentspec.telemetry.prices import cost_at


@dataclass(frozen=True, slots=True)
class SimulatedModelProfile:
    first_token_seconds: float
    tokens_per_second: float
    price: Price


PROFILES = {
    "strong": SimulatedModelProfile(0.5, 50, Price(input=1, output=5, cache_read=0.1)),
    "weak": SimulatedModelProfile(0.1, 250, Price(input=0.1, output=0.5, cache_read=0.01)),
}

# A change to one of these misses a provider's cache.
_IN_THE_PREFIX = ("model", "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "response_format")
_REVIEW = re.compile(r"^(?P<draft>\{.*\})\n.*\bOK-(?P<code>\d+)", re.MULTILINE)


@dataclass(slots=True)
class SimulatedRequest:
    """One request by an agent. Its number is the request's `seed`, by which the models know what is right."""

    episode: Episode
    right: EpisodeStep
    dice: random.Random
    drafted: EpisodeStep | None = None
    endorsed: bool = False
    """The strong model has written or accepted the right step."""
    cost: float = 0


@asynccontextmanager
async def answering(handler: Callable[[web.Request], Awaitable[web.Response]]) -> AsyncIterator[str]:
    """A Chat Completions server on loopback. Gives its address."""
    app = web.Application(client_max_size=2**27)
    app.router.add_post("/v1/chat/completions", handler)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class SimulatedUpstream:
    def __init__(self, episodes: list[Episode], agreement: float, verdict_tokens: int) -> None:
        self.asks: list[SimulatedRequest] = []
        self._agreement = agreement
        self._verdict_tokens = verdict_tokens
        self._steps = [step for episode in episodes for step in episode.steps]
        self._cached: set[int] = set()

    async def answer(self, http: web.Request) -> web.Response:
        clock = asyncio.get_running_loop().time
        began = clock()
        request = chat.CODEC.read_request(body := loads(await http.read()))
        ask = self.asks[body["seed"]]
        profile = PROFILES[request.model]
        parts, written = self._weak(ask) if request.model == "weak" else self._strong(ask, request)
        usage = Usage(estimate_tokens(request), written, self._cache_hit(request, body))
        ask.cost += cost_at(profile.price, usage)
        finish = Finish("tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop", usage)
        answer = dumps(ChatWriter(request).whole(fold([*(one for part in parts for one in whole_part(part)), finish])))
        await asyncio.sleep(began + profile.first_token_seconds + written / profile.tokens_per_second - clock())
        return web.Response(body=answer, content_type="application/json")

    def _weak(self, ask: SimulatedRequest) -> tuple[list[ReplyPart], int]:
        """A wrong draft is any other recorded step: so a read, a write or an answer, whichever was wanted."""
        ask.drafted = ask.right
        if ask.dice.random() >= self._agreement:
            others = (ask.dice.choice(self._steps) for _ in range(1000))
            made_up = EpisodeStep({"role": "assistant", "content": "A wrong answer."}, [])
            ask.drafted = next((step for step in others if step.action != ask.right.action), made_up)
        return _written(ask.drafted)

    def _strong(self, ask: SimulatedRequest, request: Request) -> tuple[list[ReplyPart], int]:
        """As a judge it is never wrong."""
        parts, written = _written(ask.right)
        ask.endorsed = True
        if ask.drafted is None or (review := _REVIEW.search(joined_text(request.messages[-1].parts))) is None:
            return parts, written
        draft = loads(review["draft"])
        calls = [
            {"name": name, "arguments": dumps(given)} for one in draft.get("calls", ()) for name, given in one.items()
        ]
        if action_of(draft.get("text"), calls) == ask.right.action:
            return [Text(f"OK-{review['code']}")], self._verdict_tokens
        return [Text(f"NO-{review['code']}\n"), *parts], self._verdict_tokens + written

    def _cache_hit(self, request: Request, body: Json) -> int:
        """The longest run of messages that this model has been sent before, under the same settings."""
        prefix = hash(dumps([body.get(name) for name in _IN_THE_PREFIX]))
        known = 0
        for length, message in enumerate(request.messages, 1):
            prefix = hash((prefix, message.role, repr(message.parts)))
            known = length if prefix in self._cached else known
            self._cached.add(prefix)
        return estimate_tokens(Request("", request.messages[:known], tools=request.tools)) if known else 0


def _written(step: EpisodeStep) -> tuple[list[ReplyPart], int]:
    text = step.reply.get("content") or ""
    calls = [ToolCall(new_call_id(), call["name"], call["arguments"]) for call in step.calls]
    tokens = estimate_text(text + "".join(call.name + call.arguments for call in calls))
    return [*([Text(text)] if text else []), *calls], tokens
