"""Finds the types that a JSON Schema allows, for notations that spell each type in a way of its own."""

from typing import Any

from agentspec.core.jsontext import Json

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_DEPTH = 16


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def branches(schema: Any, root: Json) -> list[Json]:
    """Return schemas of one type each, which between them allow all that this one does."""
    return _branches(schema, root, set(), _MAX_DEPTH) or _branches({}, root, set(), 0)


def _branches(schema: Any, root: Json, followed: set[str], depth: int) -> list[Json]:
    """Split a schema by type. Each reference is followed once, since a union may refer to itself."""
    if not (depth and isinstance(schema, dict)):
        schema = {}
    path = schema.get("$ref")
    if isinstance(path, str):
        if path in followed:
            return []
        followed.add(path)
        return _branches(_referred_to(path, root), root, followed, depth - 1)
    for keyword in ("anyOf", "oneOf", "allOf"):
        choices = schema.get(keyword)
        if isinstance(choices, list) and choices and (keyword != "allOf" or len(choices) == 1):
            shared = {key: value for key, value in schema.items() if key != keyword}
            merged = [shared | choice if isinstance(choice, dict) else shared for choice in choices]
            return [branch for choice in merged for branch in _branches(choice, root, followed, depth - 1)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values:
        kinds = dict.fromkeys(map(type_of, values))
        return [{"type": kind, "enum": [value for value in values if type_of(value) == kind]} for kind in kinds]
    stated = schema.get("type")
    if not isinstance(stated, list):
        stated = [stated]
    named = [kind for kind in _TYPES.values() if kind in stated]
    return [schema | {"type": kind} for kind in named or _TYPES.values()]


def types_of_parameter(key: str, parameters: Json | None) -> set[str]:
    root = parameters or {}
    properties = root.get("properties")
    schema = root.get("additionalProperties")
    if isinstance(properties, dict):
        schema = properties.get(key, schema)
    types = {branch["type"] for branch in branches(schema, root)}
    if "number" in types:
        types.add("integer")
    return types


def _referred_to(path: str, root: Any) -> Any:
    start, *steps = path.split("/")
    for step in steps:
        root = root.get(step) if isinstance(root, dict) else None
    return root if start == "#" else None
