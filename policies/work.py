"""One model's work on a turn, measured as it happens."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace

from agentspec.config import LocalModelSettings, RemoteModelSettings
from agentspec.core.backend import Backend
from agentspec.core.errors import ApiError
from agentspec.core.estimate import estimate_text, estimate_tokens
from agentspec.core.events import Attempt, Event, Finish, PartDelta, Role, Usage
from agentspec.core.request import Request
from agentspec.core.spans import Span
from agentspec.telemetry.prices import cost_of


@dataclass(frozen=True, slots=True)
class PricedBackend:
    """A policy's weak or strong side."""

    backend: Backend
    entry: LocalModelSettings | RemoteModelSettings
    """If the backend is itself a policy: its strong model."""
    keeps_books: bool = False
    """It is a cascade or review, which accounts for its own calls."""

    def model(self, request: Request) -> str:
        return self.entry.model or request.model

    def cost(self, request: Request, usage: Usage) -> float | None:
        return cost_of(usage, self.entry, self.model(request))


class ModelCall:
    def __init__(self, member: PricedBackend, role: Role, request: Request, turn: Span, likely_cached: int) -> None:
        self.role = role
        self.outcome = "cancelled"
        self.usage = Usage()
        self.seconds = 0.0
        self.cost: float | None = 0
        self.finish: Finish | None = None
        self.measured = False
        """Its usage is the model's own count, not our estimate."""
        self.added_tokens = estimate_text(request.postscript or "")
        """Of its input, what is not the conversation."""
        self._span = turn.child(role, member.model(request))
        self.request = replace(request, span=self._span)
        self._member = member
        self._likely_cached = likely_cached
        self._written: list[str] = []
        self._error: str | None = None
        self._ended = 0.0

    @asynccontextmanager
    async def streamed(self) -> AsyncIterator[AsyncGenerator[Event]]:
        with self.timed():
            async with aclosing(self._events()) as events:
                yield events

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        refused = False
        try:
            yield
        except ApiError as error:
            self.outcome = "failed"
            self._error = error.code or str(error.status)
            refused = not self._written
            raise
        finally:
            self.seconds = time.perf_counter() - started
            self._ended = time.time()
            if not refused:
                self._settle()

    @property
    def prompt(self) -> Usage:
        """Its input as it would have been for the conversation alone."""
        return self.without_postscript(self.usage)

    def without_postscript(self, usage: Usage) -> Usage:
        tokens = max(0, usage.input_tokens - self.added_tokens)
        cached = min(usage.cached_tokens, tokens)
        return Usage(tokens, 0, cached, min(usage.cache_write_tokens, tokens - cached))

    @property
    def attempt(self) -> Attempt:
        return Attempt(self._member.model(self.request), self.usage, self.seconds, self.role, self.outcome, self.cost)

    def end_span(self) -> None:
        """Some time after the work ended, since a draft's outcome comes with its review."""
        usage = self.usage
        self._span.note(
            input_tokens=usage.input_tokens, cached_tokens=usage.cached_tokens, output_tokens=usage.output_tokens
        )
        estimated = not (self.measured or self._member.keeps_books)
        self._span.end(self._ended, outcome=self.outcome, cost=self.cost, estimated=estimated, error=self._error)

    async def _events(self) -> AsyncGenerator[Event]:
        async with aclosing(self._member.backend.stream(self.request)) as events:
            async for event in events:
                if isinstance(event, PartDelta):
                    self._written.append(event.text)
                elif isinstance(event, Finish):
                    self.finish = event
                    self.usage = replace(event.usage, native=None)
                yield event

    def _settle(self) -> None:
        self.measured = self.usage.input_tokens > 0
        if not self.measured:
            # It was cut short, or the server counts nothing. It is billed all the same.
            tokens = estimate_tokens(self.request)
            self.usage = Usage(tokens, estimate_text("".join(self._written)), min(tokens, self._likely_cached))
        if self.finish and self.finish.path:
            costs = [attempt.cost for attempt in self.finish.attempts]
            self.cost = None if None in costs else sum(filter(None, costs))
        else:
            self.cost = self._member.cost(self.request, self.usage)
