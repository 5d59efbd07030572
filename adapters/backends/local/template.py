"""Runs a chat template the way transformers does."""

import inspect
from collections.abc import Mapping
from datetime import datetime
from os.path import commonprefix
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from agentspec.adapters.backends.local.clock import date_fields, with_fixed_clock
from agentspec.core.jsontext import Json

RESERVED = {*inspect.signature(render_jinja_template).parameters, "messages", "date_fields", "self"}
"""Names that a request cannot give a template as variables."""


class TemplateRenderError(Exception):
    """Raised when a template raises an error."""


def shared_start(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071 (these are not paths)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self.source = source
        self._runnable = with_fixed_clock(source)
        self._special_tokens = special_tokens

    def render(
        self,
        turns: list[Json],
        tools: list[Json] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        for_reply: bool = True,
        day: datetime = datetime(2026, 1, 1),
    ) -> str:
        """Return the text for these turns. With `for_reply`, it goes on to open the assistant's next turn."""
        variables = {**self._special_tokens, **(options or {}), "date_fields": date_fields(self.source, day)}
        try:
            rendered: Any = render_jinja_template(
                [turns],
                list(tools) if tools else None,
                None,
                self._runnable,
                add_generation_prompt=for_reply,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRenderError(str(error) or type(error).__name__) from error
        return str(rendered[0][0])
