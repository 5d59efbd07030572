"""Calls to models, timed on one clock and billed as they happen."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from agentspec.config import Config, DraftingSettings, LocalModelSettings, RemoteModelSettings
from agentspec.core.backend import Backend
from agentspec.core.errors import ApiError
from agentspec.core.estimate import estimate_text, estimate_tokens
from agentspec.core.events import Event, Finish, PartDelta, ReplyMetadata, Role, Usage
from agentspec.core.outcomes import CallOutcome
from agentspec.core.request import Request
from agentspec.core.spans import Span
from agentspec.policies.record import CallRecord
from agentspec.telemetry.prices import cost_of

Clock = Callable[[], float]


@dataclass(frozen=True, slots=True)
class BackendWithPrice:
    """A backend with the settings that give its model's name and price."""

    backend: Backend
    entry: LocalModelSettings | RemoteModelSettings
    """If the backend is itself a policy, these are the settings of its principal."""
    keeps_own_accounts: bool = False
    """The backend is a cascade or a review, which accounts for its own calls."""
    pooled: Mapping[str, "BackendWithPrice"] = field(default_factory=dict)
    """If the backend is a pool, this gives the model's name and price for each entry that may answer."""

    def model(self, request: Request) -> str:
        return self.entry.model or request.model

    def cost(self, request: Request, usage: Usage) -> float | None:
        return cost_of(usage, self.entry, self.model(request))


def with_price(backend: Backend, name: str, config: Config) -> BackendWithPrice:
    """Pair the backend of an entry with what the config says of its models."""
    pooled = {member: with_price(backend, member, config) for member in config.pooled_entries(name) if member != name}
    keeps_own_accounts = isinstance(config.models[name], DraftingSettings)
    return BackendWithPrice(backend, config.model_behind(name), keeps_own_accounts, pooled)


class ModelCall:
    """One call to a model while it is under way. The policy sets its `outcome`."""

    def __init__(
        self, model: BackendWithPrice, role: Role, request: Request, parent: Span, likely_cached: int, clock: Clock
    ) -> None:
        self.role = role
        self.outcome = CallOutcome.CANCELLED
        self.usage = Usage()
        self.finish: Finish | None = None
        self.added_tokens = estimate_text(request.postscript or "")
        self._span = parent.child(role, model.model(request))
        self.request = replace(request, span=self._span)
        self._model = model
        self._likely_cached = likely_cached
        self._clock = clock
        self._started = self._ended = clock()
        self._wall_time_at_end = 0.0
        self._first_token_seconds: float | None = None
        self._written: list[str] = []
        self._prompt: Usage | None = None
        """The prompt's count, if it came before the reply."""
        self._error: str | None = None
        self._cost: float | None = 0
        self._is_measured = False

    @asynccontextmanager
    async def streamed(self) -> AsyncIterator[AsyncGenerator[Event]]:
        """Stream the model's reply. Leaving the block before its end cancels the call."""
        with self.timed():
            async with aclosing(self._events()) as events:
                yield events

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Time and bill work that is not a stream. The block sets `usage`."""
        self._started = self._clock()
        was_refused = False
        try:
            yield
        except ApiError as error:
            self.outcome = CallOutcome.FAILED
            self._error = error.code or str(error.status)
            self._span.note_failure(error)
            was_refused = not self._written
            raise
        finally:
            self._ended = self._clock()
            self._wall_time_at_end = time.time()
            self._span.label = self._answering.model(self.request)
            if not was_refused:
                self._bill()

    def record(self) -> CallRecord:
        return CallRecord(
            role=self.role,
            model=self._answering.model(self.request),
            outcome=self.outcome,
            usage=self.usage,
            started=self._started,
            ended=self._ended,
            cost=self._cost,
            is_measured=self._is_measured,
            added_tokens=self.added_tokens,
            finished_reply=self.finish is not None,
            inner_path=self.finish.path if self.finish else None,
            first_token_seconds=self._first_token_seconds,
        )

    def end_span(self) -> None:
        """End the call's span at the time when the call ended. A draft's outcome is known only after its review."""
        usage = self.usage
        self._span.note(
            input_tokens=usage.input_tokens, cached_tokens=usage.cached_tokens, output_tokens=usage.output_tokens
        )
        estimated = not (self._is_measured or self._answering.keeps_own_accounts)
        self._span.end(
            self._wall_time_at_end, outcome=self.outcome, cost=self._cost, estimated=estimated, error=self._error
        )

    @property
    def _answering(self) -> BackendWithPrice:
        """Return the model that took the call. A pool notes its member on the span, even if the call is cut short."""
        return self._model.pooled.get(str(self._span.facts.get("member", "")), self._model)

    async def _events(self) -> AsyncGenerator[Event]:
        async with aclosing(self._model.backend.stream(self.request)) as events:
            async for event in events:
                if isinstance(event, PartDelta):
                    if self.request.stream and not self._written:
                        self._first_token_seconds = self._clock() - self._started
                    self._written.append(event.text)
                elif isinstance(event, ReplyMetadata) and event.prompt and event.prompt.input_tokens:
                    self._prompt = event.prompt
                elif isinstance(event, Finish):
                    self.finish = event
                    self.usage = replace(event.usage, native=None)
                yield event

    def _bill(self) -> None:
        self._is_measured = self.usage.input_tokens > 0
        if not self._is_measured:
            # The call was cut short, or the server counts nothing. The provider bills it all the same.
            tokens = estimate_tokens(self.request)
            prompt = self._prompt or Usage(tokens, cached_tokens=min(tokens, self._likely_cached))
            self.usage = replace(prompt, output_tokens=estimate_text("".join(self._written)), native=None)
        if self.finish and self.finish.path:
            costs = [attempt.cost for attempt in self.finish.attempts]
            self._cost = None if None in costs else sum(filter(None, costs))
        else:
            self._cost = self._answering.cost(self.request, self.usage)


class ModelCalls:
    """The calls of one turn. Any number may run at once, and leaving the `async with` block cancels the rest."""

    def __init__(self, span: Span, clock: Clock | None = None) -> None:
        self.span = span
        self._clock = clock or time.perf_counter
        self._calls: list[ModelCall] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def add(self, role: Role, model: BackendWithPrice, request: Request, likely_cached: int = 0) -> ModelCall:
        """Make a call that starts when it is streamed. `likely_cached` prices it if it is cut short."""
        call = ModelCall(model, role, request, self.span, likely_cached, self._clock)
        self._calls.append(call)
        return call

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work beside the caller's own, until it ends or the turn does. Only the task's result shows its errors."""
        task = asyncio.create_task(work)
        self._tasks.append(task)
        return task

    def find(self, role: Role) -> ModelCall | None:
        return next((call for call in self._calls if call.role == role), None)

    def finished(self) -> tuple[CallRecord, ...]:
        return tuple(call.record() for call in self._calls)

    def end_spans(self) -> None:
        for call in self._calls:
            call.end_span()
