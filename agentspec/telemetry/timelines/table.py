"""The SQLite table in which timelines are indexed: a row for each, made from its pieces."""

import math
import sqlite3
from typing import Any

from agentspec.core.jsontext import Json
from agentspec.telemetry.timelines.pieces import SUMS, head_of, marks_of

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
# What the proxy saw of a request takes the place of what the agent saw.
_SET_REQUEST = f"""
UPDATE timelines SET {_each("{0} = :{0}", *_REQUEST_COLUMNS)}, followed = :conversation
WHERE id = :id AND :began IS NOT NULL AND (:times_sent OR NOT times_sent)
"""
_WITH_OPENING = """
SELECT id, opening, began, length FROM timelines WHERE opening = ? AND began >= ? ORDER BY began LIMIT 1000
"""
# A request that names no conversation continues the latest shorter one that opened with the same words.
_LINK = """
UPDATE timelines SET followed = coalesce((
    SELECT followed FROM (
        SELECT followed, length FROM timelines WHERE opening = :opening AND began < :began ORDER BY began DESC LIMIT 20
    ) WHERE length < :length LIMIT 1
), id) WHERE id = :id
"""
LISTED = _each("{}", "id", *_REQUEST_COLUMNS, *_STEP_COLUMNS, *SUMS, *_MARKS)
CONVERSATION_SUMS = f"""
    conversation, count(*) AS requests, min(began) AS began, max(began + seconds) AS ended,
    min(coalesce(agent, entry, model)) AS name,
    total(status NOT IN (200, 499)) AS failed, total(rejected > 0) AS rejected,
    {_each("total({0}) AS {0}", *SUMS)}
"""


def new_database() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.row_factory = sqlite3.Row
    database.executescript(_SCHEMA)
    return database


def add_pieces(database: sqlite3.Connection, pieces: list[Json], page: int) -> None:
    rows = [_row_of(piece, page) for piece in pieces]
    with database:
        for row in rows:
            database.execute(_ADD_PIECE, row)
            database.execute(_SET_REQUEST, row)
        # Another worker may have stored a later turn first, so the turns after these are linked again.
        earliest: dict[str, float] = {}
        for row in rows:
            if row["opening"]:
                earliest[row["opening"]] = min(row["began"], earliest.get(row["opening"], math.inf))
        for opening, began in earliest.items():
            database.executemany(_LINK, map(dict, database.execute(_WITH_OPENING, (opening, began)).fetchall()))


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


def sought(word: str) -> str:
    """Return the text to look for. A word such as path:read must match whole, and any other may be part of a word."""
    return f" {word} " if word.startswith(_EXACT_FIELDS) else word
