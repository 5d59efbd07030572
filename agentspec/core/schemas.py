"""Measures a JSON Schema with its references followed, before a library that recurses is given it."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from agentspec.core import limits
from agentspec.core.jsontext import Json

_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_SAME_VALUE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
"""Their schemas apply to the value itself, and not to a part of it."""


@dataclass(slots=True)
class _SchemaDefinition:
    """The root, or a part that is referred to. Others are named by their `id`."""

    depth: int = 0
    leads_to: set[int] = field(default_factory=set)
    combines: Counter[int] = field(default_factory=Counter)
    """How often it applies each of those to its own value."""
    unresolved: int = 0
    """Its references that are not plain JSON pointers, and so may lead anywhere."""


def excess_in(schema: Json) -> str | None:
    """Say which limit a schema is past, in words that follow "The schema". None if it is within them."""
    definitions = _definitions_in(schema)
    depths: dict[int, int] = {}
    for name in _leaves_first({name: one.leads_to for name, one in definitions.items()}):
        definition = definitions[name]
        depths[name] = definition.depth + max((depths[other] for other in definition.leads_to), default=0)
    # A walk through recursive definitions may pass each of them once.
    depth = max(depths.values(), default=0) + sum(one.depth for name, one in definitions.items() if name not in depths)
    unresolved = sum(one.unresolved for one in definitions.values())
    depth += unresolved * max(one.depth for one in definitions.values())
    if depth > limits.SCHEMA_DEPTH:
        return f"is more than {limits.SCHEMA_DEPTH} levels deep once its references are followed"

    combinations: dict[int, int] = {}
    for name in _leaves_first({name: set(one.combines) for name, one in definitions.items()}):
        combinations[name] = 1 + sum(times * combinations[other] for other, times in definitions[name].combines.items())
    if len(combinations) < len(definitions):
        return "has definitions that apply each other to the same value without end"
    if max(combinations.values()) > limits.SCHEMA_COMBINATIONS:
        return f"applies more than {limits.SCHEMA_COMBINATIONS:,} definitions to one value"
    return None


def resolve(root: Json, reference: str) -> Any:
    """Return the part of a schema that a reference such as `#/$defs/a` points to, or None."""
    start, *steps = unquote(reference).split("/")
    part: Any = root
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            part = part[int(key) if isinstance(part, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return part if start == "#" else None


def _leaves_first(graph: dict[int, set[int]]) -> list[int]:
    """Order the nodes so that each follows those that it leads to. Those that lead to a cycle are left out."""
    sorter = TopologicalSorter(graph)
    with suppress(CycleError):
        sorter.prepare()
    ordered: list[int] = []
    while ready := sorter.get_ready():
        ordered += ready
        sorter.done(*ready)
    return ordered


def _definitions_in(root: Json) -> dict[int, _SchemaDefinition]:
    objects = _objects_in(root)
    # An $id below the root changes what the pointers under it mean.
    rebased = any(isinstance(one.get("$id"), str) and not one["$id"].startswith("#") for one in objects[1:])
    references = {reference for one in objects for reference in _references_of(one)}
    targets = {reference: None if rebased else resolve(root, reference) for reference in references}
    starts = {id(one): one for one in (root, *targets.values()) if isinstance(one, dict)}
    return {name: _measured(start, targets, starts) for name, start in starts.items()}


def _measured(start: Json, targets: dict[str, Any], starts: dict[int, Json]) -> _SchemaDefinition:
    """Walk one definition, as far as the others that lie inside it."""
    definition = _SchemaDefinition()
    pending: list[tuple[Any, int, bool]] = [(start, 1, True)]
    while pending:
        part, depth, same_value = pending.pop()
        definition.depth = max(definition.depth, depth)
        reached = []
        if isinstance(part, list):
            pending += [(item, depth + 1, same_value) for item in part if isinstance(item, dict | list)]
        elif part is not start and id(part) in starts:
            reached = [part]
        else:
            reached = [targets[reference] for reference in _references_of(part)]
            for key, value in part.items():
                if isinstance(value, dict | list):
                    pending.append((value, depth + 1, same_value and key in _SAME_VALUE_KEYWORDS))
        for target in reached:
            if target is None:
                definition.unresolved += 1
            elif isinstance(target, dict):
                definition.leads_to.add(id(target))
                if same_value and target is not start:  # the libraries see a direct loop themselves
                    definition.combines[id(target)] += 1
    return definition


def _objects_in(root: Json) -> list[Json]:
    containers: list[Any] = [root]
    for container in containers:
        values = container.values() if isinstance(container, dict) else container
        containers += [value for value in values if isinstance(value, dict | list)]
    return [container for container in containers if isinstance(container, dict)]


def _references_of(schema: Json) -> list[str]:
    return [schema[keyword] for keyword in _REFERENCE_KEYWORDS if isinstance(schema.get(keyword), str)]
