"""Extracts what the user asked, without the boilerplate that an agent wraps around it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from agentspec.core.messages import Document, Image, Message, Text

_WRAPPERS = (
    *("system-reminder", "system_reminder", "local-command-caveat", "local-command-stdout", "ide_opened_file"),
    *("environment_context", "environment_details", "user_instructions", "INSTRUCTIONS", "user_info"),
)
_HEADING = re.compile(r"^# AGENTS\.md instructions\b.*", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class UserPrompt:
    text: str
    has_attachments: bool


class UserPromptReader:
    def __init__(self, more_wrappers: Iterable[str] = ()) -> None:
        names = "|".join(re.escape(name.strip("<>")) for name in (*_WRAPPERS, *more_wrappers))
        self._opening = re.compile(rf"<({names})(?: [^<>]*)?>")

    def latest_first(self, messages: Sequence[Message]) -> Iterator[UserPrompt]:
        """Yield a prompt for each stretch of messages between the assistant's replies, the latest first."""
        spoken = (message for message in reversed(messages) if message.role != "system")
        for by_assistant, turn in groupby(spoken, lambda message: message.role == "assistant"):
            if not by_assistant:
                parts = [part for message in reversed(list(turn)) for part in message.parts]
                texts = (self._unwrapped(part.text) for part in parts if isinstance(part, Text))
                text = "\n".join(filter(None, texts))
                has_attachments = any(isinstance(part, Image | Document) for part in parts)
                yield UserPrompt(text, has_attachments)

    def _unwrapped(self, text: str) -> str:
        """Return the text without the wrapper tags, their contents and the AGENTS.md heading."""
        kept = []
        position = 0
        unclosed = set[str]()
        for opening in self._opening.finditer(text):
            if opening.start() < position:
                continue
            name = opening[1]
            if name in unclosed:
                continue
            closing = text.find(f"</{name}>", opening.end())
            if closing < 0:
                unclosed.add(name)
            else:
                kept.append(text[position : opening.start()])
                position = closing + len(f"</{name}>")
        return _HEADING.sub("", "".join([*kept, text[position:]])).strip()
