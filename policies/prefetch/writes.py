"""Tracks writes, to tell whether anything may have changed since a guess began."""

import math
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class WriteTracker:
    """Counts the writes of all the runs that share some state. It may be used from any thread."""

    def __init__(self) -> None:
        self.version = 0
        self._open: dict[Hashable, float] = {}
        self._lock = threading.RLock()

    @property
    def outstanding(self) -> bool:
        """Whether a write has begun and has neither ended nor expired."""
        with self._lock:
            self._open = {key: until for key, until in self._open.items() if until > time.monotonic()}
            return bool(self._open)

    def note(self) -> None:
        """Record that something may have changed, which voids the guesses that began earlier."""
        with self._lock:
            self.version += 1

    def begin(self, key: Hashable, at_most_seconds: float = math.inf) -> None:
        with self._lock:
            self._open[key] = time.monotonic() + at_most_seconds
            self.note()

    def end(self, key: Hashable) -> None:
        with self._lock:
            self.note()
            self._open.pop(key, None)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Count a write as outstanding for the length of the block."""
        key = object()
        self.begin(key)
        try:
            yield
        finally:
            self.end(key)
