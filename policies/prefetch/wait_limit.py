"""Limits how long a blocked call waits for its guess, which may itself be waiting for a lock that the caller holds."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_MIN_SECONDS = 5
_TIMES_THE_LONGEST = 5


class PrefetchWaitLimit:
    """The wait limit for one tool, learned from how long its real calls take."""

    def __init__(self) -> None:
        self.gets_stuck = False
        """Whether a real call was quick where its guess never ended. If so, the tool should not start early again."""
        self._longest: float | None = None

    def seconds(self, if_unknown: float) -> float:
        if self._longest is None:
            return if_unknown
        return max(_MIN_SECONDS, _TIMES_THE_LONGEST * self._longest)

    def timed(self, call: Callable[[], T], timed_out_after: float = 0) -> T:
        """Make a real call and record its duration. `timed_out_after` is how long its guess was waited for in vain."""
        began = time.monotonic()
        result = call()
        seconds = time.monotonic() - began
        self._longest = max(seconds, self._longest or 0)
        if _TIMES_THE_LONGEST * seconds < timed_out_after:
            self.gets_stuck = True
        return result
