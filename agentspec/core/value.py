"""Immutable values that are quick to make."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(cls: type[T]) -> type[T]:
    """Make a dataclass that only the type checker freezes: `frozen=True` triples the cost of a request's parts."""
    return dataclass(slots=True)(cls)
