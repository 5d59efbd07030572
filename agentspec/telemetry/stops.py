"""Records what the governors have turned off, and on what evidence."""

import time
from functools import partial

from agentspec.core.jsontext import Json, dumps
from agentspec.state.shared import EVERYONE, SyncedStoreEntry
from agentspec.state.store import Store

_ENTRY = ("stops", "all")
_RENEW_SECONDS = 60
_SHOWN_SECONDS = 86_400


class GovernorStatusPublisher:
    def __init__(self, store: Store, activity: str) -> None:
        self._record = SyncedStoreEntry(store, *_ENTRY)
        self._activity = activity
        self._noted: dict[str, Json | None] = {}

    def note(self, kind: str, evidence: Json | None) -> None:
        """Note the evidence on which `kind` is turned off, or None if it is on. May be called from any thread."""
        self._noted[kind] = evidence

    async def publish(self) -> None:
        await self._record.refresh()
        self._save_changes()

    async def aclose(self) -> None:
        self._save_changes()
        await self._record.aclose()

    def _save_changes(self) -> None:
        while self._noted:
            kind, evidence = self._noted.popitem()
            now = time.time()
            key = dumps([self._activity, kind]).decode()
            known = self._record.value.get(key)
            if evidence and (not known or now - known["at"] > _RENEW_SECONDS):
                self._record.edit(partial(_set, key, evidence | {"activity": self._activity, "kind": kind, "at": now}))
            elif known and not evidence:
                self._record.edit(partial(_set, key, None))


def _set(key: str, stop: Json | None, stops: Json) -> None:
    """Set or remove the stop under `key`, and drop the stops that are too old to show."""
    for old_key, old_stop in list(stops.items()):
        if old_key == key or time.time() - old_stop["at"] > _SHOWN_SECONDS:
            del stops[old_key]
    if stop:
        stops[key] = stop


async def read_stops(store: Store) -> list[Json]:
    (stops,) = await store.get(EVERYONE, _ENTRY[0], _ENTRY[1:])
    return [stop for _, stop in sorted((stops or {}).items()) if time.time() - stop["at"] < _SHOWN_SECONDS]
