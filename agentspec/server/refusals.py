"""Records the requests that are refused before they reach a handler, so that the dashboard can list them."""

import asyncio
import secrets
import time
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from agentspec.core.errors import ApiError
from agentspec.core.jsontext import object_or_none
from agentspec.core.spans import Span, SpanObserver

_ROUTE = "(refused)"
"""Stands in place of the route in spans and metrics, since anyone could make up paths without end."""

# Anyone can be refused, so both the work for a refusal and the rate at which they push out other requests are small.
_MOST_LISTED_AT_ONCE = 200
_LISTED_PER_SECOND = 0.2
_LARGEST_BODY = 2_000_000
_BODY_SECONDS = 1
_WORTH_READING = (401, 403, 404, 405)


class RefusalRecorder:
    def __init__(self, observer: SpanObserver) -> None:
        self._observer = observer
        self._allowance = float(_MOST_LISTED_AT_ONCE)
        self._allowance_at = time.monotonic()

    async def record(self, scope: Scope, receive: Receive, error: ApiError) -> None:
        """Record a refused POST or WebSocket. A browser's and a probe's GETs would only be noise."""
        if scope.get("method", "POST") != "POST":
            return
        span = Span("request", _ROUTE, self._observer, timeline=secrets.token_hex(8))
        span.note_failure(error)
        span.details["url_path"] = scope["path"]
        if not self._take_allowance():
            span.details["is_unlisted"] = True
        elif scope["type"] == "http" and error.status in _WORTH_READING:
            span.details["model"] = await _model_in(Request(scope, receive))
        span.end(status=error.status)

    def _take_allowance(self) -> bool:
        now = time.monotonic()
        earned = (now - self._allowance_at) * _LISTED_PER_SECOND
        self._allowance = min(_MOST_LISTED_AT_ONCE, self._allowance + earned)
        self._allowance_at = now
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True


async def _model_in(http: Request) -> str | None:
    """Return the model that a request asks for, if its body is small, plain and quick to arrive."""
    length = http.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _LARGEST_BODY:
        return None
    body = None
    with suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(_BODY_SECONDS):
            body = object_or_none(await http.body(), exact=False)
    model = (body or {}).get("model")
    return model if isinstance(model, str) else None
