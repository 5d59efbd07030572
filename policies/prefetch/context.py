"""A record of what the context variables hold, by which a change shows even if it was made in place."""

import logging
import sys
from array import array
from collections import deque
from collections.abc import Mapping
from contextvars import Context, ContextVar
from functools import lru_cache
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from agentspec.policies.prefetch.tools import same

log = logging.getLogger(__name__)

_FRAMEWORKS = (
    *("agents", "anthropic", "anyio", "langchain", "langgraph", "langsmith", "logfire", "mcp"),
    *("openai", "opentelemetry", "pydantic_ai", "pydantic_graph", "sentry_sdk", "ddtrace", "sniffio"),
)
"""They keep flags and objects of their own in context variables, and change them at every step."""
_MAX_VALUES = 10_000
_OBJECT_DEPTH = 3
"""Attributes are followed through this many objects, as in `request.session.user.id`. Past that is the whole app."""
_COMPARED_WHOLE = (str, bytes, int, float, type, ModuleType, FunctionType, logging.Logger)
_COLLECTIONS = (dict, list, tuple, set, frozenset, deque, bytearray, array, MappingProxyType)


class ContextVarSnapshot:
    def __init__(self, context: Context) -> None:
        recorded = {variable: _record_of(variable, value) for variable, value in context.items()}
        self._records = {variable: record for variable, record in recorded.items() if record}

    def matches(self, other: "ContextVarSnapshot") -> bool:
        for variable in {*self._records, *other._records}:
            if not _are_same(self._records.get(variable), other._records.get(variable)):
                _report_change(variable.name)
                return False
        return True


def _record_of(variable: ContextVar[Any], value: object) -> list[object]:
    # OpenTelemetry keeps its variable inside an object, where it is not found among the frameworks' own.
    if value is None or type(value).__module__.startswith("opentelemetry."):
        return []
    if not _belongs_to_a_framework(variable):
        return _flattened(value)
    names_someone = isinstance(value, str | bytes | int | UUID) and not isinstance(value, bool)
    return [value] if names_someone else []


def _flattened(root: object) -> list[object]:
    """List all that a value holds. One that cannot be listed whole gets a record that matches no other."""
    record: list[object] = []
    # By id: where in the record each object was first met. The object is kept so that its id is not reused.
    seen: dict[int, tuple[int, object]] = {}
    pending = deque([(root, 0)])
    try:
        while pending:
            value, depth = pending.popleft()
            if id(value) in seen:
                record += [type(value), "as at", seen[id(value)][0]]
                continue
            contents = _contents_of(value, depth)
            if contents is None:
                record.append(value)
                continue
            if contents and not isinstance(value, tuple):
                seen[id(value)] = (len(record), value)
            record += [type(value), len(contents)]
            pending += contents
            if len(record) + len(pending) > _MAX_VALUES:
                return [object()]
    except RuntimeError:  # another thread is changing it
        return [object()]
    return record


def _contents_of(value: object, depth: int) -> list[tuple[object, int]] | None:
    """Return a value's items and attributes with their depths, or None for a value that is compared as a whole."""
    if isinstance(value, _COMPARED_WHOLE):
        return None
    attributes = []
    if depth < _OBJECT_DEPTH:
        attributes = [(item, depth + 1) for item in _items_of(_attributes_of(value))]
    if isinstance(value, _COLLECTIONS):
        return [(item, depth) for item in _items_of(value)] + attributes
    return attributes or None


def _items_of(collection: Any) -> list[object]:
    return [*collection, *collection.values()] if isinstance(collection, Mapping) else list(collection)


def _attributes_of(value: Any) -> dict[str, object]:
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    kind: Any = type(value)
    return dict(getattr(value, "__dict__", {})) | {name: getattr(value, name, None) for name in _slots_of(kind)}


@lru_cache(maxsize=1024)
def _slots_of(kind: Any) -> list[str]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]


def _are_same(one: list[object] | None, other: list[object] | None) -> bool:
    try:
        return same(one, other)
    except Exception:  # values that cannot be compared, such as arrays
        return False


@lru_cache(maxsize=1024)
def _belongs_to_a_framework(variable: ContextVar[Any]) -> bool:
    if variable.name == "decimal_context":  # it appears at the first sum with a Decimal
        return True
    modules = [module for name, module in list(sys.modules.items()) if _is_framework(name, module)]
    return any(value is variable for module in modules for value in list(getattr(module, "__dict__", {}).values()))


def _is_framework(name: str, module: object) -> bool:
    package = name.partition(".")[0]
    if package == "agentspec":
        return True
    if package not in _FRAMEWORKS and not package.startswith(("langchain_", "langgraph_")):
        return False
    # A user's own package may well be called `agents`.
    return "-packages" in str(getattr(module, "__file__", ""))


@lru_cache(maxsize=1024)
def _report_change(name: str) -> None:
    log.warning(
        "A tool that started early was not used, because the context variable %r changed in the meantime, "
        "or holds more than %d values. This is said only once.",
        name,
        _MAX_VALUES,
    )
