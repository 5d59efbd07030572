"""What the user asked, without what an agent wraps around it."""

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
        spoken = (message for message in reversed(messages) if message.role != "system")
        for by_assistant, turn in groupby(spoken, lambda message: message.role == "assistant"):
            if not by_assistant:
                parts = [part for message in reversed(list(turn)) for part in message.parts]
                texts = (self._unwrapped(part.text) for part in parts if isinstance(part, Text))
                yield UserPrompt(
                    "\n".join(filter(None, texts)), any(isinstance(part, Image | Document) for part in parts)
                )

    def _unwrapped(self, text: str) -> str:
        kept = []
        at = 0
        unclosed = set[str]()
        for opening in self._opening.finditer(text):
            if opening.start() < at or (name := opening[1]) in unclosed:
                continue
            if (closing := text.find(f"</{name}>", opening.end())) < 0:
                unclosed.add(name)
            else:
                kept.append(text[at : opening.start()])
                at = closing + len(f"</{name}>")
        return _HEADING.sub("", "".join([*kept, text[at:]])).strip()
