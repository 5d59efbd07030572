"""Limits the rate and the concurrency of requests to one upstream, first come first served."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asyncio_throttle.throttler import Throttler

from agentspec.core.errors import QueueFullError
from agentspec.core.spans import Span


class UpstreamRateLimiter:
    def __init__(
        self, name: str, per_minute: int | None, concurrency: int | None, max_queue: int, minute: float = 60
    ) -> None:
        self._name = name
        self._max_queue = max_queue
        self._rate = Throttler(per_minute, minute) if per_minute else None
        self._concurrency = concurrency or 2**31
        self._slots = asyncio.Semaphore(self._concurrency)
        # The throttler polls and is unfair, so only the head of this queue ever waits on it.
        self._queue_lock = asyncio.Lock()
        self._waiting = 0
        self._in_progress = 0

    @property
    def has_room(self) -> bool:
        """Return whether an optional request may be sent: it would use up no rate limit, and leave a slot free."""
        return self._rate is None and not self._waiting and self._in_progress + 2 <= self._concurrency

    @asynccontextmanager
    async def turn(self, *, may_wait: bool = True, span: Span | None = None) -> AsyncIterator[None]:
        """Wait in the queue, and hold a slot for the length of the block. Raise a 429 in place of a forbidden wait."""
        if self._waiting >= self._max_queue:
            raise QueueFullError(self._name, self._waiting)
        self._waiting += 1
        joined_at = time.time()
        try:
            async with asyncio.timeout(None if may_wait else 0), self._queue_lock:
                await self._acquire()
        except TimeoutError:
            raise QueueFullError(self._name, self._waiting) from None
        finally:
            self._waiting -= 1
            if span:
                span.add_wait("queue", self._name, joined_at)
        self._in_progress += 1
        try:
            yield
        finally:
            self._in_progress -= 1
            self._slots.release()

    async def _acquire(self) -> None:
        # The rate comes last, so that it counts a request when it is really sent.
        await self._slots.acquire()
        try:
            if self._rate:
                await self._rate.acquire()
        except BaseException:
            self._slots.release()
            raise
