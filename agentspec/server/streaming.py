"""Sends a reply as it is written, and keeps the connection alive while nothing is."""

import asyncio
import time
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from agentspec.adapters.wire.protocol import ReplyWriter
from agentspec.server.exchange import HttpExchange


@dataclass(frozen=True, slots=True)
class StreamTimings:
    hold: float = 15
    """Seconds that the headers wait for the first content, so that an early error keeps its status."""
    keep_alive: float = 5
    """Seconds of silence, after that, between signs of life."""


class KeepAliveStream:
    def __init__(self, exchange: HttpExchange, writer: ReplyWriter, patience: StreamTimings) -> None:
        self._exchange = exchange
        self._writer = writer
        self._patience = patience
        self._due = time.monotonic() + patience.hold
        # Events carry sequence numbers, so they must go out in the order in which they were made.
        self._sending = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._exchange.failure_event = self._writer.failure
        self._watch = asyncio.create_task(self._fill_silence())
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._watch.cancel()

    async def send(self, data: bytes) -> None:
        async with self._sending:
            await self._exchange.stream(data)
        self._due = time.monotonic() + self._patience.keep_alive

    async def _fill_silence(self) -> None:
        while True:
            await asyncio.sleep(min(self._patience.keep_alive, self._due - time.monotonic()))
            if time.monotonic() >= self._due:
                await self.send(self._writer.keep_alive())
