"""A weak model's reply, once it is known to be whole and of the shape that was asked for."""

from dataclasses import replace
from typing import Any, Self

import jsonschema_rs

from agentspec.core.events import Finish
from agentspec.core.jsontext import Json, dumps, loads, object_or_none, repeats_a_key
from agentspec.core.messages import OpaquePart, Refusal, ReplyPart, Text, ToolCall, new_call_id
from agentspec.core.reply import Reply
from agentspec.core.request import Request, Tool
from agentspec.core.schemas import excess_in
from agentspec.core.value import value


@value
class Draft:
    text: str
    calls: tuple[ToolCall, ...]
    finish: Finish

    @classmethod
    def of(cls, reply: Reply) -> Self:
        """Without the model's reasoning, which nobody reviews, and without ids that only its provider knows."""
        text = "".join(part.text for part in reply.parts if isinstance(part, Text))
        calls = tuple(_normalised(part) for part in reply.parts if isinstance(part, ToolCall))
        return cls(text if text.strip() else "", calls, reply.finish)

    @property
    def parts(self) -> tuple[ReplyPart, ...]:
        return (Text(self.text), *self.calls) if self.text else self.calls

    def makes(self, calls: list[ToolCall]) -> bool:
        """Whether it makes these very calls."""
        return bool(calls) and list(map(meaning_of, calls)) == list(map(meaning_of, self.calls))


def flaw_in(reply: Reply, request: Request) -> str | None:
    if reply.cut_off or reply.finish.reason == "length":
        return "cut off"
    if reply.finish.reason == "content_filter" or any(isinstance(part, Refusal | OpaquePart) for part in reply.parts):
        return "refused"
    draft = Draft.of(reply)
    if not draft.parts:
        return "empty"
    valid = calls_fit(list(draft.calls), request) and (draft.calls or _text_fits(draft.text, request))
    return None if valid else "invalid"


def calls_fit(calls: list[ToolCall], request: Request) -> bool:
    choice = request.tool_choice
    if not calls:
        return choice.mode != "required"
    if choice.mode == "none" or (len(calls) > 1 and not choice.parallel):
        return False
    tools = {(tool.namespace, tool.name): tool for tool in request.tools if isinstance(tool, Tool)}
    return all(
        choice.name in (None, call.name) and (tool := tools.get((call.namespace, call.name))) and _call_fits(call, tool)
        for call in calls
    )


def _call_fits(call: ToolCall, tool: Tool) -> bool:
    if tool.freeform:
        return call.freeform
    arguments = object_or_none(call.arguments)
    return arguments is not None and is_valid(arguments, tool.parameters or {})


def _text_fits(text: str, request: Request) -> bool:
    if request.output is None:
        return True
    try:
        return is_valid(loads(text), {"type": "object"} if request.output.schema is None else request.output.schema)
    except ValueError:
        return False


def is_valid(instance: Any, schema: Json) -> bool:
    """A schema that cannot be read vouches for nothing. Nor does one that refers to a URL, which is not fetched."""
    if excess_in(schema):
        return False
    try:
        return jsonschema_rs.validator_for(schema, offline=True).is_valid(instance)
    except ValueError:
        return False


def _normalised(call: ToolCall) -> ToolCall:
    """Give a call an id of ours, because that names the turn in the window, and some servers repeat theirs.

    Arguments stay as written, unless a repeated key could mean one thing to us and another to the client.
    """
    written = call.arguments
    arguments = None if call.freeform else object_or_none(written)
    if arguments is not None and repeats_a_key(written):
        written = dumps(arguments).decode()
    return replace(call, native=None, id=new_call_id(), arguments=written)


def meaning_of(call: ToolCall) -> tuple[object, ...]:
    arguments = object_or_none(call.arguments)
    return call.namespace, call.name, call.arguments if arguments is None else arguments
