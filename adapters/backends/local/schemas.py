"""JSON Schemas as rules of an llguidance grammar."""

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
_DEEPEST, _MOST_KEYS = 12, 64


class Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.unenforced: list[str] = []
        """Why parts of the schemas could not be compiled."""
        self._by_body: dict[str, str] = {}
        self._definitions: Json = {}
        self._defined: dict[str, str] = {}
        self._names = 0

    def add(self, body: str) -> str:
        if body not in self._by_body:
            self._by_body[body] = self._new_name("rule")
            self.lines.append(f"{self._by_body[body]}: {body}")
        return self._by_body[body]

    def in_order(self, schema: Json) -> str:
        """Keys come in the schema's order, so that a field for reasoning can come before the answer."""
        return self._compiled(enforceable(schema, self.unenforced))

    def any_order(self, schema: Json) -> str:
        """llguidance fixes the order of keys, so a model that wrote a later one first would lose the earlier."""
        schema = enforceable(schema, self.unenforced)
        if _OTHER_REFERENCE.search(json.dumps(schema)):
            return self._compiled(schema)
        self._definitions, self._defined = {key: schema[key] for key in DEFINITIONS if key in schema}, {}
        return self._value(schema, _DEEPEST)

    def _value(self, schema: Any, depth: int) -> str:
        if not isinstance(schema, dict):
            return self._compiled({})
        if depth and (rule := self._container(schema, depth - 1)):
            return rule
        return self._compiled(schema | self._definitions if '"$ref"' in json.dumps(schema) else schema)

    def _container(self, schema: Any, depth: int) -> str | None:
        """None unless it is a plain array or record, a reference to a record, or one of those or null."""
        if _is_record(schema):
            return self._record(schema, depth)
        match schema:
            case {"type": "array", "items": dict(items), **others} if not others:
                item = self._value(items, depth)
                return self.add(f"OPEN_ARRAY ({item} (COMMA {item})*)? CLOSE_ARRAY")
            case {"$ref": str(path), **others} if not others:
                return self._reference(path, depth)
            case {"anyOf": [first, second], **others} if depth and not others and _NULL in (first, second):
                rule = self._container(first if second == _NULL else second, depth - 1)
                return rule and self.add(f'{rule} | "null"')
        return None

    def _reference(self, path: str, depth: int) -> str | None:
        _, section, key = path.split("/")
        definitions = self._definitions.get(section)
        if path not in self._defined and isinstance(definitions, dict) and _is_record(definitions.get(key)):
            self._defined[path] = name = self._new_name("defined")
            self.lines.append(f"{name}: {self._record(definitions[key], depth)}")
        return self._defined.get(path)

    def _record(self, schema: Json, depth: int) -> str:
        """A parameter's bits record which keys have been written."""
        keys, rest = list(schema["properties"]), self._new_name("rest")
        members = [self.add(f"{quoted(key)} COLON {self._value(schema['properties'][key], depth)}") for key in keys]
        firsts = [f"{one} {rest}::{1 << bit:#x}" for bit, one in enumerate(members)]
        further = [f"COMMA {one} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(members)]
        if (extra := schema.get("additionalProperties", False)) is not False:
            other_key = self._new_name("KEY")
            self.lines.append(f"{other_key}: PLAIN_KEY & ~({' | '.join(map(quoted, keys))})")
            member = self.add(f"{other_key} COLON {self._value(extra, depth)}")
            firsts.append(f"{member} {rest}::0x0")
            further.append(f"COMMA {member} {rest}::_")
        required = [f"bit_set({bit})" for bit, key in enumerate(keys) if key in schema.get("required", ())]
        ending = f"CLOSE_OBJECT %if {_all_of(required)}" if required else "CLOSE_OBJECT"
        self.lines.append(f"{rest}::_ : {' | '.join([ending, *further])}")
        return self.add(" | ".join(f"OPEN_OBJECT {first}" for first in firsts + ([] if required else ["CLOSE_OBJECT"])))

    def _compiled(self, schema: Json) -> str:
        if (problem := problem_in(schema := closed(schema))) is None:
            return self.add(inline(schema))
        self.unenforced.append(problem)
        typed = {"type": schema["type"]} if "type" in schema else {}
        usable = next((one for one in (schema, typed) if problem_in(one, lenient=True) is None), {})
        return self.add(inline(usable, lenient=True))

    def _new_name(self, kind: str) -> str:
        self._names += 1
        return f"{kind}_{self._names}"


def literal(text: str) -> str:
    return json.dumps(text)


def quoted(text: str) -> str:
    """The literal for a JSON string."""
    return literal(json.dumps(text, ensure_ascii=False))


def _all_of(conditions: list[str]) -> str:
    half = len(conditions) // 2
    return f"and({_all_of(conditions[:half])}, {_all_of(conditions[half:])})" if half else conditions[0]


def _is_record(schema: Any) -> bool:
    plain = isinstance(schema, dict) and schema.keys() <= _RECORD_KEYWORDS
    return plain and lists_keys(schema) and len(schema["properties"]) <= _MOST_KEYS
