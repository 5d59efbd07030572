"""Decides whether a user's prompt goes to the weak model alone, to both models, or to the strong one alone."""

import re
from collections.abc import Sequence
from typing import Literal

from agentspec.config import CascadeSettings
from agentspec.core.messages import Message
from agentspec.policies.user_prompt import UserPrompt, UserPromptReader

CascadeRoute = Literal["skip", "verify", "strong"]

_FOLLOW_UP_CHARS = 12
_FOLLOW_UP = re.compile(r"\W*(yes|no|ok|okay|sure|and|now|go|continue|again|try|do|please)\b", re.IGNORECASE)
_FOLLOW_UP_WORDS = 6


class CascadeRouter:
    def __init__(self, settings: CascadeSettings) -> None:
        self._settings = settings
        self._prompt_reader = UserPromptReader(settings.boilerplate)
        self._verify_words = _any_of(settings.verify_words)
        self._strong_words = _any_of(settings.strong_words)

    def route(self, messages: Sequence[Message]) -> CascadeRoute:
        """Return the route for the latest prompt. A short follow-up is routed like the prompt before it."""
        route: CascadeRoute = "verify"
        for prompt in self._prompt_reader.latest_first(messages):
            # "Yes, do that" is as hard as what it follows.
            route = self._route_of(prompt)
            if route != "skip" or not _is_follow_up(prompt.text):
                break
        return route

    def _route_of(self, prompt: UserPrompt) -> CascadeRoute:
        settings = self._settings
        text = prompt.text
        if self._strong_words.search(text) or (settings.strong_chars is not None and len(text) > settings.strong_chars):
            return "strong"
        plain = 0 < len(text) <= settings.skip_chars and not (prompt.has_attachments or "```" in text)
        if settings.skip and plain and not self._verify_words.search(text):
            return "skip"
        return "verify"


def _is_follow_up(text: str) -> bool:
    return len(text) < _FOLLOW_UP_CHARS or (len(text.split()) <= _FOLLOW_UP_WORDS and bool(_FOLLOW_UP.match(text)))


def _any_of(words: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the words, whole and in any case. A final * stands for any ending."""
    patterns = []
    for word in words:
        pattern = r"(?<![a-z0-9])" + re.escape(word.removesuffix("*"))
        if not word.endswith("*"):
            pattern += r"(?![a-z0-9])"
        patterns.append(pattern)
    return re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)
