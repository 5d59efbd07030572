"""JSON Schemas as rules of an llguidance grammar."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from agentspec.core.jsontext import Json

SPACE = r"[ \t\r\n]{0,40}"
"""Bounded, or a model that is denied the token it wants may write white space for ever."""
PUNCTUATION = rf"""
COLON: /{SPACE}:{SPACE}/
COMMA: /{SPACE},{SPACE}/
OPEN_OBJECT: /\{{{SPACE}/
CLOSE_OBJECT: /{SPACE}\}}/
OPEN_ARRAY: /\[{SPACE}/
CLOSE_ARRAY: /{SPACE}\]/
"""

_OPTIONS = {"whitespace_pattern": SPACE.replace("{0,", "{1,"), "json_allow_general_unicode_escapes": True}
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"description", "title", "default", "examples", "$schema", "$comment", *_DEFINITIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/[^/"]+")')
_DEEPEST, _MOST_KEYS = 12, 64


class Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.unenforced: list[str] = []
        """Why parts of the schemas could not be compiled."""

    def add(self, body: str) -> str:
        self.lines.append(f"rule_{len(self.lines)}: {body}")
        return f"rule_{len(self.lines) - 1}"

    def in_order(self, schema: Json) -> str:
        """Keys come in the schema's order, so that a field for reasoning can come before the answer."""
        closed = schema if '"allOf"' in json.dumps(schema) else _closed(schema, _DEEPEST)
        return self._compiled(closed if problem_in(closed) is None else schema)

    def any_order(self, schema: Json) -> str:
        """llguidance fixes the order of keys, so a model that wrote a later one first would lose the earlier."""
        if _OTHER_REFERENCE.search(json.dumps(schema)):
            return self._compiled(schema)
        return self._value(schema, {key: schema[key] for key in _DEFINITIONS if key in schema}, _DEEPEST)

    def _value(self, schema: Any, definitions: Json, depth: int) -> str:
        if not isinstance(schema, dict):
            return self._compiled({})
        keywords = schema.keys() - _NOTES
        if depth and keywords == {"type", "items"} and schema["type"] == "array" and isinstance(schema["items"], dict):
            item = self._value(schema["items"], definitions, depth - 1)
            return self.add(f"OPEN_ARRAY ({item} (COMMA {item})*)? CLOSE_ARRAY")
        if depth and _is_record(schema) and keywords <= {"type", "properties", "required", "additionalProperties"}:
            return self._record(schema, definitions, depth)
        return self._compiled(schema | definitions if '"$ref"' in json.dumps(schema) else schema)

    def _record(self, schema: Json, definitions: Json, depth: int) -> str:
        """A parameter's bits record which keys have been written."""
        members, required = [], []
        for bit, (key, value) in enumerate(schema["properties"].items()):
            members.append(self.add(f"{quoted(key)} COLON {self._value(value, definitions, depth - 1)}"))
            required += [f"bit_set({bit})"] if key in schema.get("required", ()) else []
        rest = f"rest_{len(self.lines)}"
        further = [f"COMMA {one} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(members)]
        ending = f"CLOSE_OBJECT %if {_all_of(required)}" if required else "CLOSE_OBJECT"
        self.lines.append(f"{rest}::_ : {' | '.join([ending, *further])}")
        firsts = [f"{one} {rest}::{1 << bit:#x}" for bit, one in enumerate(members)]
        return self.add(" | ".join(f"OPEN_OBJECT {first}" for first in firsts + ([] if required else ["CLOSE_OBJECT"])))

    def _compiled(self, schema: Json) -> str:
        if (problem := problem_in(schema)) is None:
            return self.add(_inline(schema))
        self.unenforced.append(problem)
        typed = {"type": schema["type"]} if "type" in schema else {}
        usable = next((one for one in (schema, typed) if problem_in(one, lenient=True) is None), {})
        return self.add(_inline(usable, lenient=True))


def problem_in(schema: Json, *, lenient: bool = False) -> str | None:
    problem = LLMatcher.validate_grammar(f"start: {_inline(schema, lenient=lenient)}")
    return problem.splitlines()[0].split("JSON schema: ")[-1] if problem else None


def literal(text: str) -> str:
    return json.dumps(text)


def quoted(text: str) -> str:
    """The literal for a JSON string."""
    return literal(json.dumps(text, ensure_ascii=False))


def _inline(schema: Json, *, lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS | {'lenient': lenient}})}"


def _all_of(conditions: list[str]) -> str:
    half = len(conditions) // 2
    return f"and({_all_of(conditions[:half])}, {_all_of(conditions[half:])})" if half else conditions[0]


def _is_record(schema: Json) -> bool:
    """An object that lists its keys. Any other key would be valid too, but is one that the model made up."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.get("type") == "object"
        and isinstance(properties, dict)
        and 0 < len(properties) <= _MOST_KEYS
        and all(isinstance(one, dict) or one is True for one in properties.values())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and schema.get("additionalProperties", False) is False
        and not schema.keys() & {"anyOf", "oneOf", "$ref", "patternProperties", "minProperties"}
    )


def _closed(schema: Any, depth: int) -> Any:
    if not (depth and isinstance(schema, dict)):
        return schema
    closed = schema | ({"additionalProperties": False} if _is_record(schema) else {})
    for key in ("properties", *_DEFINITIONS):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(one, depth - 1) for name, one in schema[key].items()}
    return closed | ({"items": _closed(schema["items"], depth - 1)} if "items" in schema else {})
