"""Reads typed values from JSON on the wire, with errors that name the field."""

from collections.abc import Collection
from typing import Any

from agentspec.core.errors import InvalidRequestError
from agentspec.core.jsontext import ExactFloat, Json

_KINDS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    ExactFloat: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
    type(None): "null",
}
_ON_BY_DEFAULT = ("add_generation_prompt", "include_reasoning")
"""Switches of vLLM and llama.cpp for which false is the value that asks for something."""


class JsonFieldReader:
    """Reads the fields of a JSON object, and knows its place in the body for errors. null reads as absent."""

    __slots__ = ("_index", "_key", "_parent", "raw")

    def __init__(
        self, raw: Any, key: str = "", parent: "JsonFieldReader | None" = None, index: int | None = None
    ) -> None:
        self.raw: Json = raw
        self._key = key
        self._parent = parent
        self._index = index
        if type(raw) is not dict:
            path = self._path()
            raise InvalidRequestError(f"{path or 'The body'} must be an object, not {_KINDS[type(raw)]}.", path or None)

    def get(self, key: str, *kinds: type) -> Any:
        """Return a field that is of one of these types, or None if it is absent."""
        value = self.raw.get(key)
        if value is None or type(value) in kinds:
            return value
        if type(value) is ExactFloat and float in kinds:
            return float(value)
        wanted = " or ".join(_KINDS[kind] for kind in kinds if kind is not int or float not in kinds)
        raise self.error(key, f"must be {wanted}, not {_KINDS[type(value)]}")

    def need(self, key: str, *kinds: type) -> Any:
        """Return a required field that is of one of these types."""
        value = self.get(key, *kinds)
        if value is None:
            raise self.error(key, "is required")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        """Return a string field, which is required unless it has a default."""
        value = self.raw.get(key)
        if type(value) is str and value:
            return value
        # The field is absent, empty or of the wrong type. These calls raise where that is an error.
        if default is None:
            self.need(key, str)
            return ""
        self.get(key, str)
        return default

    def choice(self, key: str, choices: Collection[str]) -> Any:
        value = self.raw.get(key)
        if type(value) is not str or value not in choices:
            value = self.text(key)
            raise self.error(key, f"must be one of {', '.join(choices)}, not {value[:40]!r}")
        return value

    def number(self, key: str, low: float, high: float) -> float | None:
        value: float | None = self.get(key, int, float)
        if value is not None and not low <= value <= high:
            raise self.error(key, f"must be between {low} and {high}, not {value}")
        return value

    def integer(self, key: str, low: int | None = None, high: int | None = None) -> int | None:
        value = self.get(key, int, float)
        if value is None:
            return None
        if type(value) is float and not value.is_integer():
            raise self.error(key, f"must be an integer, not {value}")
        if low is not None and value < low:
            raise self.error(key, f"must be at least {low}, not {value}")
        if high is not None and value > high:
            raise self.error(key, f"must be at most {high}, not {value}")
        return int(value)

    def strings(self, key: str) -> tuple[str, ...]:
        """Return a field that is an array of strings, or one string alone."""
        value = self.get(key, str, list) or []
        if type(value) is list and any(type(item) is not str for item in value):
            raise self.error(key, "must hold only strings")
        return (value,) if type(value) is str else tuple(value)

    def child(self, key: str) -> "JsonFieldReader":
        """Return a field that is an object. An absent object reads as an empty one."""
        return JsonFieldReader(self.get(key, dict) or {}, key, self)

    def children(self, key: str) -> list["JsonFieldReader"]:
        """Return the objects in a field that is an array. An absent array reads as an empty one."""
        items = self.get(key, list)
        if not items:
            return []
        return [JsonFieldReader(item, key, self, index) for index, item in enumerate(items)]

    def error(self, key: str, problem: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._path_of(key)} {problem}.", self._path_of(key))

    def _path_of(self, key: str) -> str:
        return ".".join(filter(None, (self._path(), key)))

    def _path(self) -> str:
        path = self._parent._path_of(self._key) if self._parent else self._key
        return path if self._index is None else f"{path}[{self._index}]"


def present(**fields: Any) -> Json:
    """Return the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def others(raw: Json, known: Collection[str]) -> Json:
    """Return a copy of `raw` without the `known` fields."""
    return {name: value for name, value in raw.items() if name not in known}


def unknown_names(raw: Json, known: Collection[str]) -> list[str]:
    """Name the fields that are not known, and that ask for something."""
    return [name for name, value in raw.items() if name not in known and _has_effect(name, value)]


def _has_effect(name: str, value: Any) -> bool:
    if name in _ON_BY_DEFAULT:
        return value is False
    return value not in (None, False, [], {}, "")
