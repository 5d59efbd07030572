"""Searches, filters and sorts the stored timelines, through an index in this process's memory.

The store can only be read by key. The index reads each page once, and after that only the pages that may still grow.
"""

import asyncio
import sqlite3
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from agentspec.core.jsontext import Json
from agentspec.state.store import Store
from agentspec.telemetry.conventions import encodable
from agentspec.telemetry.timelines.log import PAGE_SLOTS, LogHead, pages_of, read_head, read_page
from agentspec.telemetry.timelines.pieces import SUMS, head_of, marks_of, timelines_in

T = TypeVar("T")

ROWS_PER_PAGE = 50
TURNS_PER_PAGE = 25
FILTERS = {
    "all": "1",
    "failed": "status NOT IN (200, 499)",
    "troubled": "troubled",
    "rejected": "rejected",
    "slow": """seconds >= (
        SELECT seconds FROM timelines WHERE began >= :since ORDER BY seconds DESC
        LIMIT 1 OFFSET (SELECT count(*) / 20 FROM timelines WHERE began >= :since))""",
    "lost": "(saved_seconds < 0 OR saved_cost < 0)",
    "missed": "missed",
    "abandoned": "status = 499",
}
ORDERS = {
    "latest": "began DESC",
    "oldest": "began",
    "slowest": "seconds DESC",
    "dearest": "spent DESC",
    "saved": "saved_seconds DESC",
    "lost": "saved_seconds",
}

_OPEN_PAGES = 100
"""A page that is further back than this is not waited for: its writer has died, or it was evicted."""
_MOST_PAGES_READ = 100
_MOST_WORDS = 8
_EXACT_FIELDS = ("path:", "model:", "member:")
_REQUEST_COLUMNS = (
    *("began", "seconds", "entry", "model", "url_path", "client", "path", "reason", "status", "cause", "tools"),
    *("opening", "length"),
)
_STEP_COLUMNS = ("agent", "run", "ahead")
_MARKS = ("rejected", "troubled", "missed")
_ADDED_UP = (*SUMS, *_MARKS, "times_sent")
_SEARCHED = ("entry", "agent", "model", "url_path", "client", "path", "reason", "status", "cause", "tools")


def _each(form: str, *columns: str) -> str:
    return ", ".join(form.format(column) for column in columns)


_SCHEMA = f"""
CREATE TABLE timelines (
    id PRIMARY KEY, {_each("{}", *_REQUEST_COLUMNS, *_STEP_COLUMNS, *_ADDED_UP)},
    followed, conversation AS (coalesce(run, followed)) STORED, words, pages, last_page
);
CREATE INDEX by_time ON timelines (began);
CREATE INDEX by_opening ON timelines (opening, began) WHERE opening IS NOT NULL;
"""
_ADD_PIECE = f"""
INSERT INTO timelines (id, {_each("{}", *_STEP_COLUMNS, *_ADDED_UP)}, words, pages, last_page)
VALUES (:id, {_each(":{}", *_STEP_COLUMNS, *_ADDED_UP)}, :words, :page, :page)
ON CONFLICT (id) DO UPDATE SET
    {_each("{0} = coalesce(:{0}, {0})", *_STEP_COLUMNS)},
    {_each("{0} = {0} + :{0}", *SUMS, "rejected", "missed", "times_sent")},
    troubled = troubled OR :troubled OR (:times_sent AND cause IS NOT NULL),
    words = words || :words,
    pages = iif(last_page = :page, pages, pages || ' ' || :page),
    last_page = :page
"""
# A request that names no conversation continues the latest shorter one that opened with the same words.
_EARLIER_TURN = """
SELECT followed FROM (SELECT followed, length FROM timelines WHERE opening = :opening ORDER BY began DESC LIMIT 20)
WHERE length < :length LIMIT 1
"""
# What the proxy saw of a request takes the place of what the agent saw.
_SET_REQUEST = f"""
UPDATE timelines SET
    {_each("{0} = :{0}", *_REQUEST_COLUMNS)},
    followed = coalesce(:conversation, ({_EARLIER_TURN}), iif(:opening IS NULL, NULL, id))
WHERE id = :id AND :began IS NOT NULL AND (:times_sent OR NOT times_sent)
"""
_LISTED = _each("{}", "id", *_REQUEST_COLUMNS, *_STEP_COLUMNS, *SUMS, *_MARKS)
_CONVERSATION_SUMS = f"""
    conversation, count(*) AS requests, min(began) AS began, max(began + seconds) AS ended,
    min(coalesce(agent, entry, model)) AS name,
    total(status NOT IN (200, 499)) AS failed, total(rejected > 0) AS rejected,
    {_each("total({0}) AS {0}", *SUMS)}
"""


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
        values: Json = {f"word{number}": _sought(word) for number, word in enumerate(words)}
        conditions = [f"instr(words, :{name})" for name in values]
        where = " AND ".join(["began >= :since", FILTERS[query.filter], *conditions])
        values["since"] = query.since
        return await self._paged(
            f"SELECT {_LISTED} FROM timelines WHERE {where}", ORDERS[query.order], values, query.page
        )

    async def conversations(self, since: float, page: int) -> Json:
        """Return one page of the conversations that went on after a time, the latest first."""
        select = f"""
            SELECT {_CONVERSATION_SUMS} FROM timelines WHERE conversation IS NOT NULL AND began IS NOT NULL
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
        (sums,) = await self._rows(f"SELECT {_CONVERSATION_SUMS} {source}", values)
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
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.row_factory = sqlite3.Row
        self._database.executescript(_SCHEMA)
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
            await self._run(lambda database: _add(database, new, page))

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


def _add(database: sqlite3.Connection, pieces: list[Json], page: int) -> None:
    rows = [_row_of(piece, page) for piece in pieces]
    with database:
        for row in rows:
            database.execute(_ADD_PIECE, row)
            database.execute(_SET_REQUEST, row)


def _row_of(piece: Json, page: int) -> Json:
    head = head_of(piece)
    row: dict[str, Any] = {name: head.get(name) for name in (*_REQUEST_COLUMNS, *_STEP_COLUMNS, "conversation")}
    row |= {name: piece.get(name, 0) for name in SUMS}
    words = [piece["id"], row["conversation"], row["run"], *(head.get(name) for name in _SEARCHED)]
    for bar in piece.get("bars", ()):
        words += [bar["label"], bar.get("status"), bar.get("cause"), _exact("member", bar.get("member"))]
        if bar["kind"] != "guess":
            words.append(_exact("model", bar["label"]))
    words += [_exact("path", head.get("path")), _exact("member", head.get("member"))]
    row["words"] = f" {' '.join(map(str, dict.fromkeys(filter(None, words))))} ".casefold()
    return row | marks_of(piece) | {"id": piece["id"], "times_sent": "request" in piece, "page": page}


def _exact(field: str, name: str | None) -> str | None:
    return name and f"{field}:{'_'.join(name.split())}"


def _sought(word: str) -> str:
    """Return the text to look for. A word such as path:read must match whole, and any other may be part of a word."""
    return f" {word} " if word.startswith(_EXACT_FIELDS) else word
