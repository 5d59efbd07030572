"""The ways in which models spell a call's arguments."""

import json
import re
from dataclasses import dataclass
from typing import Any

from agentspec.core.jsontext import Json


@dataclass(frozen=True, slots=True)
class JsonArgumentSyntax:
    def write(self, arguments: Json) -> str:
        return to_json(arguments)


@dataclass(frozen=True, slots=True)
class XmlArgumentSyntax:
    """Each key and value between tags. A string has no quotes, so only the tool's schema tells 1 from "1"."""

    before_key: str
    after_key: str
    after_value: str
    padding: str = ""
    """Stands on both sides of a value, and is no part of it."""
    after_json_key: str | None = None
    """Takes the place of `after_key` when the value is not a string."""

    @property
    def value_end(self) -> str:
        return self.after_value.strip()

    def write(self, arguments: Json) -> str:
        return "".join(self._member(key, value) for key, value in arguments.items())

    def _member(self, key: str, value: Any) -> str:
        after_key = self.after_key
        if not isinstance(value, str):
            after_key = self.after_json_key or after_key
            value = to_json(value)
        return f"{self.before_key}{key}{after_key}{self.padding}{value}{self.padding}{self.after_value}"


@dataclass(frozen=True, slots=True)
class KeywordArgumentSyntax:
    """Bare keys with literal values, as in a Python call."""

    assign: str
    comma: str
    quote: str | None = None
    """Stands around a string that has no escapes. With it, nested objects have bare keys too."""

    def write(self, arguments: Json) -> str:
        return self.comma.join(f"{key}{self.assign}{self._literal(value)}" for key, value in arguments.items())

    def _literal(self, value: Any) -> str:
        if self.quote and isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        if self.quote and isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        if self.quote and isinstance(value, list):
            return f"[{self.comma.join(map(self._literal, value))}]"
        return to_json(value)


Notation = JsonArgumentSyntax | XmlArgumentSyntax | KeywordArgumentSyntax

BARE_WORD = r"""[^\s,:=()\[\]{}<>"']"""
"""A character of a bare key, a number or a constant."""


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def markers_in(text: str) -> list[str]:
    """Return the pieces of a text that are shaped like a control token."""
    return re.findall(r"<[^<>\s]+>|\[[^\[\]\s]+\]", text)
