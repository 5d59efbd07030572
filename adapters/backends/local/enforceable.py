"""Reduces a JSON Schema to the part that llguidance can enforce."""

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
_MAX_DEPTH = 32


def enforceable(schema: Json, skipped: list[str]) -> Json:
    """Return the schema without annotations, and without the keywords that cannot be compiled.

    Each such keyword is described in `skipped`.
    """
    referred_to = {step for path in re.findall(r'"\$ref": "([^"]*)"', json.dumps(schema)) for step in path.split("/")}

    def kept(subschema: Json, key: str) -> bool:
        if key not in _DOUBTFUL:
            return key in _BY_NAME or key in _NESTED or key in _PLAIN or key in referred_to
        if subschema[key] is False:
            return False
        if key == "$ref":
            problem = _reference_problem(subschema[key], schema)
        else:
            problem = problem_in(_isolated_keyword(subschema, key))
        if problem:
            skipped.append(f"{key}: {problem}")
        return not problem

    def pruned(subschema: Json) -> Json:
        return {key: value for key, value in subschema.items() if kept(subschema, key)}

    return dict(_rewritten(schema, pruned))


def closed(schema: Json) -> Json:
    """Return the schema with no other keys allowed in an object that lists its keys.

    Others would be valid too, but would be keys that the model made up.
    """
    if '"allOf"' in json.dumps(schema):
        return schema
    closed_schema = dict(_rewritten(schema, _without_other_keys))
    return schema if problem_in(closed_schema) else closed_schema


def _without_other_keys(schema: Json) -> Json:
    if lists_keys(schema):
        return {"additionalProperties": False} | schema
    return schema


def lists_keys(schema: Json) -> bool:
    properties = schema.get("properties")
    required = schema.get("required", [])
    return (
        schema.get("type") == "object"
        and isinstance(properties, dict)
        and bool(properties)
        and all(isinstance(subschema, dict) or subschema is True for subschema in properties.values())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not schema.keys() & {"anyOf", "oneOf", "$ref", "patternProperties"}
    )


def problem_in(schema: Json, *, lenient: bool = False) -> str | None:
    """Return why llguidance cannot compile a schema, or None if it can."""
    return _problem_in(inline(schema, lenient=lenient))


def inline(schema: Json, *, lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS | {'lenient': lenient}})}"


def _isolated_keyword(schema: Json, key: str) -> Json:
    """Return a schema of one keyword, with just what decides whether it compiles."""
    if key in _COUNTS and lists_keys(schema):
        keys = {"properties": dict.fromkeys(schema["properties"], True), "required": schema.get("required", [])}
        return keys | {"additionalProperties": schema.get("additionalProperties", False) is not False, key: schema[key]}
    return {key: schema[key]}


def _reference_problem(path: object, root: Json) -> str | None:
    if resolve(root, str(path)) is None:
        return f"{path} is not in the schema"
    return None


@lru_cache(1024)
def _problem_in(rule: str) -> str | None:
    lines = LLMatcher.validate_grammar(f"start: {rule}").splitlines()
    if not lines:
        return None
    # A regular expression's fault comes after a picture of where it is.
    return next((line[7:] for line in lines if line.startswith("error: ")), lines[0].split("JSON schema: ")[-1])


def _rewritten(schema: Any, change: Callable[[Json], Json], depth: int = _MAX_DEPTH) -> Any:
    if depth and isinstance(schema, list):
        return [_rewritten(subschema, change, depth - 1) for subschema in schema]
    if not (depth and isinstance(schema, dict)):
        return schema
    changed = dict(change(schema))
    for key, value in changed.items():
        if key in _BY_NAME and isinstance(value, dict):
            changed[key] = {name: _rewritten(subschema, change, depth - 1) for name, subschema in value.items()}
        elif key in _NESTED:
            changed[key] = _rewritten(value, change, depth - 1)
    return changed
