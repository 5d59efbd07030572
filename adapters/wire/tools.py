"""The handling of tools that every protocol shares."""

from agentspec.adapters.wire.fields import JsonFieldReader
from agentspec.core.messages import OpaquePart
from agentspec.core.request import Tool, ToolChoice
from agentspec.core.wire import OriginalJson

# Searches, and tools that the provider defines but the client runs.
_NO_PROVIDER_EFFECTS = (
    *("web_search", "web_fetch", "file_search", "tool_search"),
    *("bash_", "text_editor_", "computer", "memory_", "local_shell", "apply_patch"),
)


def provider_tool(kind: str, native: OriginalJson, *, dispensable: bool = False) -> OpaquePart:
    """Return a tool that the provider defines, noting whether the provider may change something by running it."""
    return OpaquePart(kind, dispensable, acts=not kind.startswith(_NO_PROVIDER_EFFECTS), native=native)


def checked_choice(body: JsonFieldReader, choice: ToolChoice, tools: tuple[Tool | OpaquePart, ...]) -> ToolChoice:
    """Return the tool choice, or raise if the request's tools cannot satisfy it."""
    if choice.mode == "required" and not tools:
        raise body.error("tool_choice", "requires a call, and there are no tools")
    # An opaque tool may have the name; then its upstream is the judge.
    if choice.name and all(isinstance(tool, Tool) and tool.name != choice.name for tool in tools):
        raise body.error("tool_choice", f"names {choice.name!r}, which is not in tools")
    return choice
