"""Turns a conversation into the plain turns that a chat template takes, fitted so that it loses none of them."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from agentspec.adapters.backends.local.formats import ToolCallFormat
from agentspec.adapters.backends.local.notations import to_json
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import Message, OpaquePart, Reasoning, ToolCall, ToolResult, joined_text, result_content
from agentspec.core.request import Tool

_INSTRUCTIONS = """\
You can call these functions:
<tools>{tools}</tools>

To call functions, reply in exactly this format, with no other text:
{example}"""
_FILLER = "..."
"""Stands in for a turn that a template insists on. Some refuse an empty one."""
_SHORT_ID = 9


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """Says what a template shows of a conversation. The rest is written into the text of turns that it does show."""

    system: bool = True
    late_system: bool = True
    """It shows a system message that comes after the first turn, in its place."""
    tools: bool = True
    calls: bool = True
    results: bool = True
    parallel_calls: bool = True
    text_with_calls: bool = True
    reasoning: bool = True
    content_as_parts: bool = False
    arguments_as_text: bool = False
    strict: bool = False
    """The user speaks first, roles alternate, and a call's id has nine characters."""


def template_tools(tools: Iterable[Tool | OpaquePart]) -> list[Json]:
    described = []
    for tool in tools:
        if not isinstance(tool, Tool):
            continue
        parameters = tool.parameters or {"type": "object", "properties": {}}
        function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
        described.append({"type": "function", "function": function})
    return described


def plain_turns(messages: Iterable[Message]) -> list[Json]:
    turns = [turn for message in messages for turn in _turns(message)]
    names: dict[str, str] = {}
    for turn in turns:
        names |= {call["id"]: call["function"]["name"] for call in turn.get("tool_calls", [])}
        if turn["role"] == "tool":
            turn["name"] = names.get(turn["tool_call_id"], "function")
    return turns


def fitted_turns(
    turns: list[Json], tools: list[Json], capabilities: TemplateCapabilities, form: ToolCallFormat
) -> list[Json]:
    """Rewrite the turns so that they use only what the template shows."""
    if tools and not capabilities.tools:
        turns = _with_instructions(turns, tools, form)
    if not capabilities.calls:
        turns = [_with_calls_as_text(turn, form) for turn in turns]
    if not capabilities.reasoning:
        turns = [_with_reasoning_as_text(turn, form) for turn in turns]
    if not capabilities.results:
        turns = [_result_as_text(turn) for turn in turns]
    if not capabilities.text_with_calls:
        turns = [piece for turn in turns for piece in _text_then_calls(turn)]
    if not capabilities.parallel_calls:
        turns = list(_one_call_a_turn(turns))
    turns = _merged(list(_with_shown_roles(turns, capabilities)), capabilities)
    if capabilities.strict:
        turns = [_with_short_ids(turn) for turn in _alternated(turns)]
    if capabilities.arguments_as_text:
        turns = [_with_arguments_as_text(turn) for turn in turns]
    if capabilities.content_as_parts:
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    return turns


def with_simple_types(schema: Any) -> Any:
    """Return tools or a schema in which each parameter has one type and a description, as many templates assume."""
    if isinstance(schema, list):
        return [with_simple_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    simple = {key: with_simple_types(value) for key, value in schema.items()}
    if simple.get("type") == "object":
        simple.setdefault("properties", {})
    if isinstance(schema.get("properties"), dict):
        simple["properties"] = {key: _simple_parameter(value) for key, value in schema["properties"].items()}
    if "items" in schema:
        simple["items"] = _simple_parameter(schema["items"])
    return simple


def _simple_parameter(schema: Any) -> Json:
    """Return a parameter's schema with one type. What that type cannot say goes into the description."""
    schema = schema if isinstance(schema, dict) else {}
    description = str(schema.get("description", ""))
    if isinstance(schema.get("type"), str):
        return dict(with_simple_types(schema | {"description": description}))
    rest = {key: value for key, value in schema.items() if key != "description"}
    choices = schema.get("anyOf") or schema.get("oneOf") or []
    types = schema.get("type") or [choice.get("type") for choice in choices if isinstance(choice, dict)]
    kind = next((name for name in types if isinstance(name, str) and name != "null"), "object")
    return {"type": kind, "description": f"{description} Schema: {to_json(rest)}".lstrip()}


def _turns(message: Message) -> Iterator[Json]:
    results = [part for part in message.parts if isinstance(part, ToolResult)]
    for result in results:
        yield {"role": "tool", "tool_call_id": result.call_id, "content": joined_text(result_content(result))}
    if len(results) == len(message.parts) > 0:
        return
    turn: Json = {"role": message.role, "content": joined_text(message.parts)}
    reasoning = "\n".join(part.text for part in message.parts if isinstance(part, Reasoning))
    if reasoning:
        turn["reasoning_content"] = reasoning
        turn["thinking"] = reasoning
    calls = [_call(part) for part in message.parts if isinstance(part, ToolCall)]
    if calls:
        turn["tool_calls"] = calls
    yield turn


def _call(call: ToolCall) -> Json:
    # Parsed, so that they are spaced the way the model writes them, however the client re-encoded them.
    arguments = object_or_none(call.arguments or "{}")
    if arguments is None:
        arguments = {"invalid_json": call.arguments}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _without(turn: Json, *keys: str) -> Json:
    return {key: value for key, value in turn.items() if key not in keys}


def without_reasoning(turn: Json) -> Json:
    return _without(turn, "reasoning_content", "thinking")


def _with_instructions(turns: list[Json], tools: list[Json], form: ToolCallFormat) -> list[Json]:
    example = form.write([("function_name", {"argument_name": "value"})])
    instructions = {"role": "system", "content": _INSTRUCTIONS.format(tools=to_json(tools), example=example)}
    leading = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    return [*turns[:leading], instructions, *turns[leading:]]


def _with_calls_as_text(turn: Json, form: ToolCallFormat) -> Json:
    if "tool_calls" not in turn:
        return turn
    calls = form.write((call["function"]["name"], call["function"]["arguments"]) for call in turn["tool_calls"])
    return _without(turn, "tool_calls") | {"content": "\n".join(filter(None, [turn["content"], calls]))}


def _with_reasoning_as_text(turn: Json, form: ToolCallFormat) -> Json:
    if "reasoning_content" not in turn:
        return turn
    return without_reasoning(turn) | {"content": form.thought.write(turn["reasoning_content"]) + turn["content"]}


def _result_as_text(turn: Json) -> Json:
    # Plain words: given tags, SmolLM2 writes tags of its own in place of an answer.
    if turn["role"] != "tool":
        return turn
    return {"role": "user", "content": f"{turn['name']} returned:\n{turn['content']}"}


def _text_then_calls(turn: Json) -> list[Json]:
    if not ("tool_calls" in turn and turn["content"]):
        return [turn]
    return [{"role": "assistant", "content": turn["content"]}, turn | {"content": ""}]


def _one_call_a_turn(turns: list[Json]) -> Iterator[Json]:
    """Split parallel calls, and put each just before its result, since such a template knows no ids."""
    waiting: dict[str, Json] = {}
    for at, turn in enumerate(turns):
        if turn["role"] == "tool" and turn["tool_call_id"] in waiting:
            yield {"role": "assistant", "content": "", "tool_calls": [waiting.pop(turn["tool_call_id"])]}
        if len(turn.get("tool_calls", [])) < 2:
            yield turn
            continue
        results = takewhile(lambda later: later["role"] == "tool", turns[at + 1 :])
        later_ids = [result["tool_call_id"] for result in results][1:]
        first, *others = sorted(turn["tool_calls"], key=lambda call: call["id"] in later_ids)
        yield turn | {"tool_calls": [first]}
        for call in others:
            if call["id"] in later_ids and call["id"] not in waiting:
                waiting[call["id"]] = call
            else:
                yield {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_shown_roles(turns: list[Json], capabilities: TemplateCapabilities) -> Iterator[Json]:
    """Give the user's role to a system message that the template would drop or move.

    It stays in place, to keep the cache.
    """
    # Some templates put it in front of the user's first message, and so lose it if there is none.
    shown = capabilities.system and (capabilities.late_system or any(turn["role"] == "user" for turn in turns))
    for turn in turns:
        if turn["role"] != "system":
            shown = capabilities.system and capabilities.late_system
        if turn["role"] == "system" and not shown:
            yield turn | {"role": "user"}
        else:
            yield turn


def _merged(turns: list[Json], capabilities: TemplateCapabilities) -> list[Json]:
    """Merge neighbouring turns of one role, since many templates insist that roles alternate."""
    roles = ("system", "user", "assistant") if capabilities.strict else ("system", "user")
    merged: list[Json] = []
    for turn in turns:
        last = merged[-1] if merged else {}
        apart = "tool_calls" in last or ("tool_calls" in turn and not capabilities.text_with_calls)
        if turn["role"] in roles and turn["role"] == last.get("role") and not apart:
            merged[-1] = last | turn | {"content": f"{last['content']}\n\n{turn['content']}"}
        else:
            merged.append(turn)
    return merged


def _alternated(turns: list[Json]) -> Iterator[Json]:
    """Add a turn wherever the other side has not spoken. Calls and results count for neither side."""
    last = None
    for turn in turns:
        if last is None and turn["role"] in ("assistant", "tool"):
            last = "user"
            yield {"role": "user", "content": _FILLER}
        if turn["role"] in ("user", "assistant") and "tool_calls" not in turn:
            if turn["role"] == last:
                yield {"role": "user" if last == "assistant" else "assistant", "content": _FILLER}
            last = turn["role"]
            turn = turn | {"content": turn["content"] or _FILLER}
        yield turn
    if last is None:
        yield {"role": "user", "content": _FILLER}


def _with_short_ids(turn: Json) -> Json:
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]}
    if turn["role"] == "tool":
        return turn | {"tool_call_id": _short_id(turn["tool_call_id"])}
    return turn


def _short_id(given: str) -> str:
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:_SHORT_ID]


def _with_arguments_as_text(turn: Json) -> Json:
    def encoded(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}

    if "tool_calls" not in turn:
        return turn
    return turn | {"tool_calls": list(map(encoded, turn["tool_calls"]))}
