"""Records what was done for a request, and when. Traces, metrics and the dashboard are all made from these spans."""

import time
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from typing import Any, Literal, Protocol

from agentspec.core.errors import ApiError
from agentspec.core.events import Role

Fact = str | int | float | bool
_WaitKind = Literal["queue", "backoff"]
_ModelKind = Literal[Role, "probe", "refresh", "chat", "attempt", "prefill", "decode", _WaitKind]
Kind = Literal["agent", "step", "guess", "ahead", "request", "turn", "audit", "timing", _ModelKind]

_SHORTEST_WAIT_SECONDS = 0.05


class SpanObserver(Protocol):
    def opened(self, span: "Span") -> None: ...

    def closed(self, spans: list["Span"]) -> None:
        """Receive spans that have ended.

        A request's spans come together once it is over, so that none of this work delays the reply.
        """
        ...


class Span:
    """A timed piece of work, with facts about it. A span without an observer (`watcher`) is recorded nowhere."""

    def __init__(
        self,
        kind: Kind = "request",
        label: str = "",
        watcher: SpanObserver | None = None,
        *,
        parent: "Span | None" = None,
        timeline: str = "",
        began: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.kind = kind
        self.label = label
        self.parent = parent
        self._observer = watcher
        self.began = began or time.time()
        self.ended = 0.0
        if not timeline and parent:
            timeline = parent.timeline
        self.timeline: str = timeline
        """Spans with the same timeline are drawn together, whichever process they are from."""
        self.headers = headers or {}
        """At first, the headers that the request came with. Once open, the headers that continue its trace."""
        self.facts: dict[str, Fact] = {}
        self.details: dict[str, Any] = {}
        """What only the dashboard is told. Unlike the facts, it reaches no trace, metric or log."""
        self.later: Callable[[Span], None] | None = None
        """A function that notes the facts which take time to work out."""
        self.traced: Any = None
        """The observer's own counterpart of this span."""
        self._request: Span | None = None
        if parent:
            self._request = parent if parent.kind == "request" else parent._request
        self._ended_spans: list[Span] = []
        if watcher:
            watcher.opened(self)

    @property
    def seconds(self) -> float:
        return max(0, (self.ended or time.time()) - self.began)

    @property
    def paid(self) -> float:
        """Return the US dollars counted in this span and in no other.

        They are as a model reported its use, or as estimated for a call that was cut short.
        """
        if self.kind == "chat" or self.facts.get("estimated"):
            return float(self.facts.get("cost", 0))
        return 0

    def lineage(self) -> Iterator["Span"]:
        """Yield this span, and then each one above it."""
        yield self
        if self.parent:
            yield from self.parent.lineage()

    def inherited(self, name: str) -> Fact | None:
        """Return a fact of this span, or else of the nearest one above it."""
        return next((span.facts[name] for span in self.lineage() if name in span.facts), None)

    def child(self, kind: Kind, label: str = "", *, began: float | None = None, timeline: str = "") -> "Span":
        return Span(kind, label, self._observer, parent=self, began=began, timeline=timeline)

    def note(self, **facts: Fact | None) -> None:
        """Record facts about the span, except those that are None."""
        for name, fact in facts.items():
            if fact is not None:
                # Exporters take only the plain types.
                self.facts[name] = fact.value if isinstance(fact, StrEnum) else fact

    def note_failure(self, error: ApiError) -> None:
        self.details["status"] = error.status
        self.details["cause"] = error.cause

    def note_failed_call(self, error: ApiError) -> None:
        """Note the failure of a call to a model, which traces and metrics count as an error whatever its status."""
        self.note_failure(error)
        self.note(error=(error.code or str(error.status))[:64])

    def add_wait(self, kind: _WaitKind, label: str, began: float, ended: float | None = None) -> None:
        """Record a wait that is over as a child span, unless it was too short to notice."""
        ended = ended or time.time()
        if ended - began >= _SHORTEST_WAIT_SECONDS:
            self.child(kind, label, began=began).end(ended)

    def defer(self, work: Callable[["Span"], None]) -> None:
        """Add to the work that is put off in `later`."""
        earlier = self.later

        def both(span: Span) -> None:
            if earlier:
                earlier(span)
            work(span)

        self.later = both

    def settle(self) -> None:
        """Work out the facts that were put off in `later`. The observer calls this before it reads the facts."""
        later = self.later
        if later:
            self.later = None
            later(self)

    def end(self, at: float | None = None, /, **facts: Fact | None) -> None:
        """End the span, once. While its request is still open, it is kept to be reported with that."""
        if self.ended:
            return
        self.note(**facts)
        self.ended = at or time.time()
        if self._request and not self._request.ended:
            self._request._ended_spans.append(self)
        elif self._observer:
            spans = [*self._ended_spans, self]
            self._ended_spans = []
            self._observer.closed(spans)
