"""The interface that every store implements."""

import asyncio
import hashlib
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from agentspec.core.jsontext import Json, dumps, object_or_none

FORMAT_VERSION = 1

_MAX_TRIES = 50


class StoreUnavailableError(Exception):
    """The store cannot be read or written just now. Callers carry on without the state wherever they can."""


@dataclass(frozen=True, slots=True)
class RetentionPolicy:
    seconds: float
    """An entry lives this long after it was last read or written."""
    max_bytes: int
    """Above this size, the least recently used entries are evicted."""


class Store(ABC):
    """Stores JSON objects by caller, kind and key."""

    max_bytes: float = math.inf

    async def get(self, caller: str, kind: str, keys: Sequence[str]) -> list[Json | None]:
        if not keys:
            return []
        values = await self._read([_name(caller, kind, key) for key in keys])
        return [None if value is None else object_or_none(value) for value in values]

    async def get_figures(self, caller: str, kind: str, key: str) -> Json:
        """Read an entry that `update` keeps. An absent one is empty."""
        (stored,) = await self._read([_name(caller, kind, key)])
        return _figures_in(stored)

    async def put(self, caller: str, kind: str, entries: Mapping[str, Json]) -> None:
        if entries:
            await self._write({_name(caller, kind, key): dumps(value) for key, value in entries.items()})

    async def update(self, caller: str, kind: str, key: str, edit: Callable[[Json], object]) -> Json:
        """Edit an entry of our own figures in place, without losing another writer's edit.

        An absent entry starts empty. `edit` may be run more than once.
        """
        name = _name(caller, kind, key)
        for tries in range(_MAX_TRIES):
            (stored,) = await self._read([name])
            value = _figures_in(stored)
            edit(value)
            if await self._swap(name, stored, dumps(value)):
                return value
            await asyncio.sleep(random.uniform(0, 0.002 * tries))
        raise StoreUnavailableError("Too many others are writing the same entry.")

    @abstractmethod
    async def aclose(self) -> None: ...

    @abstractmethod
    async def _read(self, names: list[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def _write(self, entries: dict[str, bytes]) -> None: ...

    @abstractmethod
    async def _swap(self, name: str, expected: bytes | None, value: bytes) -> bool:
        """Write the value only if the entry is as expected, and return whether it was."""


def _figures_in(stored: bytes | None) -> Json:
    return object_or_none(stored or b"", exact=False) or {}


def _name(caller: str, kind: str, key: str) -> str:
    """Return an entry's stored name.

    It is hashed, so that a key from a client has a fixed length and cannot reach into another scope.
    """
    return f"{kind}:{hashlib.sha256(dumps([caller, key])).hexdigest()[:40]}"
