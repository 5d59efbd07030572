"""Reduces a conversation's system messages, for the many chat templates that take only one, or none."""

from itertools import groupby, takewhile

from agentspec.core.jsontext import Json

_SYSTEM_ROLES = ("system", "developer")


def with_leading_merged(messages: list[Json]) -> list[Json]:
    """Join the system messages that open a conversation into one."""
    leading = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    if not leading:
        return messages
    return [_joined(leading) | {"role": "system"}, *messages[len(leading) :]]


def with_at_most(allowed: int, messages: list[Json]) -> list[Json]:
    """Keep one opening system message or none. Any other becomes user text in its place, so the prefix stays cached."""
    messages = with_leading_merged(messages)
    rest = list(map(_as_user_text, messages[allowed:]))
    fitted: list[Json] = []
    # The same templates often demand that users and the assistant take turns.
    for role, group in groupby([*messages[:allowed], *rest], lambda message: message["role"]):
        if role == "user":
            fitted.append(_joined(list(group)))
        else:
            fitted.extend(group)
    return fitted


def _as_user_text(message: Json) -> Json:
    if message["role"] not in _SYSTEM_ROLES:
        return message
    contents = ["<system-reminder>", message.get("content") or "", "</system-reminder>"]
    return {"role": "user", "content": _joined_content(contents, "\n")}


def _joined(messages: list[Json]) -> Json:
    if len(messages) == 1:
        return messages[0]
    contents = [message.get("content") or "" for message in messages]
    return messages[0] | {"content": _joined_content(contents, "\n\n")}


def _joined_content(contents: list[str | list[Json]], separator: str) -> str | list[Json]:
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return separator.join(filter(None, texts))
    parts: list[Json] = []
    for content in filter(None, contents):
        if isinstance(content, str):
            parts.append({"type": "text", "text": content})
        else:
            parts += content
    return parts
