"""Measures the first token after a tool's result, with idle work and without it."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from statistics import median

from agentspec.adapters.backends.local.backend import LocalBackend
from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.bench.engine.context import EngineBenchContext
from agentspec.bench.engine.rows import BenchResultRow, faster
from agentspec.core.events import text_of
from agentspec.core.messages import Message, Reasoning, ReplyPart, Text, ToolCall, ToolResult
from agentspec.core.reply import collect
from agentspec.core.request import Request, SamplingSettings, Tool, ToolChoice

_TOOL_SECONDS = 1
_THINKING_TOKENS = 32
_CALL_TOKENS = 160
_COMPARED_TOKENS = 6
_CITIES = ("Lisbon", "Nairobi", "Osaka")
_WEATHER = Tool(
    "get_weather",
    "Returns the forecast for a city.",
    {
        "type": "object",
        "properties": {"city": {"enum": list(_CITIES)}, "day": {"enum": ["today", "tomorrow"]}},
        "required": ["city", "day"],
    },
)


class _NoCallError(Exception):
    """The model did not finish a tool call."""


@dataclass(frozen=True, slots=True)
class _TimedTurn:
    seconds: float
    computed: int
    """The prompt's tokens that were not cached."""
    reasoning_tokens: int
    texts: tuple[str, ...]


def idle_time(context: EngineBenchContext, loader: LocalModelLoader) -> Iterator[BenchResultRow]:
    try:
        yield from asyncio.run(_measure(context, loader))
    except _NoCallError:
        yield BenchResultRow("First token after a tool", f"needs a call within {_CALL_TOKENS} tokens", "", "", "")


async def _measure(context: EngineBenchContext, loader: LocalModelLoader) -> list[BenchResultRow]:
    planned = context.planned
    turned_off = replace(planned, settings=planned.settings.model_copy(update={"idle_prefill": False}))
    clients = {"no thinking": False}
    if context.prompt_builder.can_think:
        clients = {"reasoning dropped": False, "reasoning sent back": True}
    cities = _CITIES[:1] if context.quick else _CITIES
    async with aclosing(loader.load(planned)) as on, aclosing(loader.load(turned_off)) as off:
        rows = []
        for name, keeps_reasoning in clients.items():
            turns: dict[str, list[_TimedTurn]] = {"on": [], "off": []}
            sides = [("on", on), ("off", off)]
            for city in cities:
                for side, backend in sides:
                    # Each side is a caller of its own, or one would restore the other's KV from disk.
                    request = _question(city, side, context.prompt_builder.can_think, keeps_reasoning)
                    turns[side].append(await _timed_turn(backend, request, city, keeps_reasoning))
                sides.reverse()
            rows.append(_row(f"First token after a {_TOOL_SECONDS} s tool, {name}", turns["on"], turns["off"]))
        return rows


def _question(city: str, caller: str, thinks: bool, keeps_reasoning: bool) -> Request:
    greeting: tuple[ReplyPart, ...] = (Text("Hello! How can I help?"),)
    if keeps_reasoning:
        greeting = (Reasoning("The user greets me."), *greeting)
    messages = (
        Message("system", (Text("You help travellers."),)),
        Message("user", (Text("Hello."),)),
        Message("assistant", greeting),
        Message("user", (Text(f"Will I need an umbrella in {city} tomorrow?"),)),
    )
    request = Request("m", messages, caller, tools=(_WEATHER,), sampling=SamplingSettings(temperature=0))
    if thinks:
        return replace(request, reasoning_effort="medium", reasoning_budget=_THINKING_TOKENS)
    return request


async def _timed_turn(backend: LocalBackend, request: Request, city: str, keeps_reasoning: bool) -> _TimedTurn:
    """Have the model call the tool, wait as the tool would, and time the first token after its result."""
    forced = replace(request, tool_choice=ToolChoice("required", _WEATHER.name), max_tokens=_CALL_TOKENS)
    reply = await collect(backend.stream(forced))
    call = reply.parts[-1] if reply.parts else None
    if reply.cut_off or not isinstance(call, ToolCall):
        raise _NoCallError
    await asyncio.sleep(_TOOL_SECONDS)

    sent_back = tuple(part for part in reply.parts if keeps_reasoning or not isinstance(part, Reasoning))
    forecast = json.dumps({"city": city, "sky": "showers", "high_celsius": 19, "chance_of_rain": 0.7})
    result = Message("tool", (ToolResult(call.id, (Text(forecast),)),))
    following = replace(request, messages=(*request.messages, Message("assistant", sent_back), result))
    began = time.perf_counter()
    first = await collect(backend.stream(replace(following, max_tokens=1)))
    seconds = time.perf_counter() - began

    answer = await collect(backend.stream(replace(following, max_tokens=_COMPARED_TOKENS)))
    usage = first.finish.usage
    texts = tuple(map(text_of, reply.parts + answer.parts))
    return _TimedTurn(seconds, usage.input_tokens - usage.cached_tokens, reply.finish.usage.reasoning_tokens, texts)


def _row(measure: str, on: list[_TimedTurn], off: list[_TimedTurn]) -> BenchResultRow:
    is_same = [turn.texts for turn in on] == [turn.texts for turn in off]
    same = "the same text" if is_same else "another text"
    notes = (_computed_note(on), f"{_computed_note(off)}, {same}")
    reasoning_tokens = median(turn.reasoning_tokens for turn in on)
    if reasoning_tokens:
        measure += f" ({reasoning_tokens:.0f} tokens)"
    return faster(measure, _median_seconds(on), "no idle work", _median_seconds(off), notes)


def _median_seconds(turns: list[_TimedTurn]) -> float:
    return median(turn.seconds for turn in turns)


def _computed_note(turns: list[_TimedTurn]) -> str:
    return f", {median(turn.computed for turn in turns):.0f} tokens computed"
