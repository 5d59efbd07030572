"""Builds the grammar of a call's arguments in each notation.

Whatever it allows, `arguments.py` reads as JSON that fits the schema.
"""

import json
from collections.abc import Callable
from typing import Any

from agentspec.adapters.backends.local.enforceable import SPACE, lists_keys
from agentspec.adapters.backends.local.formats import ToolCallFormat
from agentspec.adapters.backends.local.notations import BARE_WORD, KeywordArgumentSyntax, XmlArgumentSyntax
from agentspec.adapters.backends.local.schemas import MOST_KEYS, GrammarBuilder, literal, spaced
from agentspec.adapters.backends.local.value_types import branches
from agentspec.core.jsontext import Json

_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\\/bfnrt]|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2})*'/"""
_STRING_LIMITS = {"enum", "minLength", "maxLength", "pattern", "format"}
_MAX_DEPTH = 4


def json_arguments(parameters: Json | None, builder: GrammarBuilder) -> str:
    return builder.any_order(_as_object(parameters))


def arguments_and_tail(parameters: Json | None, form: ToolCallFormat, builder: GrammarBuilder) -> str:
    """Return the rule for all that follows a call's head."""
    tail = builder.terminal(spaced(form.tail)) if form.tail else ""
    if isinstance(form.notation, XmlArgumentSyntax):
        return _XmlArgumentsGrammar(form.notation, builder, parameters).arguments(tail)
    if isinstance(form.notation, KeywordArgumentSyntax):
        return _KeywordArgumentsGrammar(form.notation, builder, parameters).arguments(tail)
    return builder.add(f"SPACE {json_arguments(parameters, builder)} {tail}")


def _as_object(parameters: Json | None) -> Json:
    schema: Json = {"type": "object"} | (parameters or {"properties": {}})
    if _takes_nothing(schema):
        return {"additionalProperties": False} | schema
    return schema


def _takes_nothing(schema: Json) -> bool:
    return schema.get("properties") == {} and not any(map(schema.get, ("required", "anyOf", "oneOf", "allOf", "$ref")))


class _ToolArgumentsGrammar:
    def __init__(self, builder: GrammarBuilder, parameters: Json | None) -> None:
        self._builder = builder
        self._root = builder.enter(_as_object(parameters))

    def _object(self, schema: Json, member: Callable[[str, Any], str], comma: str, end: str) -> str:
        """Return the rule for an object. `member` makes the rule for a key's terminal and its value's schema."""
        builder = self._builder
        if lists_keys(schema) and len(schema["properties"]) <= MOST_KEYS:
            properties = schema["properties"]
            members = {key: member(literal(key), value_schema) for key, value_schema in properties.items()}
            other = None
            extra = schema.get("additionalProperties", False)
            if extra is not False:
                listed_keys = " | ".join(map(literal, properties))
                other = member(f"(/{BARE_WORD}+/ & ~({listed_keys}))", extra)
            return builder.unordered(members, schema, comma, end, other)
        extra = schema.get("additionalProperties", True)
        if schema.get("properties") or schema.keys() & {"required", "anyOf", "oneOf", "allOf", "$ref"}:
            builder.unenforced.append("an object that is not a plain list of properties")
            extra = True
        if extra is False:
            return end
        any_member = member(f"/{BARE_WORD}+/", extra)
        return builder.add(f"({any_member} ({comma} {any_member})*)? {end}")

    def _raw_string(self, branch: Json, end: str, padding: str = "") -> str:
        """Return the rule for a string that has no escapes, and the marker that ends it."""
        builder = self._builder
        for keyword in sorted(branch.keys() & {"pattern", "format"}):
            builder.unenforced.append(f"{keyword}, since this model writes strings without JSON's quotes")
        pad = literal(padding) if padding else ""
        if "enum" in branch:
            optional = f"{pad}?" if padding else ""
            choices = " | ".join(map(literal, branch["enum"]))
            return builder.terminal(f"{optional} ({choices}) {optional} {literal(end)}")
        if branch.keys() & {"minLength", "maxLength"}:
            shortest = _count(branch.get("minLength")) or 0
            longest = _count(branch.get("maxLength"))
            length = f"/(?s:.{{{shortest},{longest}}})/"
            return builder.terminal(f"{pad} ({length} & ~(TEXT {literal(end)} TEXT)) {pad} {literal(end)}")
        return builder.terminal(f"TEXT {literal(end)}", lazy=True)

    def _python_constants(self, kinds: list[Json]) -> list[str]:
        spellings = {"boolean": [True, False], "null": [None]}
        constants = [kind.get("enum", spellings[kind["type"]]) for kind in kinds if kind["type"] in spellings]
        return [literal(str(value)) for values in constants for value in values]


class _XmlArgumentsGrammar(_ToolArgumentsGrammar):
    def __init__(self, tags: XmlArgumentSyntax, builder: GrammarBuilder, parameters: Json | None) -> None:
        super().__init__(builder, parameters)
        self._tags = tags

    def arguments(self, tail: str) -> str:
        return self._object(self._root, self._member, "", tail)

    def _member(self, key: str, schema: Any) -> str:
        tags = self._tags
        builder = self._builder
        kinds = branches(schema, self._root)
        strings = [kind for kind in kinds if kind["type"] == "string"]
        others = [kind for kind in kinds if kind["type"] != "string"]
        alternatives = []
        if strings:
            # Free text spells every other value too.
            free = [kind for kind in strings if not kind.keys() & _STRING_LIMITS]
            values = [self._raw_string(kind, tags.value_end, tags.padding) for kind in free[:1] or strings]
            alternatives.append(f"{self._key(key, tags.after_key)} ({' | '.join(values)})")
            if free and not tags.after_json_key:
                others = []
        if others:
            schemas = others if strings else [schema]
            values = [*map(builder.part, schemas), *self._python_constants(others)]
            end = builder.terminal(f"SPACE {literal(tags.value_end)}")
            json_key = self._key(key, tags.after_json_key or tags.after_key)
            alternatives.append(f"{json_key} SPACE ({' | '.join(values)}) {end}")
        return builder.add(" | ".join(alternatives))

    def _key(self, key: str, after: str) -> str:
        glued = spaced(after).removeprefix(f"/{SPACE}/")
        return self._builder.terminal(f"{spaced(self._tags.before_key)} {key} {glued}")


class _KeywordArgumentsGrammar(_ToolArgumentsGrammar):
    def __init__(self, keywords: KeywordArgumentSyntax, builder: GrammarBuilder, parameters: Json | None) -> None:
        super().__init__(builder, parameters)
        self._keywords = keywords
        self._value_rules: dict[str, str] = {}

    def arguments(self, tail: str) -> str:
        return self._members(self._root, tail, _MAX_DEPTH)

    def _members(self, schema: Json, end: str, depth: int) -> str:
        def member(key: str, value: Any) -> str:
            assigned = self._builder.terminal(f"/{SPACE}/ {key} {spaced(self._keywords.assign)} /{SPACE}/")
            return self._builder.add(f"{assigned} {self._value(value, depth)}")

        return self._object(schema, member, "COMMA", end)

    def _value(self, schema: Any, depth: int) -> str:
        key = json.dumps([schema, depth])
        if key not in self._value_rules:
            self._value_rules[key] = self._new_value(schema, depth)
        return self._value_rules[key]

    def _new_value(self, schema: Any, depth: int) -> str:
        kinds = branches(schema, self._root)
        alternatives = self._python_constants(kinds)
        quote = self._keywords.quote
        if quote is None:
            alternatives.append(self._builder.part(schema))
            alternatives += [rule for kind in kinds if kind["type"] == "string" for rule in _single_quoted(kind)]
        elif depth == 0 or not isinstance(schema, dict) or not schema:
            return self._any_value(quote)
        else:
            alternatives += [self._quoted_value(kind, quote, depth - 1) for kind in kinds]
        return self._builder.add(" | ".join(alternatives))

    def _quoted_value(self, kind: Json, quote: str, depth: int) -> str:
        if kind["type"] == "string":
            return f"{literal(quote)} {self._raw_string(kind, quote)}"
        if kind["type"] == "object":
            return f"OPEN_OBJECT {self._members(kind, 'CLOSE_OBJECT', depth)}"
        if kind["type"] != "array":
            return self._builder.part(kind)
        for keyword in sorted(kind.keys() & {"minItems", "maxItems", "prefixItems"}):
            self._builder.unenforced.append(f"{keyword}, since this model does not write JSON")
        item = self._value(kind.get("items"), depth)
        return f"OPEN_ARRAY ({item} (COMMA {item})*)? CLOSE_ARRAY"

    def _any_value(self, quote: str) -> str:
        builder = self._builder
        scalar = builder.value({"type": ["number", "boolean", "null"]})
        string = f"{literal(quote)} {self._raw_string({}, quote)}"
        member = f"(/{BARE_WORD}+/ | {string}) COLON any_value"
        array = "OPEN_ARRAY (any_value (COMMA any_value)*)? CLOSE_ARRAY"
        line = f"any_value: {scalar} | {string} | {array} | OPEN_OBJECT ({member} (COMMA {member})*)? CLOSE_OBJECT"
        if line not in builder.lines:
            builder.lines.append(line)
        return "any_value"


def _count(bound: Any) -> str:
    if isinstance(bound, int | float) and bound >= 0:
        return str(int(bound))
    return ""


def _single_quoted(kind: Json) -> list[str]:
    """Return the ways to write a string in single quotes.

    A string with limits has to be in JSON's quotes, where llguidance can enforce them.
    """
    if "enum" in kind:
        return [literal(f"'{text}'") for text in kind["enum"] if not set(text) & set("'\\")]
    if kind.keys() & _STRING_LIMITS:
        return []
    return [_SINGLE_QUOTED]
