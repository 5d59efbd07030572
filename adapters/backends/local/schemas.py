"""Turns JSON Schemas into rules of an llguidance grammar."""

import json
import re
from typing import Any

from agentspec.adapters.backends.local.enforceable import (
    DEFINITIONS,
    SPACE,
    closed,
    enforceable,
    inline,
    lists_keys,
    problem_in,
)
from agentspec.adapters.backends.local.formats import NAME
from agentspec.core.jsontext import Json

PUNCTUATION = rf"""
COLON: /{SPACE}:{SPACE}/
COMMA: /{SPACE},{SPACE}/
OPEN_OBJECT: /\{{{SPACE}/
CLOSE_OBJECT: /{SPACE}\}}/
OPEN_ARRAY: /\[{SPACE}/
CLOSE_ARRAY: /{SPACE}\]/
PLAIN_KEY: /"[^"\\\x00-\x1f]*"/
"""

_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/[^/"]+")')
_RECORD_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
_NULL = {"type": "null"}
_MAX_DEPTH = 12
MOST_KEYS = 64
"""The most keys that can come in any order: as many as a rule's parameter has bits."""


class GrammarBuilder:
    """Collects the rules of one grammar, and gives each a name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.unenforced: list[str] = []
        """Why parts of the schemas could not be compiled."""
        self._by_body: dict[str, str] = {}
        self._definitions: Json = {}
        self._defined: dict[str, str] = {}
        self._name_count = 0

    def add(self, body: str) -> str:
        if body not in self._by_body:
            self._by_body[body] = self._new_name("rule")
            self.lines.append(f"{self._by_body[body]}: {body}")
        return self._by_body[body]

    def in_order(self, schema: Json) -> str:
        """Return the rule for JSON whose keys come in the schema's order.

        That lets a field for reasoning come before the answer.
        """
        return self._compiled(enforceable(schema, self.unenforced))

    def terminal(self, body: str, lazy: bool = False) -> str:
        """Add a terminal, and return its name. A lazy terminal ends as early as it can."""
        key = f"{body} {lazy}"
        if key not in self._by_body:
            name = self._new_name("lazy" if lazy else "TERMINAL")
            self._by_body[key] = name
            self.lines.append(f"{name}[lazy]: {body}" if lazy else f"{name}: {body}")
        return self._by_body[key]

    def any_order(self, schema: Json) -> str:
        """Return the rule for JSON whose keys come in any order.

        By itself llguidance fixes the order of keys, so a model that wrote a later one first would lose the earlier.
        """
        schema = self.enter(schema)
        if _OTHER_REFERENCE.search(json.dumps(schema)):
            return self._compiled(schema)
        return self.value(schema)

    def enter(self, schema: Json) -> Json:
        """Return what can be enforced of a schema. Until the next one, references are to its definitions."""
        schema = enforceable(schema, self.unenforced)
        self._definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
        self._defined = {}
        return schema

    def value(self, schema: Any, depth: int = _MAX_DEPTH) -> str:
        """Return the rule for a part of the schema that was last entered, as JSON."""
        if not isinstance(schema, dict):
            return self._compiled({})
        if depth:
            rule = self._container(schema, depth - 1)
            if rule:
                return rule
        if '"$ref"' in json.dumps(schema):
            schema = schema | self._definitions
        return self._compiled(schema)

    def part(self, schema: Any) -> str:
        """Return the rule as `value` does, for a part whose references may not resolve without the whole schema."""
        if _OTHER_REFERENCE.search(json.dumps([schema, self._definitions])):
            self.unenforced.append("a $ref to something other than a definition")
            return self._compiled({})
        return self.value(schema)

    def unordered(self, members: dict[str, str], schema: Json, comma: str, end: str, other: str | None = None) -> str:
        """Return the rule for an object's members in any order, and then its `end`.

        `other` is a member with any other key. A parameter's bits record which keys have been written.
        """
        rest = self._new_name("rest")
        rules = list(members.values())
        firsts = [f"{rule} {rest}::{1 << bit:#x}" for bit, rule in enumerate(rules)]
        further = [f"{comma} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(rules)]
        if other:
            firsts.append(f"{other} {rest}::0x0")
            further.append(f"{comma} {other} {rest}::_")
        required = [f"bit_set({bit})" for bit, key in enumerate(members) if key in schema.get("required", ())]
        if required:
            ending = f"{end} %if {_all_of(required)}"
        else:
            ending = end
            firsts.append(end)
        self.lines.append(f"{rest}::_ : {' | '.join([ending, *further])}")
        return self.add(" | ".join(firsts))

    def _container(self, schema: Any, depth: int) -> str | None:
        """Return the rule for a plain array or record, a reference to a record, or one of those or null.

        Return None for any other schema.
        """
        if _is_record(schema):
            return self._record(schema, depth)
        match schema:
            case {"type": "array", "items": dict(items), **others} if not others:
                item = self.value(items, depth)
                return self.add(f"OPEN_ARRAY ({item} (COMMA {item})*)? CLOSE_ARRAY")
            case {"$ref": str(path), **others} if not others:
                return self._reference(path, depth)
            case {"anyOf": [first, second], **others} if depth and not others and _NULL in (first, second):
                rule = self._container(first if second == _NULL else second, depth - 1)
                if rule:
                    return self.add(f'{rule} | "null"')
        return None

    def _reference(self, path: str, depth: int) -> str | None:
        _, section, key = path.split("/")
        definitions = self._definitions.get(section)
        if path not in self._defined and isinstance(definitions, dict) and _is_record(definitions.get(key)):
            name = self._new_name("defined")
            self._defined[path] = name
            self.lines.append(f"{name}: {self._record(definitions[key], depth)}")
        return self._defined.get(path)

    def _record(self, schema: Json, depth: int) -> str:
        properties = schema["properties"]
        members = {
            key: self.add(f"{quoted(key)} COLON {self.value(value, depth)}") for key, value in properties.items()
        }
        other = None
        extra = schema.get("additionalProperties", False)
        if extra is not False:
            other_key = self.terminal(f"PLAIN_KEY & ~({' | '.join(map(quoted, properties))})")
            other = self.add(f"{other_key} COLON {self.value(extra, depth)}")
        return self.add(f"OPEN_OBJECT {self.unordered(members, schema, 'COMMA', 'CLOSE_OBJECT', other)}")

    def _compiled(self, schema: Json) -> str:
        schema = closed(schema)
        problem = problem_in(schema)
        if problem is None:
            return self.add(inline(schema))
        self.unenforced.append(problem)
        typed = {"type": schema["type"]} if "type" in schema else {}
        usable = next((fallback for fallback in (schema, typed) if problem_in(fallback, lenient=True) is None), {})
        return self.add(inline(usable, lenient=True))

    def _new_name(self, kind: str) -> str:
        self._name_count += 1
        return f"{kind}_{self._name_count}"


def literal(text: str) -> str:
    return json.dumps(text)


def quoted(text: str) -> str:
    """Return the literal for a JSON string."""
    return literal(json.dumps(text, ensure_ascii=False))


def spaced(markup: str, name: str = "", space: str = f"/{SPACE}/") -> str:
    """Return the terminal for a format's fixed text, with any `space` before each word."""
    return " ".join(f"{space} {literal(word.replace(NAME, name))}" for word in markup.split())


def _all_of(conditions: list[str]) -> str:
    half = len(conditions) // 2
    if not half:
        return conditions[0]
    return f"and({_all_of(conditions[:half])}, {_all_of(conditions[half:])})"


def _is_record(schema: Any) -> bool:
    plain = isinstance(schema, dict) and schema.keys() <= _RECORD_KEYWORDS
    return plain and lists_keys(schema) and len(schema["properties"]) <= MOST_KEYS
