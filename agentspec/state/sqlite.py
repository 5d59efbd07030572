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
from agentspec.state.sqlite_file import SqliteConnections, connect, error_code, inode_of, is_damage
from agentspec.state.store import RetentionPolicy, Store, StoreUnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

_LIVE_BY_NAME = "name IN (SELECT value FROM json_each(:names)) AND used > :oldest"
_SELECT = f"SELECT name, contents.value FROM entries JOIN contents USING (name) WHERE {_LIVE_BY_NAME}"
_TOUCH = f"UPDATE entries SET used = :now WHERE {_LIVE_BY_NAME}"
_BACKOFF_SECONDS = 2
_TRANSIENT_ERRORS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)


class SqliteStore(Store):
    def __init__(self, path: Path, retention: RetentionPolicy) -> None:
        self._path = path
        self._retention = retention
        self.max_bytes = retention.max_bytes
        self._connections: SqliteConnections | None = None
        self._damaged_inode: int | None = None
        self._reader_lock = threading.Lock()
        self._backoff_until = 0.0
        try:
            self._connections = connect(path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise SetupError(
                    f"Cannot keep state in {path.parent}: {error.strerror}. Set another state_dir."
                ) from None
            log.warning("No state is kept until %s has room.", path.parent)
        except sqlite3.Error as error:
            if error_code(error) not in _TRANSIENT_ERRORS:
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
        parameters = self._query_parameters(names)
        found = self._read_inline(parameters)
        if found is None:
            found = await self._run_on_thread(lambda database: dict(database.execute(_SELECT, parameters)))
        if found:
            self._submit(self._transaction, lambda database: database.execute(_TOUCH, parameters).rowcount)
        return [found.get(name) for name in names]

    def _read_inline(self, parameters: dict[str, object]) -> dict[str, bytes] | None:
        """Read on the calling thread, or return None if that fails.

        Under WAL a reader waits for nobody, and the trip to a thread costs more than the query.
        """
        with self._reader_lock:
            try:
                return dict(self._connections.reader.execute(_SELECT, parameters)) if self._connections else None
            except sqlite3.Error as error:
                if self._connections and is_damage(error):
                    self._damaged_inode = self._connections.inode
                return None

    async def _write(self, entries: dict[str, bytes]) -> None:
        await self._run_on_thread(lambda database: self._replace(database, entries))

    async def _swap(self, name: str, expected: bytes | None, value: bytes) -> bool:
        def swap(database: sqlite3.Connection) -> bool:
            database.execute("BEGIN IMMEDIATE")
            unchanged = dict(database.execute(_SELECT, self._query_parameters([name]))).get(name) == expected
            if unchanged:
                self._replace(database, {name: value})
            return bool(unchanged)

        return await self._run_on_thread(swap)

    def _query_parameters(self, names: list[str]) -> dict[str, object]:
        now = time.time()
        return {"names": dumps(names).decode(), "oldest": now - self._retention.seconds, "now": now}

    def _replace(self, database: sqlite3.Connection, entries: dict[str, bytes]) -> None:
        run = database.execute
        now = time.time()
        run("DELETE FROM entries WHERE used <= ?", [now - self._retention.seconds])
        for name, value in entries.items():
            run("DELETE FROM entries WHERE name = ?", [name])
            size = len(name) + len(value)
            if size <= self._retention.max_bytes:
                run("INSERT INTO entries VALUES (?, ?, ?)", [name, now, size])
                run("INSERT INTO contents VALUES (?, ?)", [name, value])
        while run("SELECT bytes FROM total").fetchone()[0] > self._retention.max_bytes:
            if not run("DELETE FROM entries WHERE name = (SELECT name FROM entries ORDER BY used LIMIT 1)").rowcount:
                run("UPDATE total SET bytes = 0")  # it was damaged

    async def _run_on_thread(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await asyncio.wrap_future(self._submit(self._transaction, work))

    def _transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        # If another process is stuck with the lock, those in the queue do not each wait out the timeout.
        if time.monotonic() < self._backoff_until:
            raise StoreUnavailableError("SQLite failed: another process holds its lock")
        try:
            with self._open_connections().writer as database:
                return work(database)
        except (sqlite3.Error, OSError, SetupError) as error:
            if self._connections and is_damage(error) and self._damaged_inode is None:
                self._damaged_inode = self._connections.inode
            if error_code(error) == sqlite3.SQLITE_BUSY:
                self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
            raise StoreUnavailableError(f"SQLite failed: {error}") from error

    def _open_connections(self) -> SqliteConnections:
        """Return the connections. Reopen the file first if it is damaged, or has been replaced or removed."""
        if (
            self._connections is None
            or self._damaged_inode is not None
            or inode_of(self._path) != self._connections.inode
        ):
            self._close()
            self._connections = connect(self._path, self._damaged_inode)
            self._damaged_inode = None
        return self._connections

    def _close(self) -> None:
        with self._reader_lock:
            connections = self._connections
            self._connections = None
        if connections:
            connections.close()
