"""Parses what an upstream sends back: a reply, whole or streamed, or an error's body."""

import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from agentspec.adapters.backends.remote.keys import UpstreamKey
from agentspec.adapters.backends.remote.transport import UpstreamResponse
from agentspec.adapters.wire import sse
from agentspec.adapters.wire.protocol import ReplyReader
from agentspec.core.errors import InvalidRequestError, UpstreamError
from agentspec.core.events import Event, PartDelta
from agentspec.core.jsontext import loads
from agentspec.core.request import Request


async def read_reply(
    response: UpstreamResponse, reader: ReplyReader, key: UpstreamKey, request: Request
) -> AsyncGenerator[list[Event]]:
    """Parse a response as whole JSON or as an SSE stream.

    Its first byte decides which, because servers mislabel streams, and some ignore `stream`.
    """
    chunk = b""
    while not chunk.strip():
        chunk = await response.next_bytes()
        if not chunk:
            break
    if chunk.lstrip().startswith((b"{", b"[", b"<")):
        yield parsed(lambda data: reader.whole(loads(data)), key.removed_from(await response.rest(chunk)))
        return
    sse_parser = sse.SseParser()
    # Some upstreams never close the stream. With several choices, though, one may be yet to begin.
    may_stop_early = not _has_several_choices(request)
    last_content_at = time.monotonic()
    while chunk:
        for data in sse_parser.feed(chunk):
            was_complete = reader.closing_seconds is not None
            events = parsed(reader.feed, key.removed_from(data))
            yield events
            if not was_complete or any(isinstance(event, PartDelta) for event in events):
                last_content_at = time.monotonic()
        closing_seconds = reader.closing_seconds
        if closing_seconds is None or not may_stop_early:
            chunk = await response.next_bytes()
        else:
            chunk = await response.next_bytes_within(last_content_at + closing_seconds - time.monotonic())
    for data in sse_parser.close():
        yield parsed(reader.feed, key.removed_from(data))


def parsed(read: Callable[[bytes], list[Event]], data: bytes) -> list[Event]:
    """Call `read` on data from the upstream, and report malformed data as an `UpstreamError`."""
    try:
        return read(data) if data.strip() else []
    except (ValueError, TypeError, InvalidRequestError) as error:
        sample = data[:120].decode(errors="replace")
        cause = "The upstream sent what its protocol does not allow"
        raise UpstreamError(f"{cause} ({error}): {sample!r}", cause=f"{cause}.") from None


def error_body(data: bytes) -> Any:
    try:
        return loads(data)
    except ValueError:
        return data[:500].decode(errors="replace").strip()


def _has_several_choices(request: Request) -> bool:
    if request.completion:
        return len(request.completion.prompts) * request.completion.copies > 1
    return "n" in request.untranslatable
