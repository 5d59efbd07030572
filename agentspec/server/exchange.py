"""Handles one POST and its response in plain ASGI.

Starlette would notice that a client has left only when it next writes.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from agentspec.adapters.wire import guesses
from agentspec.adapters.wire.callers import caller_in
from agentspec.adapters.wire.protocol import Codec
from agentspec.core.errors import ApiError
from agentspec.core.jsontext import dumps
from agentspec.core.messages import ToolCall
from agentspec.core.spans import Span, SpanObserver
from agentspec.server.body import read_json
from agentspec.server.request_log import ABANDONED, log_request

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w-]{8,64}", re.ASCII)
_CONVERSATION_HEADERS = ("x-claude-code-session-id", "session-id", "session_id", "x-session-id")
_LONGEST_ID = 128
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class HttpExchange:
    """One HTTP request, and the means to send its response whole or as a stream."""

    def __init__(self, http: HttpRequest, send: Send, codec: Codec, span: Span) -> None:
        self.http = http
        self.codec = codec
        self.span = span
        self.headers: dict[str, str] = {}
        """The response's headers, which can be changed until it has begun."""
        self.streaming = False
        self.answered = False
        self.failure_event: Callable[[ApiError], bytes] | None = None
        """Encodes an error as an event, for a stream whose status has already been sent."""
        self.caller = caller_in(http.scope)
        self.body_bytes = 0
        self._send = send

    async def send_guess(self, call: ToolCall) -> None:
        """Send a guessed call ahead of a non-streaming reply, which will then follow in an envelope event."""
        if not self.streaming:
            self.streaming = True
            await self._send_headers(200, _STREAM_HEADERS | {guesses.ENVELOPE_HEADER: "true"})
        await self.stream(guesses.write_guess(call))

    async def send_whole(self, body: bytes, status: int = 200) -> None:
        if self.streaming:
            await self.stream(guesses.write_envelope(status, self.headers, body), last=True)
            return
        await self._send_headers(status, {"content-type": "application/json", "content-length": str(len(body))})
        await self._send({"type": "http.response.body", "body": body})
        self.answered = True

    async def stream(self, data: bytes, *, last: bool = False) -> None:
        if not self.streaming:
            self.streaming = True
            await self._send_headers(200, _STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self.answered = last

    async def fail(self, error: ApiError) -> None:
        if self.streaming and self.failure_event:
            await self.stream(self.failure_event(error), last=True)
        else:
            self.headers = dict(error.headers)
            await self.send_whole(dumps(self.codec.write_error(error)), error.status)

    async def _send_headers(self, status: int, headers: Mapping[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in {**self.headers, **headers}.items()]
        encoded.append((guesses.ID_HEADER.encode(), self.span.timeline.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})


class ApiEndpoint:
    """Runs a handler, writes its errors in the codec's form, and cancels it if the client leaves."""

    def __init__(
        self, codec: Codec, handler: Callable[[HttpExchange, Any], Awaitable[None]], observer: SpanObserver
    ) -> None:
        self._codec = codec
        self._handler = handler
        self._observer = observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        request_id = http.headers.get(guesses.ID_HEADER, "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(8)
        span = Span("request", scope["path"], self._observer, timeline=request_id, headers=http.headers)
        conversations = (http.headers.get(name, "")[:_LONGEST_ID] for name in _CONVERSATION_HEADERS)
        span.note(conversation=next(filter(None, conversations), None))
        exchange = HttpExchange(http, send, self._codec, span)
        failure = None
        try:
            body, exchange.body_bytes = await read_json(http)
            if isinstance(body, dict) and isinstance(body.get("model"), str):
                span.details["model"] = body["model"]  # for a request that fails before it is decoded
            await self._handle(exchange, body)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # only the server's shutdown cancels this task
            failure = ApiError("agentspec is shutting down.", 503)
        except ApiError as error:
            failure = error
        except Exception:
            log.exception("A request failed")
            failure = ApiError("agentspec failed on this request. Its log has the details.", 500)
        try:
            if failure:
                await exchange.fail(failure)
        finally:
            if failure:
                status = failure.status
                span.note_failure(failure)
            elif exchange.answered:
                status = 200
            else:
                status = ABANDONED
            span.end(status=status, error=str(status) if status >= 500 else None)
            log_request(span, failure.message if failure else None)

    async def _handle(self, exchange: HttpExchange, body: Any) -> None:
        handling = asyncio.ensure_future(self._handler(exchange, body))
        disconnect = asyncio.ensure_future(exchange.http.receive())
        try:
            await asyncio.wait([handling, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            if handling.cancel():
                await asyncio.wait([handling])
        if not handling.cancelled():
            handling.result()
