"""The grammar of a call's arguments in each notation. What it allows, `arguments.py` reads as JSON that fits."""

import json
from collections.abc import Callable
from typing import Any

from agentspec.adapters.backends.local.enforceable import SPACE, lists_keys
from agentspec.adapters.backends.local.formats import ToolCallFormat
from agentspec.adapters.backends.local.notations import BARE_WORD, KeywordNotation, TagNotation
from agentspec.adapters.backends.local.schemas import MOST_KEYS, GrammarBuilder, literal, spaced
from agentspec.adapters.backends.local.value_types import branches
from agentspec.core.jsontext import Json

_SINGLE_QUOTED = r"""/'([^'\\]|\\['"\\\/bfnrt]|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2})*'/"""
_STRING_LIMITS = {"enum", "minLength", "maxLength", "pattern", "format"}
_DEEPEST = 4


def json_arguments(parameters: Json | None, rules: GrammarBuilder) -> str:
    return rules.any_order(_as_object(parameters))


def arguments_and_tail(parameters: Json | None, form: ToolCallFormat, rules: GrammarBuilder) -> str:
    """Return the rule for all that follows a call's head."""
    tail = rules.terminal(spaced(form.tail)) if form.tail else ""
    if isinstance(form.notation, TagNotation):
        return _TagGrammar(form.notation, rules, parameters).arguments(tail)
    if isinstance(form.notation, KeywordNotation):
        return _KeywordGrammar(form.notation, rules, parameters).arguments(tail)
    return rules.add(f"SPACE {json_arguments(parameters, rules)} {tail}")


def _as_object(parameters: Json | None) -> Json:
    schema: Json = {"type": "object"} | (parameters or {"properties": {}})
    return {"additionalProperties": False} | schema if _takes_nothing(schema) else schema


def _takes_nothing(schema: Json) -> bool:
    return schema.get("properties") == {} and not any(map(schema.get, ("required", "anyOf", "oneOf", "allOf", "$ref")))


class _NotationGrammar:
    def __init__(self, rules: GrammarBuilder, parameters: Json | None) -> None:
        self._rules = rules
        self._root = rules.enter(_as_object(parameters))

    def _object(self, schema: Json, member: Callable[[str, Any], str], comma: str, end: str) -> str:
        """`member` makes the rule for a key's terminal and its value's schema."""
        rules = self._rules
        if lists_keys(schema) and len(schema["properties"]) <= MOST_KEYS:
            properties = schema["properties"]
            members = {key: member(literal(key), one) for key, one in properties.items()}
            other = None
            if (extra := schema.get("additionalProperties", False)) is not False:
                other = member(f"(/{BARE_WORD}+/ & ~({' | '.join(map(literal, properties))}))", extra)
            return rules.unordered(members, schema, comma, end, other)
        extra = schema.get("additionalProperties", True)
        if schema.get("properties") or schema.keys() & {"required", "anyOf", "oneOf", "allOf", "$ref"}:
            rules.unenforced.append("an object that is not a plain list of properties")
            extra = True
        if extra is False:
            return end
        any_member = member(f"/{BARE_WORD}+/", extra)
        return rules.add(f"({any_member} ({comma} {any_member})*)? {end}")

    def _raw_string(self, branch: Json, end: str, padding: str = "") -> str:
        """The rule for a string that has no escapes, and the marker that ends it."""
        rules = self._rules
        for keyword in sorted(branch.keys() & {"pattern", "format"}):
            rules.unenforced.append(f"{keyword}, since this model writes strings without JSON's quotes")
        pad = literal(padding) if padding else ""
        if "enum" in branch:
            optional = f"{pad}?" if padding else ""
            choices = " | ".join(map(literal, branch["enum"]))
            return rules.terminal(f"{optional} ({choices}) {optional} {literal(end)}")
        if branch.keys() & {"minLength", "maxLength"}:
            length = f"/(?s:.{{{_count(branch.get('minLength')) or 0},{_count(branch.get('maxLength'))}}})/"
            return rules.terminal(f"{pad} ({length} & ~(TEXT {literal(end)} TEXT)) {pad} {literal(end)}")
        return rules.terminal(f"TEXT {literal(end)}", lazy=True)

    def _python_constants(self, kinds: list[Json]) -> list[str]:
        spellings = {"boolean": [True, False], "null": [None]}
        constants = [kind.get("enum", spellings[kind["type"]]) for kind in kinds if kind["type"] in spellings]
        return [literal(str(value)) for values in constants for value in values]


class _TagGrammar(_NotationGrammar):
    def __init__(self, tags: TagNotation, rules: GrammarBuilder, parameters: Json | None) -> None:
        super().__init__(rules, parameters)
        self._tags = tags

    def arguments(self, tail: str) -> str:
        return self._object(self._root, self._member, "", tail)

    def _member(self, key: str, schema: Any) -> str:
        tags = self._tags
        rules = self._rules
        kinds = branches(schema, self._root)
        strings = [kind for kind in kinds if kind["type"] == "string"]
        others = [kind for kind in kinds if kind["type"] != "string"]
        ways = []
        if strings:
            # Free text spells every other value too.
            free = [kind for kind in strings if not kind.keys() & _STRING_LIMITS]
            values = [self._raw_string(kind, tags.value_end, tags.padding) for kind in free[:1] or strings]
            ways.append(f"{self._key(key, tags.after_key)} ({' | '.join(values)})")
            if free and not tags.after_json_key:
                others = []
        if others:
            values = [*map(rules.part, others if strings else [schema]), *self._python_constants(others)]
            end = rules.terminal(f"SPACE {literal(tags.value_end)}")
            ways.append(f"{self._key(key, tags.after_json_key or tags.after_key)} SPACE ({' | '.join(values)}) {end}")
        return rules.add(" | ".join(ways))

    def _key(self, key: str, after: str) -> str:
        glued = spaced(after).removeprefix(f"/{SPACE}/")
        return self._rules.terminal(f"{spaced(self._tags.before_key)} {key} {glued}")


class _KeywordGrammar(_NotationGrammar):
    def __init__(self, keywords: KeywordNotation, rules: GrammarBuilder, parameters: Json | None) -> None:
        super().__init__(rules, parameters)
        self._keywords = keywords
        self._known: dict[str, str] = {}

    def arguments(self, tail: str) -> str:
        return self._members(self._root, tail, _DEEPEST)

    def _members(self, schema: Json, end: str, depth: int) -> str:
        def member(key: str, value: Any) -> str:
            assigned = self._rules.terminal(f"/{SPACE}/ {key} {spaced(self._keywords.assign)} /{SPACE}/")
            return self._rules.add(f"{assigned} {self._value(value, depth)}")

        return self._object(schema, member, "COMMA", end)

    def _value(self, schema: Any, depth: int) -> str:
        key = json.dumps([schema, depth])
        if key not in self._known:
            self._known[key] = self._new_value(schema, depth)
        return self._known[key]

    def _new_value(self, schema: Any, depth: int) -> str:
        kinds = branches(schema, self._root)
        ways = self._python_constants(kinds)
        if (quote := self._keywords.quote) is None:
            ways.append(self._rules.part(schema))
            ways += [way for kind in kinds if kind["type"] == "string" for way in _single_quoted(kind)]
        elif depth == 0 or not isinstance(schema, dict) or not schema:
            return self._any_value(quote)
        else:
            ways += [self._quoted_value(kind, quote, depth - 1) for kind in kinds]
        return self._rules.add(" | ".join(ways))

    def _quoted_value(self, kind: Json, quote: str, depth: int) -> str:
        if kind["type"] == "string":
            return f"{literal(quote)} {self._raw_string(kind, quote)}"
        if kind["type"] == "object":
            return f"OPEN_OBJECT {self._members(kind, 'CLOSE_OBJECT', depth)}"
        if kind["type"] != "array":
            return self._rules.part(kind)
        for keyword in sorted(kind.keys() & {"minItems", "maxItems", "prefixItems"}):
            self._rules.unenforced.append(f"{keyword}, since this model does not write JSON")
        item = self._value(kind.get("items"), depth)
        return f"OPEN_ARRAY ({item} (COMMA {item})*)? CLOSE_ARRAY"

    def _any_value(self, quote: str) -> str:
        rules = self._rules
        scalar = rules.value({"type": ["number", "boolean", "null"]})
        string = f"{literal(quote)} {self._raw_string({}, quote)}"
        member = f"(/{BARE_WORD}+/ | {string}) COLON any_value"
        array = "OPEN_ARRAY (any_value (COMMA any_value)*)? CLOSE_ARRAY"
        line = f"any_value: {scalar} | {string} | {array} | OPEN_OBJECT ({member} (COMMA {member})*)? CLOSE_OBJECT"
        if line not in rules.lines:
            rules.lines.append(line)
        return "any_value"


def _count(bound: Any) -> str:
    return str(int(bound)) if isinstance(bound, int | float) and bound >= 0 else ""


def _single_quoted(kind: Json) -> list[str]:
    """A string with limits has to be in JSON's quotes, where llguidance can enforce them."""
    if "enum" in kind:
        return [literal(f"'{text}'") for text in kind["enum"] if not set(text) & set("'\\")]
    return [] if kind.keys() & _STRING_LIMITS else [_SINGLE_QUOTED]
