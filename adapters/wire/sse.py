"""Writes and parses server-sent events, as bytes: text libraries also split lines at U+2028 and U+0085."""

from collections.abc import Callable

from agentspec.core import limits
from agentspec.core.errors import OversizedReplyError
from agentspec.core.jsontext import Json, dumps, object_or_none


def frame(data: Json, name: object = None) -> bytes:
    """Return the bytes of one event. The name may be an upstream's, so it is used only if it is printable text."""
    if isinstance(name, str) and name and name.isprintable():
        return b"event: %s\ndata: %s\n\n" % (name.encode(), dumps(data))
    return b"data: %s\n\n" % dumps(data)


class SseParser:
    """Splits a stream of bytes into the data of each event.

    Every protocol repeats the event's name in its data. Servers' errors may not, so those are wrapped.
    """

    def __init__(self, on_comment: Callable[[bytes], object] | None = None) -> None:
        self._on_comment = on_comment
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_carriage_return = False
        self._is_error = False
        self._event_bytes = 0

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._event_bytes > limits.UPSTREAM_EVENT_BYTES:
            raise OversizedReplyError
        self._event_bytes += len(chunk)
        split_line_end = self._after_carriage_return and chunk.startswith(b"\n")
        self._after_carriage_return = chunk.endswith(b"\r")
        if split_line_end:
            chunk = chunk[1:]
        *lines, rest = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines:
            lines[0] = b"".join([*self._partial, lines[0]]).removeprefix(b"\xef\xbb\xbf")
            self._partial.clear()
        self._partial.append(rest)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif line.startswith(b"error:"):  # llama.cpp's, until late 2025
                self._data.append(line[6:])
                self._is_error = True
            elif line.startswith(b"event:"):
                self._is_error = line[6:].strip() == b"error"
            elif not line:
                data = b"\n".join(self._data)
                if self._is_error:
                    events.append(_as_error(data))
                elif self._data:
                    events.append(data)
                self._data = []
                self._is_error = False
                self._event_bytes = 0
            elif self._on_comment and line.startswith(b":"):
                self._on_comment(line)
        return events

    def close(self) -> list[bytes]:
        """Return the data of a last event that lacks its blank line."""
        return self.feed(b"\r\r")


def _as_error(data: bytes) -> bytes:
    """Return the data of an error event as a JSON object with an `error` field."""
    parsed = object_or_none(data)
    if parsed and parsed.get("error"):
        return data
    return dumps({"type": "error", "error": parsed or data.decode(errors="replace").strip() or "The upstream failed."})
