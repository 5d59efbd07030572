"""The default store: one SQLite file, which several processes may share."""

import asyncio
import errno
import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from agentspec.core.errors import SetupError
from agentspec.core.jsontext import dumps
from agentspec.state.sqlite_file import SqliteConnections, code_of, connect, inode_of, is_damage
from agentspec.state.store import Retention, Store, StoreUnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

_WANTED = "name IN (SELECT value FROM json_each(:names)) AND used > :oldest"
_SELECT = f"SELECT name, contents.value FROM entries JOIN contents USING (name) WHERE {_WANTED}"
_TOUCH = f"UPDATE entries SET used = :now WHERE {_WANTED}"
_REST_SECONDS = 2
_PASSING = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)


class SqliteStore(Store):
    def __init__(self, path: Path, retention: Retention) -> None:
        self._path = path
        self._retention = retention
        self._file: SqliteConnections | None = None
        self._damaged: int | None = None
        self._reading = threading.Lock()
        self._resting_until = 0.0
        try:
            self._file = connect(path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise SetupError(
                    f"Cannot keep state in {path.parent}: {error.strerror}. Set another state_dir."
                ) from None
            log.warning("No state is kept until %s has room.", path.parent)
        except sqlite3.Error as error:
            if code_of(error) not in _PASSING:
                raise SetupError(f"Cannot open {path}: {error}. Move it away, or set another state_dir.") from None
            log.warning("No state is kept until %s can be written: %s.", path, error)
        self._thread = ThreadPoolExecutor(1, "agentspec-store")

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._submit(self._close))
        self._thread.shutdown()

    def _submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        try:
            return self._thread.submit(work, *arguments)
        except RuntimeError:  # the interpreter is exiting, and has stopped every pool
            done: Future[T] = Future()
            try:
                done.set_result(work(*arguments))
            except StoreUnavailableError as error:
                done.set_exception(error)
            return done

    async def _read(self, names: list[str]) -> list[bytes | None]:
        wanted = self._wanted(names)
        if (found := self._read_in_place(wanted)) is None:
            found = await self._in_turn(lambda database: dict(database.execute(_SELECT, wanted)))
        if found:
            self._submit(self._transaction, lambda database: database.execute(_TOUCH, wanted).rowcount)
        return [found.get(name) for name in names]

    def _read_in_place(self, wanted: dict[str, object]) -> dict[str, bytes] | None:
        """Under WAL a reader waits for nobody, and the trip to a thread costs more than the query."""
        with self._reading:
            try:
                return dict(self._file.reader.execute(_SELECT, wanted)) if self._file else None
            except sqlite3.Error as error:
                if self._file and is_damage(error):
                    self._damaged = self._file.inode
                return None

    async def _write(self, entries: dict[str, bytes]) -> None:
        await self._in_turn(lambda database: self._replace(database, entries))

    async def _swap(self, name: str, expected: bytes | None, value: bytes) -> bool:
        def swap(database: sqlite3.Connection) -> bool:
            database.execute("BEGIN IMMEDIATE")
            unchanged = dict(database.execute(_SELECT, self._wanted([name]))).get(name) == expected
            if unchanged:
                self._replace(database, {name: value})
            return bool(unchanged)

        return await self._in_turn(swap)

    def _wanted(self, names: list[str]) -> dict[str, object]:
        now = time.time()
        return {"names": dumps(names).decode(), "oldest": now - self._retention.seconds, "now": now}

    def _replace(self, database: sqlite3.Connection, entries: dict[str, bytes]) -> None:
        run = database.execute
        now = time.time()
        run("DELETE FROM entries WHERE used <= ?", [now - self._retention.seconds])
        for name, value in entries.items():
            run("DELETE FROM entries WHERE name = ?", [name])
            if (size := len(name) + len(value)) <= self._retention.max_bytes:
                run("INSERT INTO entries VALUES (?, ?, ?)", [name, now, size])
                run("INSERT INTO contents VALUES (?, ?)", [name, value])
        while run("SELECT bytes FROM total").fetchone()[0] > self._retention.max_bytes:
            if not run("DELETE FROM entries WHERE name = (SELECT name FROM entries ORDER BY used LIMIT 1)").rowcount:
                run("UPDATE total SET bytes = 0")  # it was damaged

    async def _in_turn(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await asyncio.wrap_future(self._submit(self._transaction, work))

    def _transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        # If another process is stuck with the lock, those in the queue do not each wait out the timeout.
        if time.monotonic() < self._resting_until:
            raise StoreUnavailableError("SQLite failed: another process holds its lock")
        try:
            with self._current().writer as database:
                return work(database)
        except (sqlite3.Error, OSError, SetupError) as error:
            if self._file and is_damage(error) and self._damaged is None:
                self._damaged = self._file.inode
            if code_of(error) == sqlite3.SQLITE_BUSY:
                self._resting_until = time.monotonic() + _REST_SECONDS
            raise StoreUnavailableError(f"SQLite failed: {error}") from error

    def _current(self) -> SqliteConnections:
        """Opens the file anew if it is damaged, or has been replaced or removed."""
        if self._file is None or self._damaged is not None or inode_of(self._path) != self._file.inode:
            self._close()
            self._file = connect(self._path, self._damaged)
            self._damaged = None
        return self._file

    def _close(self) -> None:
        with self._reading:
            file = self._file
            self._file = None
        if file:
            file.close()
