"""What was done for a request, and when. Traces, metrics and the dashboard are all made from these."""

import time
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, Literal, Protocol

from agentspec.core.events import Role

Fact = str | int | float | bool
Kind = Literal["agent", "step", "guess", "request", "turn", "audit", Role, "probe", "chat", "prefill", "decode"]


class SpanObserver(Protocol):
    def opened(self, span: "Span") -> None: ...

    def closed(self, spans: list["Span"]) -> None:
        """A request's spans come together once it is over, so that none of this work delays the reply."""
        ...


class Span:
    """One without a watcher goes nowhere."""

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
        self._watcher = watcher
        self.began = began or time.time()
        self.ended = 0.0
        self.timeline: str = timeline or (parent.timeline if parent else "")
        """Spans with the same one are drawn together, whichever process they are from."""
        self.headers = headers or {}
        """Given, those that it was asked with. Once open, those that continue its trace."""
        self.facts: dict[str, Fact] = {}
        self.later: Callable[[Span], None] | None = None
        """Notes the facts that take time to work out."""
        self.traced: Any = None
        """The watcher's own."""
        self._request: Span | None = parent and (parent if parent.kind == "request" else parent._request)
        self._held: list[Span] = []
        if watcher:
            watcher.opened(self)

    @property
    def seconds(self) -> float:
        return max(0, (self.ended or time.time()) - self.began)

    @property
    def paid(self) -> float:
        """US dollars, each counted in one span: as a model reported its use, or as estimated for a call cut short."""
        return float(self.facts.get("cost", 0)) if self.kind == "chat" or self.facts.get("estimated") else 0

    def child(self, kind: Kind, label: str = "", *, began: float | None = None, timeline: str = "") -> "Span":
        return Span(kind, label, self._watcher, parent=self, began=began, timeline=timeline)

    def note(self, **facts: Fact | None) -> None:
        for name, fact in facts.items():
            if fact is not None:
                # Exporters take only the plain types.
                self.facts[name] = fact.value if isinstance(fact, StrEnum) else fact

    def settle(self) -> None:
        """For the watcher, before it reads the facts."""
        if later := self.later:
            self.later = None
            later(self)

    def end(self, at: float | None = None, /, **facts: Fact | None) -> None:
        if self.ended:
            return
        self.note(**facts)
        self.ended = at or time.time()
        if self._request and not self._request.ended:
            self._request._held.append(self)
        elif self._watcher:
            spans = [*self._held, self]
            self._held = []
            self._watcher.closed(spans)
