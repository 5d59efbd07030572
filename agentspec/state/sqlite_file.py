"""Manages the SQLite file: creates it, replaces it when it is damaged, and empties it."""

import fcntl
import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from agentspec.core.errors import SetupError
from agentspec.state.store import FORMAT_VERSION

log = logging.getLogger(__name__)

FILE_NAME = "state.sqlite"

_FILE_SUFFIXES = ("", "-wal", "-shm")
# Values have a table of their own, so that marking an entry as used does not rewrite it.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS entries (name TEXT PRIMARY KEY, used REAL NOT NULL, size INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS contents (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS total (bytes INTEGER NOT NULL);
CREATE INDEX IF NOT EXISTS entries_by_use ON entries (used);
INSERT INTO total SELECT 0 WHERE NOT EXISTS (SELECT * FROM total);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN
    UPDATE total SET bytes = bytes + new.size;
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
    UPDATE total SET bytes = bytes - old.size;
    DELETE FROM contents WHERE name = old.name;
END;
PRAGMA user_version = {FORMAT_VERSION};
"""
_DROP = "DROP TABLE entries; DROP TABLE contents; DROP TABLE total;"


@dataclass(frozen=True, slots=True)
class SqliteConnections:
    writer: sqlite3.Connection
    reader: sqlite3.Connection
    inode: int

    def close(self) -> None:
        self.reader.close()
        self.writer.close()


def connect(path: Path, damaged: int | None = None) -> SqliteConnections:
    """Open the file, and create or replace it if need be.

    `damaged` is the inode of a file that was found to be damaged. Another process may have replaced it already.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _locked(path.parent):
        if damaged is not None and inode_of(path) == damaged:
            _set_aside(path)
        try:
            return _connect(path)
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
        _set_aside(path)
        return _connect(path)


def empty(path: Path) -> None:
    """Delete all entries, and leave nothing in the file's free pages or its log.

    This is done in place, so that a running proxy can go on using the file.
    """
    if path.exists():
        try:
            with closing(connect(path)) as connections:
                connections.writer.executescript(
                    f"BEGIN IMMEDIATE; {_DROP} {_SCHEMA} COMMIT; VACUUM; PRAGMA wal_checkpoint(TRUNCATE);"
                )
        except sqlite3.Error as error:
            if not is_damage(error):
                raise SetupError(f"{path} was not cleared: {error}.") from None
            _set_aside(path)
    for suffix in _FILE_SUFFIXES:
        Path(f"{path}.damaged{suffix}").unlink(missing_ok=True)


def error_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_damage(error: Exception) -> bool:
    return error_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or "no such column" in str(error)


def inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _connect(path: Path) -> SqliteConnections:
    if not path.exists():  # closing any descriptor of a file that is in use would drop this process's locks on it
        path.touch(mode=0o600)
    writer = sqlite3.connect(path, timeout=2, check_same_thread=False)
    try:
        (version,) = writer.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise SetupError(f"{path} was written by a later agentspec. Upgrade, or set another state_dir.")
        writer.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE; {_SCHEMA} COMMIT;"
        )
        return SqliteConnections(
            writer, sqlite3.connect(path, timeout=0.1, check_same_thread=False), path.stat().st_ino
        )
    except BaseException:
        writer.close()
        raise


def _set_aside(path: Path) -> None:
    log.warning("%s is damaged. It is kept as %s.damaged, and the state starts empty.", path, path.name)
    for suffix in _FILE_SUFFIXES:
        part = Path(f"{path}{suffix}")
        if part.exists():
            part.replace(f"{path}.damaged{suffix}")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
