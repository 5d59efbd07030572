"""Refuses by name what a translation would lose, unless it is harmless or the config says to drop it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from agentspec.adapters.fitting.destination import DestinationProfile
from agentspec.adapters.wire import extensions
from agentspec.core.errors import InvalidRequestError
from agentspec.core.jsontext import dumps
from agentspec.core.messages import Document, Image, Message, OpaquePart, Part, Text, ToolResult
from agentspec.core.request import Request, Tool, ToolChoice

Item = TypeVar("Item", bound=Part | Tool)

_PROTOCOL_NAMES = {"chat": "Chat Completions", "responses": "Responses", "messages": "Messages"}


def translatable(request: Request, to: DestinationProfile) -> Request:
    lacks = to.lacks_for(request)
    lost = [*request.untranslatable, *(name for name in _settings_used(request) if name in lacks)]
    if to.protocol == "local":
        lost = [name for name in lost if name != "prefill"]

    def kept(items: Iterable[Item]) -> tuple[Item, ...]:
        staying: list[Item] = []
        for item in items:
            if (name := _obstacle(item, to)) is None:
                staying.append(item)
            elif not (isinstance(item, OpaquePart) and item.dispensable):
                lost.append(name)
        return tuple(staying)

    def inside(part: Part) -> Part:
        if not isinstance(part, ToolResult) or len(content := kept(part.content)) == len(part.content):
            return part
        return replace(part, content=(*content, Text("[Content that this model cannot read was left out.]")))

    messages = tuple(
        message if _is_plain(message) else message.with_parts(tuple(map(inside, kept(message.parts))))
        for message in request.messages
    )
    tools = kept(request.tools)
    if refused := [name for name in dict.fromkeys(lost) if name not in to.drop]:
        reader = f"a {_PROTOCOL_NAMES[to.protocol]} upstream" if to.protocol in _PROTOCOL_NAMES else "a local model"
        raise InvalidRequestError(
            f"{', '.join(refused)} cannot be carried to {to.name!r}, which is {reader}. To go on without, "
            f"add drop = {dumps(sorted(to.drop | set(refused))).decode()} to that model's entry in the config.",
            refused[0],
        )
    choice = request.tool_choice
    if not any(isinstance(tool, Tool) and choice.name in (None, tool.name) for tool in tools):
        choice = ToolChoice()
    # Anthropic's limit of 0 only fills the cache, and nobody else takes it.
    limit = 1 if request.max_tokens == 0 else request.max_tokens
    output = None if "json_object" in lost else request.output
    return replace(request, messages=messages, tools=tools, tool_choice=choice, max_tokens=limit, output=output)


def _is_plain(message: Message) -> bool:
    """Most of a history is text and calls, which every model takes."""
    for part in message.parts:
        for inner in part.content if type(part) is ToolResult else (part,):
            if isinstance(inner, (OpaquePart, Image, Document)):
                return False
    return True


def _settings_used(request: Request) -> list[str]:
    sampling = request.sampling
    output = request.output
    used = {
        "stop": request.stop,
        "logprobs": request.logprobs is not None,
        "logit_bias": sampling.logit_bias,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "json_object": output and output.schema is None,
        "json_schema": output and output.schema is not None,
    }
    return [name for name, value in used.items() if value] + extensions.names_used(request)


def _obstacle(item: Part | Tool, to: DestinationProfile) -> str | None:
    if isinstance(item, OpaquePart):
        return item.kind
    if isinstance(item, Image):
        return "image" if "image" in to.lacks else None
    if isinstance(item, Document):
        name = "document" if item.url.startswith("data:") else "document_url"
        return name if name in to.lacks else None
    return None
