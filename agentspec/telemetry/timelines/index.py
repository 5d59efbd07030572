"""Searches, filters and sorts the stored timelines, through an index in this process's memory.

The store can only be read by key. The index reads each page once, and after that only the pages that may still grow.
"""

import asyncio
import sqlite3
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from agentspec.core.jsontext import Json
from agentspec.state.store import Store
from agentspec.telemetry.conventions import encodable
from agentspec.telemetry.timelines.log import PAGE_SLOTS, LogHead, pages_of, read_head, read_page
from agentspec.telemetry.timelines.pieces import timelines_in
from agentspec.telemetry.timelines.table import (
    CONVERSATION_SUMS,
    FILTERS,
    LISTED,
    ORDERS,
    add_pieces,
    new_database,
    sought,
)

T = TypeVar("T")

ROWS_PER_PAGE = 50
TURNS_PER_PAGE = 25
_OPEN_PAGES = 100
"""A page that is further back than this is not waited for: its writer has died, or it was evicted."""
_MOST_PAGES_READ = 100
_MOST_WORDS = 8


@dataclass(frozen=True, slots=True)
class RequestQuery:
    since: float
    words: str = ""
    filter: str = "all"
    order: str = "latest"
    page: int = 1


class TimelineIndex:
    def __init__(self, store: Store, most_pages: int = sys.maxsize) -> None:
        """Index the latest `most_pages` pages of the log. Call `catch_up` before each question."""
        self._store = store
        self._most_pages = most_pages
        self._is_closing = False
        self._lock = asyncio.Lock()
        self._database: sqlite3.Connection | None = None
        self._head = LogHead()
        self._open_pages: dict[int, set[int]] = {}
        """For each page that may still grow, the slots that have been indexed."""
        self._first_page = -1
        self._next_page = -1
        self._read_until = -1

    @property
    def is_partial(self) -> bool:
        return len(pages_of(self._head)) > self._most_pages

    async def aclose(self) -> None:
        self._is_closing = True
        async with self._lock:
            if self._database:
                self._database.close()

    async def requests(self, query: RequestQuery) -> Json:
        """Return one page of the requests that match, and how many match in all."""
        words = encodable(query.words).casefold().split()[:_MOST_WORDS]
        values: Json = {f"word{number}": sought(word) for number, word in enumerate(words)}
        conditions = [f"instr(words, :{name})" for name in values]
        where = " AND ".join(["began >= :since", FILTERS[query.filter], *conditions])
        values["since"] = query.since
        return await self._paged(
            f"SELECT {LISTED} FROM timelines WHERE {where}", ORDERS[query.order], values, query.page
        )

    async def conversations(self, since: float, page: int) -> Json:
        """Return one page of the conversations that went on after a time, the latest first."""
        select = f"""
            SELECT {CONVERSATION_SUMS} FROM timelines WHERE conversation IS NOT NULL AND began IS NOT NULL
            GROUP BY conversation HAVING ended >= :since"""
        return await self._paged(select, "ended DESC", {"since": since}, page)

    async def conversation(self, conversation: str, page: int) -> Json | None:
        """Return a conversation's sums and one page of its timelines, the oldest first.

        The id of any of its requests will do too, since one that its client does not name goes by its first request.
        """
        values = {"conversation": encodable(conversation)}
        wanted = "coalesce((SELECT conversation FROM timelines WHERE id = :conversation), :conversation)"
        source = f"FROM timelines WHERE conversation = {wanted} AND began IS NOT NULL"
        found = await self._paged(f"SELECT id, pages {source}", "began", values, page, TURNS_PER_PAGE)
        if not found["count"]:
            return None
        (sums,) = await self._rows(f"SELECT {CONVERSATION_SUMS} {source}", values)
        timelines = await self._timelines(found["rows"])
        return found | {"sums": sums, "rows": timelines[::-1]}

    async def timeline(self, timeline: str) -> Json | None:
        rows = await self._rows(
            "SELECT id, pages, conversation FROM timelines WHERE id = :id", {"id": encodable(timeline)}
        )
        found = await self._timelines(rows)
        return found[0] | {"conversation": rows[0]["conversation"]} if found else None

    async def pages_behind(self) -> int:
        """Count the pages that have never been read."""
        head = await read_head(self._store)
        pages = pages_of(head)
        if head.name != self._head.name:
            return len(pages)
        return pages.stop - max(pages.start, self._read_until)

    async def catch_up(self) -> None:
        """Index what has been stored since the last call."""
        async with self._lock:
            head = await read_head(self._store)
            if self._database is None or head.name != self._head.name:
                self._start_afresh()
            self._head = head
            pages = pages_of(head)[-self._most_pages :]
            for page in range(max(self._next_page, pages.start), pages.stop):
                self._open_pages[page] = set()
            self._next_page = pages.stop
            for page in list(self._open_pages):
                if self._is_closing:
                    return
                await self._index_page(page, is_final=page < 0 or page < pages.stop - _OPEN_PAGES)
            if pages.start > self._first_page:
                await self._run(
                    lambda database: database.execute("DELETE FROM timelines WHERE last_page < ?", [pages.start])
                )
                self._first_page = pages.start

    def _start_afresh(self) -> None:
        self._database = new_database()
        self._open_pages = {}
        self._next_page = -1
        self._read_until = -1
        self._first_page = -1

    async def _index_page(self, page: int, *, is_final: bool) -> None:
        indexed = self._open_pages[page]
        pieces = await read_page(self._store, self._head, page)
        new = [piece for slot, piece in pieces.items() if slot not in indexed]
        indexed.update(pieces)
        self._read_until = max(self._read_until, page + 1)
        if is_final or len(indexed) == PAGE_SLOTS:
            del self._open_pages[page]
        if new:
            await self._run(lambda database: add_pieces(database, new, page))

    async def _paged(self, select: str, order: str, values: Json, page: int, size: int = ROWS_PER_PAGE) -> Json:
        (counted,) = await self._rows(f"SELECT count(*) AS count FROM ({select})", values)
        pages = max(1, -(-counted["count"] // size))
        page = min(page, pages)
        rows = await self._rows(f"{select} ORDER BY {order} LIMIT {size} OFFSET {(page - 1) * size}", values)
        return {"count": counted["count"], "page": page, "pages": pages, "rows": rows, "is_partial": self.is_partial}

    async def _timelines(self, rows: list[Json]) -> list[Json]:
        """Read the whole timelines of these rows from the store."""
        wanted = {row["id"] for row in rows}
        pages = sorted({int(page) for row in rows for page in str(row["pages"]).split()})
        pieces: list[Json] = []
        for page in pages[-_MOST_PAGES_READ:]:
            stored = await read_page(self._store, self._head, page)
            pieces += [piece for piece in stored.values() if piece["id"] in wanted]
        return timelines_in(pieces)

    async def _rows(self, select: str, values: Json) -> list[Json]:
        async with self._lock:
            return await self._run(lambda database: [dict(row) for row in database.execute(select, values)])

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Use the database on a thread, so that no reply waits for it."""
        assert self._database is not None
        return await asyncio.to_thread(work, self._database)
