"""The part of a JSON Schema that llguidance can enforce."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from agentspec.core.jsontext import Json
from agentspec.core.schemas import resolve

SPACE = r"[ \t\r\n]{0,40}"
"""Bounded, or a model that is denied the token it wants may write white space for ever."""
DEFINITIONS = ("$defs", "definitions")

_OPTIONS = {"whitespace_pattern": SPACE.replace("{0,", "{1,"), "json_allow_general_unicode_escapes": True}
_BY_NAME = {"properties", "patternProperties", *DEFINITIONS}
_NESTED = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_PLAIN = {"type", "enum", "const", "required", "minLength", "maxLength", "minItems", "maxItems"}
_COUNTS = ("minProperties", "maxProperties")
_DOUBTFUL = {
    *("$ref", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", *_COUNTS),
    *("pattern", "format", "uniqueItems", "contains", "not", "if", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
_DEEPEST = 32


def enforceable(schema: Json, skipped: list[str]) -> Json:
    """Without notes, and without the keywords that cannot be compiled, which are described in `skipped`."""
    referred_to = {step for path in re.findall(r'"\$ref": "([^"]*)"', json.dumps(schema)) for step in path.split("/")}

    def kept(one: Json, key: str) -> bool:
        if key not in _DOUBTFUL:
            return key in _BY_NAME or key in _NESTED or key in _PLAIN or key in referred_to
        if one[key] is False:
            return False
        if problem := _dangling(one[key], schema) if key == "$ref" else problem_in(_alone(one, key)):
            skipped.append(f"{key}: {problem}")
        return not problem

    return dict(_rewritten(schema, lambda one: {key: value for key, value in one.items() if kept(one, key)}))


def closed(schema: Json) -> Json:
    """An object that lists its keys gets no others. They would be valid too, but are ones that the model made up."""
    if '"allOf"' in json.dumps(schema):
        return schema
    shut = dict(_rewritten(schema, lambda one: {"additionalProperties": False} | one if lists_keys(one) else one))
    return schema if problem_in(shut) else shut


def lists_keys(schema: Json) -> bool:
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.get("type") == "object"
        and isinstance(properties, dict)
        and bool(properties)
        and all(isinstance(one, dict) or one is True for one in properties.values())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not schema.keys() & {"anyOf", "oneOf", "$ref", "patternProperties"}
    )


def problem_in(schema: Json, *, lenient: bool = False) -> str | None:
    return _problem_in(inline(schema, lenient=lenient))


def inline(schema: Json, *, lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS | {'lenient': lenient}})}"


def _alone(schema: Json, key: str) -> Json:
    """A keyword with just what decides whether it compiles."""
    if key in _COUNTS and lists_keys(schema):
        keys = {"properties": dict.fromkeys(schema["properties"], True), "required": schema.get("required", [])}
        return keys | {"additionalProperties": schema.get("additionalProperties", False) is not False, key: schema[key]}
    return {key: schema[key]}


def _dangling(path: object, root: Json) -> str | None:
    return f"{path} is not in the schema" if resolve(root, str(path)) is None else None


@lru_cache(1024)
def _problem_in(rule: str) -> str | None:
    if not (lines := LLMatcher.validate_grammar(f"start: {rule}").splitlines()):
        return None
    # A regular expression's fault comes after a picture of where it is.
    return next((line[7:] for line in lines if line.startswith("error: ")), lines[0].split("JSON schema: ")[-1])


def _rewritten(schema: Any, change: Callable[[Json], Json], depth: int = _DEEPEST) -> Any:
    if depth and isinstance(schema, list):
        return [_rewritten(one, change, depth - 1) for one in schema]
    if not (depth and isinstance(schema, dict)):
        return schema
    changed = dict(change(schema))
    for key, value in changed.items():
        if key in _BY_NAME and isinstance(value, dict):
            changed[key] = {name: _rewritten(one, change, depth - 1) for name, one in value.items()}
        elif key in _NESTED:
            changed[key] = _rewritten(value, change, depth - 1)
    return changed
