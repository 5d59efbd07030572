"""How much one upstream is asked at once, first come first served."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asyncio_throttle.throttler import Throttler

from agentspec.core.errors import QueueFullError


class UpstreamRateLimiter:
    def __init__(
        self, name: str, per_minute: int | None, concurrency: int | None, max_queue: int, minute: float = 60
    ) -> None:
        self._name = name
        self._max_queue = max_queue
        self._rate = Throttler(per_minute, minute) if per_minute else None
        self._concurrency = concurrency or 2**31
        self._places = asyncio.Semaphore(self._concurrency)
        # The throttler polls and is unfair, so only the head of this queue ever waits on it.
        self._door = asyncio.Lock()
        self._waiting = self._open = 0

    @property
    def has_room(self) -> bool:
        """For a request that can be done without: it uses up no rate, and leaves a place free."""
        return self._rate is None and not self._waiting and self._open + 2 <= self._concurrency

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if self._waiting >= self._max_queue:
            raise QueueFullError(self._name, self._waiting)
        self._waiting += 1
        try:
            async with self._door:
                await self._enter()
        finally:
            self._waiting -= 1
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1
            self._places.release()

    async def _enter(self) -> None:
        # The rate comes last, so that it counts a request when it is really sent.
        await self._places.acquire()
        try:
            if self._rate:
                await self._rate.acquire()
        except BaseException:
            self._places.release()
            raise
