"""Checks tool calls and JSON against a request's schemas."""

from typing import Any

import jsonschema_rs

from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import ToolCall
from agentspec.core.request import Request, Tool
from agentspec.core.schemas import excess_in


def calls_fit(calls: list[ToolCall], request: Request) -> bool:
    """Say whether a reply with these calls keeps to the request's tools and its tool choice."""
    choice = request.tool_choice
    if not calls:
        return choice.mode != "required"
    if choice.mode == "none" or (len(calls) > 1 and not choice.parallel):
        return False
    tools = {(tool.namespace, tool.name): tool for tool in request.tools if isinstance(tool, Tool)}
    for call in calls:
        tool = tools.get((call.namespace, call.name))
        if tool is None or choice.name not in (None, call.name) or not _call_fits(call, tool):
            return False
    return True


def is_valid(instance: Any, schema: Json) -> bool:
    """Validate JSON. Nothing is valid under a schema that is malformed, is past the limits, or refers to a URL."""
    if excess_in(schema):
        return False
    try:
        return jsonschema_rs.validator_for(schema, offline=True).is_valid(instance)
    except ValueError:
        return False


def meaning_of(call: ToolCall) -> tuple[object, ...]:
    """Give what two calls must share to be the same call, whatever their ids and spacing."""
    arguments = object_or_none(call.arguments)
    return call.namespace, call.name, call.arguments if arguments is None else arguments


def _call_fits(call: ToolCall, tool: Tool) -> bool:
    if tool.freeform:
        return call.freeform
    arguments = object_or_none(call.arguments)
    return arguments is not None and is_valid(arguments, tool.parameters or {})
