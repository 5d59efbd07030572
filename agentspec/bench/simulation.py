"""Simulates a weak and a strong model behind a Chat Completions server.

They follow recorded episodes, and take real time to answer.
"""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from agentspec.adapters.wire import chat
from agentspec.adapters.wire.chat.writer import ChatReplyWriter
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
_CACHE_KEY_FIELDS = ("model", "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "response_format")
_REVIEW = re.compile(r"^(?P<draft>\{.*\})\n.*\bOK-(?P<code>\d+)", re.MULTILINE)


@dataclass(slots=True)
class SimulatedTurnState:
    """One request by an agent.

    Its index is sent as the request's `seed`, by which the models look up the right step.
    """

    episode: Episode
    expected: EpisodeStep
    rng: random.Random
    drafted: EpisodeStep | None = None
    endorsed: bool = False
    """The strong model has written or accepted the right step."""
    cost: float = 0


@asynccontextmanager
async def answering(handler: Callable[[web.Request], Awaitable[web.Response]]) -> AsyncIterator[str]:
    """Run a Chat Completions server on loopback, and yield its address."""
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
        self.requests: list[SimulatedTurnState] = []
        self._agreement = agreement
        self._verdict_tokens = verdict_tokens
        self._steps = [step for episode in episodes for step in episode.steps]
        self._cached: set[int] = set()

    async def answer(self, http: web.Request) -> web.Response:
        clock = asyncio.get_running_loop().time
        began = clock()
        body = loads(await http.read())
        request = chat.CODEC.read_request(body)
        simulated = self.requests[body["seed"]]
        profile = PROFILES[request.model]
        if request.model == "weak":
            parts, output_tokens = self._weak_reply(simulated)
        else:
            parts, output_tokens = self._strong_reply(simulated, request)
        usage = Usage(estimate_tokens(request), output_tokens, self._cached_tokens(request, body))
        simulated.cost += cost_at(profile.price, usage)
        finish = Finish("tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop", usage)
        events = [event for part in parts for event in whole_part(part)]
        answer = dumps(ChatReplyWriter(request).whole(fold([*events, finish])))
        await asyncio.sleep(began + profile.first_token_seconds + output_tokens / profile.tokens_per_second - clock())
        return web.Response(body=answer, content_type="application/json")

    def _weak_reply(self, simulated: SimulatedTurnState) -> tuple[list[ReplyPart], int]:
        """Draft the right step at the rate of agreement, and otherwise a wrong one.

        A wrong draft is any other recorded step, so it can be a read, a write or an answer, whichever was wanted.
        """
        simulated.drafted = simulated.expected
        if simulated.rng.random() >= self._agreement:
            others = (simulated.rng.choice(self._steps) for _ in range(1000))
            made_up = EpisodeStep({"role": "assistant", "content": "A wrong answer."}, [])
            simulated.drafted = next((step for step in others if step.action != simulated.expected.action), made_up)
        return _parts_and_tokens(simulated.drafted)

    def _strong_reply(self, simulated: SimulatedTurnState, request: Request) -> tuple[list[ReplyPart], int]:
        """Write the right step, or judge a draft. As a judge it is never wrong."""
        parts, output_tokens = _parts_and_tokens(simulated.expected)
        simulated.endorsed = True
        if simulated.drafted is None:
            return parts, output_tokens
        review = _REVIEW.search(joined_text(request.messages[-1].parts))
        if review is None:
            return parts, output_tokens
        draft = loads(review["draft"])
        calls = [
            {"name": name, "arguments": dumps(arguments)}
            for call in draft.get("calls", ())
            for name, arguments in call.items()
        ]
        if action_of(draft.get("text"), calls) == simulated.expected.action:
            return [Text(f"OK-{review['code']}")], self._verdict_tokens
        return [Text(f"NO-{review['code']}\n"), *parts], self._verdict_tokens + output_tokens

    def _cached_tokens(self, request: Request, body: Json) -> int:
        """Count the tokens in the longest run of messages that this model was sent before, with the same settings."""
        prefix = hash(dumps([body.get(name) for name in _CACHE_KEY_FIELDS]))
        cached_messages = 0
        for length, message in enumerate(request.messages, 1):
            prefix = hash((prefix, message.role, repr(message.parts)))
            if prefix in self._cached:
                cached_messages = length
            self._cached.add(prefix)
        if not cached_messages:
            return 0
        return estimate_tokens(Request("", request.messages[:cached_messages], tools=request.tools))


def _parts_and_tokens(step: EpisodeStep) -> tuple[list[ReplyPart], int]:
    text = step.reply.get("content") or ""
    calls = [ToolCall(new_call_id(), call["name"], call["arguments"]) for call in step.calls]
    tokens = estimate_text(text + "".join(call.name + call.arguments for call in calls))
    parts: list[ReplyPart] = [Text(text)] if text else []
    return [*parts, *calls], tokens
