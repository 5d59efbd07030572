"""How long a blocked call waits for its guess, which may itself be waiting for a lock that the caller holds."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_LEAST_SECONDS = 5
_TIMES_THE_LONGEST = 5


class WaitLimit:
    """With one tool."""

    def __init__(self) -> None:
        self.gets_stuck = False
        """Its real call was quick where its guess never ended, so it should not start early again."""
        self._longest: float | None = None

    def seconds(self, if_unknown: float) -> float:
        return if_unknown if self._longest is None else max(_LEAST_SECONDS, _TIMES_THE_LONGEST * self._longest)

    def timed(self, call: Callable[[], T], waited_in_vain: float = 0) -> T:
        began = time.monotonic()
        result = call()
        seconds = time.monotonic() - began
        self._longest = max(seconds, self._longest or 0)
        self.gets_stuck |= _TIMES_THE_LONGEST * seconds < waited_in_vain
        return result
