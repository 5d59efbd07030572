"""Names where a conversation stands, so that similar turns are counted together."""

from collections.abc import Sequence
from itertools import dropwhile, takewhile

from agentspec.core.messages import Message, ToolCall

_LONGEST_NAME = 64


def last_calls(messages: Sequence[Message]) -> list[ToolCall]:
    """Return the tool calls of the last reply."""
    from_last_reply = dropwhile(lambda message: message.role != "assistant", reversed(messages))
    reply = list(takewhile(lambda message: message.role == "assistant", from_last_reply))
    return [part for message in reversed(reply) for part in message.parts if isinstance(part, ToolCall)]


def situation_of(messages: Sequence[Message]) -> str:
    """Return "after" and the first tool that the last reply called, or "after the user" if it called none."""
    calls = last_calls(messages)
    if not calls:
        return "after the user"
    return f"after {calls[0].name[:_LONGEST_NAME]}"
