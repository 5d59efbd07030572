"""Hands every span to the traces, the metrics and the dashboard. Nothing that goes wrong here reaches a request."""

import asyncio
import logging
from contextlib import suppress
from contextvars import Context

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import INVALID_SPAN, TracerProvider

from agentspec.core.spans import Span
from agentspec.state.store import Store
from agentspec.telemetry.conversations import ConversationTotals
from agentspec.telemetry.metrics import MetricsRecorder
from agentspec.telemetry.spending import ClientSpending
from agentspec.telemetry.timelines.log import TimelineWriter
from agentspec.telemetry.timelines.pieces import piece_of
from agentspec.telemetry.traces import TraceRecorder
from agentspec.telemetry.traffic import TrafficCounter

log = logging.getLogger(__name__)

_ON_THE_AGENTS_THREAD = ("agent", "step")


class TelemetryObserver:
    def __init__(
        self,
        store: Store,
        tracers: TracerProvider | None = None,
        meters: MeterProvider | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """Record to the given providers, or else to the application's. No provider is installed.

        In an agent's own process, `loop` is the one on which the store is used.
        """
        self._loop = loop
        self._traces = TraceRecorder(tracers)
        self._metrics = MetricsRecorder(meters)
        self._traffic = TrafficCounter(store)
        self._timelines = TimelineWriter(store)
        self._conversations = ConversationTotals(store)
        self.spending = ClientSpending(store)

    def opened(self, span: Span) -> None:
        try:
            self._traces.opened(span)
        except Exception:
            log.exception("A span was not traced")
            span.traced = INVALID_SPAN
            span.headers = {}

    def closed(self, spans: list[Span]) -> None:
        try:
            for span in spans:
                span.settle()
                self._traces.closed(span)
                self._metrics.record(span)
            if spans[-1].kind not in _ON_THE_AGENTS_THREAD:
                self._traffic.record(spans)
                self._add_to_timeline(spans)
                self._conversations.record(spans)
                self.spending.record(spans)
            elif spans[-1].kind == "step" and self._loop:
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._add_to_timeline, spans, context=Context())
        except Exception:
            log.exception("A span was not recorded")

    async def aclose(self) -> None:
        await self._traffic.aclose()
        await self._timelines.aclose()
        await self._conversations.aclose()
        await self.spending.aclose()

    def _add_to_timeline(self, spans: list[Span]) -> None:
        piece = piece_of(spans)
        if piece:
            self._timelines.add(piece)
