"""Mirrors spans in OpenTelemetry, and carries a trace from one process to the next."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agentspec.core.spans import Span
from agentspec.telemetry import conventions

# Not the configured propagators: an application's baggage is no business of a provider's.
_PROPAGATOR = TraceContextTextMapPropagator()
_SENDING = ("step", "chat")


class TraceRecorder:
    def __init__(self, provider: TracerProvider | None) -> None:
        """Trace with `provider`, or with the application's provider if that is None."""
        self._tracer = trace.get_tracer("agentspec", tracer_provider=provider)

    def opened(self, span: Span) -> None:
        span.traced = self._tracer.start_span(
            conventions.name_of(span),
            _parent_of(span),
            conventions.SPAN_KINDS.get(span.kind, SpanKind.INTERNAL),
            conventions.opening_attributes(span),
            start_time=int(span.began * 1e9),
        )
        headers: dict[str, str] = {}
        span.headers = headers
        if span.kind in _SENDING:
            _PROPAGATOR.inject(headers, trace.set_span_in_context(span.traced, Context()))

    def closed(self, span: Span) -> None:
        if span.traced.is_recording():
            span.traced.set_attributes(conventions.attributes(span, span.facts))
            if "error" in span.facts:
                span.traced.set_status(StatusCode.ERROR)
            span.traced.end(int(span.ended * 1e9))


@contextmanager
def made_current(span: Span) -> Iterator[None]:
    """Make the span OpenTelemetry's current one, so that the application's own spans go under it."""
    token = context.attach(trace.set_span_in_context(span.traced))
    try:
        yield
    finally:
        context.detach(token)


def _parent_of(span: Span) -> Context | None:
    """Return the context of a span's parent. None stands for the application's current span."""
    if span.parent is None:
        if span.kind == "request":
            return _PROPAGATOR.extract(span.headers, Context())
        return None
    if span.kind == "step" and trace.get_current_span().get_span_context().is_valid:
        return None
    return trace.set_span_in_context(span.parent.traced, Context())
