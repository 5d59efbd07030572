"""Gives tools names that any upstream takes, and turns free-form and namespaced tools into plain functions."""

import hashlib
import re
from dataclasses import replace

from agentspec.core.errors import UpstreamError
from agentspec.core.events import Event, PartDelta, PartEnd, PartStart
from agentspec.core.jsontext import Json, dumps, object_or_none
from agentspec.core.messages import Message, OpaquePart, Part, ToolCall
from agentspec.core.request import Request, Tool

_LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_FREEFORM_SCHEMA: Json = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


class ToolTranslator:
    """Translates the tools of one request for the upstream, and the calls in its reply back for the client."""

    def __init__(self, request: Request, *, translated: bool) -> None:
        self._translated = translated
        tools = [tool for tool in request.tools if isinstance(tool, Tool)]
        self._plain_names = {tool.name for tool in tools if tool.namespace is None}
        self._by_upstream_name = {self._upstream_name(tool): tool for tool in tools}
        self._holding = False

    def lowered(self, request: Request) -> Request:
        """Return the request with its tools, its tool choice and its past calls in the upstream's form."""
        choice = request.tool_choice
        if choice.name is not None:
            named = [name for name, tool in self._by_upstream_name.items() if tool.name == choice.name]
            if named and choice.name not in named:
                choice = replace(choice, name=named[0])
        messages = request.messages
        calls = [part for message in messages for part in message.parts if type(part) is ToolCall]
        # One call of each sort shows whether any has to change.
        sorts = {(call.name, call.namespace, call.freeform, not call.arguments.strip()): call for call in calls}
        if any(self._lowered_part(call) is not call for call in sorts.values()):
            messages = tuple(map(self.lowered_message, messages))
        return replace(
            request, tools=tuple(map(self._lowered_tool, request.tools)), tool_choice=choice, messages=messages
        )

    def lowered_message(self, message: Message) -> Message:
        return message.with_parts(tuple(map(self._lowered_part, message.parts)))

    def restore_event(self, event: Event) -> list[Event]:
        """Return the events that the client sees for one event of the reply.

        A free-form call is held until its end, since its text has to be taken out of the JSON.
        """
        if isinstance(event, PartDelta):
            return [] if self._holding else [event]
        if not isinstance(event, PartStart | PartEnd):
            return [event]
        call = event.part
        if not isinstance(call, ToolCall):
            return [event]
        tool = self._by_upstream_name.get(call.name)
        if tool is None:
            return [event]
        namespace = tool.namespace if self._translated else call.namespace
        call = replace(call, name=tool.name, namespace=namespace)
        if not (self._translated and tool.freeform):
            return [type(event)(call)]
        self._holding = isinstance(event, PartStart)
        if self._holding:
            return []
        text = (object_or_none(call.arguments) or {}).get("input")
        if not isinstance(text, str):
            raise UpstreamError(f"The model called the free-form tool {tool.name} without its input.")
        call = replace(call, arguments="", freeform=True)
        return [PartStart(call), PartDelta(text), PartEnd(replace(call, arguments=text))]

    def _upstream_name(self, tool: Tool | ToolCall) -> str:
        if tool.namespace is None:
            name = tool.name
            clashes = False
        elif self._translated:
            name = f"{tool.namespace}__{tool.name}"
            clashes = name in self._plain_names or name.count("__") > 1
        else:
            return tool.name
        if _LEGAL_NAME.fullmatch(name) and not clashes:
            return name
        digest = hashlib.sha256(dumps([tool.namespace, tool.name])).hexdigest()[:8]
        return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', name)[:55]}_{digest}"

    def _lowered_tool(self, tool: Tool | OpaquePart) -> Tool | OpaquePart:
        if isinstance(tool, OpaquePart):
            return tool
        if self._translated and tool.freeform:
            grammar = f"The input must follow this grammar:\n{tool.grammar}" if tool.grammar else None
            description = "\n\n".join(filter(None, (tool.description, grammar))) or None
            return Tool(self._upstream_name(tool), description, _FREEFORM_SCHEMA, cache_mark=tool.cache_mark)
        name = self._upstream_name(tool)
        if name == tool.name:
            return tool
        return replace(tool, name=name, namespace=None)

    def _lowered_part(self, part: Part) -> Part:
        if not isinstance(part, ToolCall):
            return part
        if self._translated and part.freeform:
            part = replace(part, arguments=dumps({"input": part.arguments}).decode(), freeform=False)
        elif self._translated and not part.arguments.strip():
            part = replace(part, arguments="{}")
        name = self._upstream_name(part)
        if name == part.name:
            return part
        return replace(part, name=name, namespace=None)
