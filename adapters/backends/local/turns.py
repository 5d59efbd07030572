"""A conversation as the plain turns that a chat template takes."""

import hashlib
import json
from collections.abc import Iterable, Iterator

from agentspec.adapters.backends.local.formats import ToolFormat
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import (
    Message,
    Opaque,
    Reasoning,
    ToolCall,
    ToolResult,
    joined_text,
    result_content,
)
from agentspec.core.request import Tool


def template_tools(tools: Iterable[Tool | Opaque]) -> list[Json]:
    described = []
    for tool in (tool for tool in tools if isinstance(tool, Tool)):
        parameters = tool.parameters or {"type": "object", "properties": {}}
        function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
        described.append({"type": "function", "function": function})
    return described


def template_turns(messages: Iterable[Message], tools: list[Json], form: ToolFormat) -> list[Json]:
    turns = [turn for message in messages for turn in _turns(message, form)]
    if form.instructions is not None:
        names = {call["id"]: call["function"]["name"] for turn in turns for call in turn.get("tool_calls", [])}
        turns = [_as_text(turn, names, form) for turn in turns]
        if tools:
            leading = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
            turns.insert(leading, {"role": "system", "content": form.instructions.format(tools=_json(tools))})
    if form.one_call_a_turn:
        turns = [single for turn in turns for single in _one_call_each(turn)]
    if not form.alternating:
        return _merged(turns)
    return list(_alternated(_merged([turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns])))


def _turns(message: Message, form: ToolFormat) -> Iterator[Json]:
    results = [part for part in message.parts if isinstance(part, ToolResult)]
    for result in results:
        yield {
            "role": "tool",
            "tool_call_id": _call_id(result.call_id, form),
            "content": joined_text(result_content(result)),
        }
    if len(results) == len(message.parts) > 0:
        return
    turn: Json = {"role": message.role, "content": joined_text(message.parts)}
    if reasoning := "\n".join(part.text for part in message.parts if isinstance(part, Reasoning)):
        turn["reasoning_content"] = reasoning
    if calls := [_call(part, form) for part in message.parts if isinstance(part, ToolCall)]:
        turn["tool_calls"] = calls
    yield turn


def _call(call: ToolCall, form: ToolFormat) -> Json:
    # Parsed, so that they are spaced the way the model writes them, however the client re-encoded them.
    arguments = object_or_none(call.arguments or "{}")
    function = {"name": call.name, "arguments": call.arguments if arguments is None else arguments}
    return {"id": _call_id(call.id, form), "type": "function", "function": function}


def _call_id(given: str, form: ToolFormat) -> str:
    if form.id_length is None:
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[: form.id_length]


def _as_text(turn: Json, names: dict[str, str], form: ToolFormat) -> Json:
    if turn["role"] == "tool":
        # Plain words: given tags, SmolLM2 writes tags of its own in place of an answer.
        name = names.get(turn["tool_call_id"], "The function")
        return {"role": "user", "content": f"{name} returned:\n{turn['content']}"}
    if "tool_calls" not in turn:
        return turn
    calls = form.opening + _json([call["function"] for call in turn["tool_calls"]]) + form.closing
    return {"role": "assistant", "content": "\n".join(filter(None, [turn["content"], calls]))}


def with_calls_as_text(turn: Json, form: ToolFormat) -> Json:
    """Write a turn's calls into its content as the model writes them, for a template that would leave them out."""
    if "tool_calls" not in turn:
        return turn
    calls = [f"{form.lead_in}{_json(call['function'])}\n{form.closing}" for call in turn["tool_calls"]]
    return {"role": "assistant", "content": "\n".join(filter(None, [turn["content"], *calls]))}


def _one_call_each(turn: Json) -> list[Json]:
    return [turn | {"tool_calls": [call]} for call in turn.get("tool_calls", [])] or [turn]


def _merged(turns: list[Json]) -> list[Json]:
    """Neighbours of one role become one turn: many templates insist that roles alternate."""
    groups: list[list[Json]] = []
    for turn in turns:
        mergeable = groups and turn["role"] in ("system", "user") and groups[-1][0]["role"] == turn["role"]
        if mergeable:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [group[0] | {"content": "\n\n".join(turn["content"] for turn in group)} for group in groups]


def _alternated(turns: list[Json]) -> Iterator[Json]:
    """Adds an empty turn wherever the other side has not spoken."""
    last = "assistant"
    for turn in turns:
        if turn["role"] != "tool" and "tool_calls" not in turn:
            if turn["role"] == last:
                yield {"role": "user" if last == "assistant" else "assistant", "content": ""}
            last = turn["role"]
        yield turn


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
