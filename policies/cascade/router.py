"""The cascade's rules: whether an ask is for the weak model alone, for both, or for the strong one alone."""

import re
from collections.abc import Sequence
from typing import Literal

from agentspec.config import CascadeSettings
from agentspec.core.messages import Message
from agentspec.policies.user_prompt import UserPrompt, UserPromptReader

Lane = Literal["skip", "verify", "strong"]

_FOLLOW_UP_CHARS = 12
_FOLLOW_UP = re.compile(r"\W*(yes|no|ok|okay|sure|and|now|go|continue|again|try|do|please)\b", re.IGNORECASE)
_FOLLOW_UP_WORDS = 6


class CascadeRouter:
    def __init__(self, settings: CascadeSettings) -> None:
        self._settings = settings
        self._asks = UserPromptReader(settings.boilerplate)
        self._verify_words = _any_of(settings.verify_words)
        self._strong_words = _any_of(settings.strong_words)

    def lane(self, messages: Sequence[Message]) -> Lane:
        lane: Lane = "verify"
        for ask in self._asks.latest_first(messages):
            # "Yes, do that" is as hard as what it follows.
            if (lane := self._lane_of(ask)) != "skip" or not _follows_up(ask.text):
                break
        return lane

    def _lane_of(self, ask: UserPrompt) -> Lane:
        settings = self._settings
        text = ask.text
        if self._strong_words.search(text) or (settings.strong_chars is not None and len(text) > settings.strong_chars):
            return "strong"
        plain = 0 < len(text) <= settings.skip_chars and not (ask.has_attachments or "```" in text)
        return "skip" if settings.skip and plain and not self._verify_words.search(text) else "verify"


def _follows_up(text: str) -> bool:
    return len(text) < _FOLLOW_UP_CHARS or (len(text.split()) <= _FOLLOW_UP_WORDS and bool(_FOLLOW_UP.match(text)))


def _any_of(words: Sequence[str]) -> re.Pattern[str]:
    """Whole words in any case. A last * stands for any ending."""
    patterns = (
        (r"(?<![a-z0-9])" + re.escape(word.removesuffix("*")) + ("" if word.endswith("*") else r"(?![a-z0-9])"))
        for word in words
    )
    return re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)
