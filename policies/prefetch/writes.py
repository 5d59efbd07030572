"""Whether anything may have changed since a guess began."""

import math
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class WriteTracker:
    """Those of all who share some state. For use from any thread."""

    def __init__(self) -> None:
        self.version = 0
        self._open: dict[Hashable, float] = {}
        self._lock = threading.RLock()

    @property
    def outstanding(self) -> bool:
        with self._lock:
            self._open = {key: until for key, until in self._open.items() if until > time.monotonic()}
            return bool(self._open)

    def note(self) -> None:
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
    def under_way(self) -> Iterator[None]:
        self.begin(key := object())
        try:
            yield
        finally:
            self.end(key)
