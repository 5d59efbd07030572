"""Streams a reply as it is generated, and keeps the connection alive during pauses."""

import asyncio
import time
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from agentspec.adapters.wire.protocol import ReplyWriter
from agentspec.server.exchange import HttpExchange


@dataclass(frozen=True, slots=True)
class KeepAliveTimings:
    hold: float = 15
    """Seconds that the headers wait for the first content, so that an early error keeps its status."""
    keep_alive: float = 5
    """Seconds of silence, after that, between keep-alive events."""


class KeepAliveStream:
    def __init__(self, exchange: HttpExchange, writer: ReplyWriter, timings: KeepAliveTimings) -> None:
        self._exchange = exchange
        self._writer = writer
        self._timings = timings
        self._keep_alive_at = time.monotonic() + timings.hold
        # Events carry sequence numbers, so they must go out in the order in which they were made.
        self._send_lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._exchange.failure_event = self._writer.failure
        self._keep_alive_task = asyncio.create_task(self._send_keep_alives())
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._keep_alive_task.cancel()

    async def send(self, data: bytes) -> None:
        async with self._send_lock:
            await self._exchange.stream(data)
        self._keep_alive_at = time.monotonic() + self._timings.keep_alive

    async def _send_keep_alives(self) -> None:
        while True:
            await asyncio.sleep(min(self._timings.keep_alive, self._keep_alive_at - time.monotonic()))
            if time.monotonic() >= self._keep_alive_at:
                await self.send(self._writer.keep_alive())
