"""Stores the pieces of timelines in numbered pages, which all proxies and agents on one store add to.

A writer first takes slots from the log's head, and then fills them. A page that is full never changes again.
"""

import asyncio
import logging
import secrets
from collections import defaultdict, deque
from functools import partial
from typing import NamedTuple

from agentspec.core.jsontext import Json
from agentspec.state.shared import EVERYONE
from agentspec.state.store import Store, StoreUnavailableError
from agentspec.telemetry.timelines.pieces import joined, timelines_in

log = logging.getLogger(__name__)

PAGE_SLOTS = 100

_KIND = "timelines"
_HEAD = "head"
_MOST_PAGES = 2500
_FEWEST_PAGES = 2
_STORE_BYTES_PER_PAGE = 400_000
"""A page is under 100 KB, so the log takes at most a quarter of the store, whose other entries matter more."""
_BATCH_SECONDS = 1
_MOST_UNSAVED = 10_000
_RECENT_PAGES = 3


class LogHead(NamedTuple):
    name: str = ""
    """A random name, which changes when the store is cleared."""
    slots: int = 0
    first_page: int = 0

    @property
    def pages(self) -> range:
        return range(self.first_page, -(-self.slots // PAGE_SLOTS))

    def key_of(self, page: int) -> str:
        return f"{self.name} {page}"


class TimelineWriter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pages_kept = int(max(_FEWEST_PAGES, min(_MOST_PAGES, store.max_bytes / _STORE_BYTES_PER_PAGE)))
        self._unsaved = deque[Json](maxlen=_MOST_UNSAVED)
        self._placed = defaultdict[str, Json](dict)
        """By the key of their page, the pieces that have slots but are not stored yet."""
        self._outdated: Json = {}
        self._lock = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    def add(self, piece: Json) -> None:
        self._unsaved.append(piece)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._save_until_done())

    async def aclose(self) -> None:
        async with self._lock:
            if self._task:
                self._task.cancel()
        await self._save()

    async def _save_until_done(self) -> None:
        while self._unsaved or self._placed:
            await asyncio.sleep(_BATCH_SECONDS)
            await self._save()

    async def _save(self) -> None:
        async with self._lock:
            try:
                await self._write_placed()  # first, so that no slots are taken while pages cannot be written
                await self._place_unsaved()
                await self._write_placed()
            except StoreUnavailableError as error:
                log.debug("The timelines were not saved. %s", error)

    async def _place_unsaved(self) -> None:
        if not self._unsaved:
            return
        pieces = joined(self._unsaved)
        self._unsaved.clear()
        try:
            head = _head_in(await self._store.update(EVERYONE, _KIND, _HEAD, partial(self._take_slots, len(pieces))))
        except StoreUnavailableError:
            self._unsaved = deque([*pieces, *self._unsaved], _MOST_UNSAVED)
            raise
        for slot, piece in enumerate(pieces, head.slots - len(pieces)):
            page, place = divmod(slot, PAGE_SLOTS)
            self._placed[head.key_of(page)][str(place)] = piece
            if place == 0 and page >= self._pages_kept:
                self._outdated[head.key_of(page - self._pages_kept)] = {}

    def _take_slots(self, count: int, stored: Json) -> None:
        head = _head_in(stored)
        head = head._replace(name=head.name or secrets.token_hex(8), slots=head.slots + count)
        first_page = max(head.first_page, head.pages.stop - self._pages_kept)
        stored.update(head._asdict(), first_page=first_page)

    async def _write_placed(self) -> None:
        for key, pieces in list(self._placed.items()):
            await self._store.update(EVERYONE, _KIND, key, partial(_fill, pieces))
            del self._placed[key]
        await self._store.put(EVERYONE, _KIND, self._outdated)
        self._outdated = {}


def _fill(pieces: Json, page: Json) -> None:
    page.update(pieces)


def _head_in(stored: Json) -> LogHead:
    return LogHead(**{name: stored[name] for name in LogHead._fields if name in stored})


async def read_head(store: Store) -> LogHead:
    return _head_in(await store.get_figures(EVERYONE, _KIND, _HEAD))


async def read_page(store: Store, head: LogHead, page: int) -> dict[int, Json]:
    """Return a page's pieces by slot, in order. Page -1 has those that the first release stored."""
    if page < 0:
        first_release = await store.get_figures(EVERYONE, "recent", "all")
        return dict(enumerate(first_release.get("pieces", ())))
    stored = await store.get_figures(EVERYONE, _KIND, head.key_of(page))
    return {int(slot): stored[slot] for slot in sorted(stored, key=int)}


def pages_of(head: LogHead) -> range:
    """Return the numbers of all pages that may hold something."""
    return range(head.first_page or -1, head.pages.stop)


async def read_recent(store: Store, since: float) -> list[Json]:
    """Return the latest timelines that began after a time, the latest first. This needs no index."""
    head = await read_head(store)
    pieces: list[Json] = []
    for page in pages_of(head)[-_RECENT_PAGES:]:
        pieces += (await read_page(store, head, page)).values()
    return [timeline for timeline in timelines_in(pieces) if timeline["began"] >= since]
