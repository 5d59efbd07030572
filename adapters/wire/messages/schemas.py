"""Rewrites JSON schemas into the subset that Anthropic enforces."""

from typing import Any

from agentspec.core.jsontext import Json, dumps

_UNENFORCED = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
}
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "allOf", "oneOf")


def enforceable(schema: Any) -> Any:
    """Return the schema with its objects closed, and with the bounds that Anthropic refuses in the description."""
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: enforceable(inner) for name, inner in value.items()}
        elif key in _SCHEMA_LISTS and isinstance(value, list):
            kept[key] = list(map(enforceable, value))
        elif key not in _UNENFORCED:
            kept[key] = enforceable(value) if key == "items" else value
    bounds = {key: value for key, value in schema.items() if key in _UNENFORCED}
    if bounds:
        kept["description"] = f"{schema.get('description', '')} {dumps(bounds).decode()}".lstrip()
    # An object with no listed properties is a map, which closing would empty; its upstream can refuse it.
    if not schema.get("properties"):
        return kept
    return {"additionalProperties": False} | kept
