"""Reads an upstream's Completions reply."""

from typing import Any

from agentspec.adapters.wire.chat.reader import read_usage, reason_of
from agentspec.adapters.wire.completions.request import PROTOCOL
from agentspec.adapters.wire.errors import is_error, read_error
from agentspec.adapters.wire.fields import JsonFieldReader, others
from agentspec.adapters.wire.sequencer import ReplyPartSequencer
from agentspec.core.errors import UpstreamError
from agentspec.core.events import Event, Finish, PassthroughEvent, ReplyMetadata, Usage
from agentspec.core.jsontext import Json, loads
from agentspec.core.messages import Text
from agentspec.core.wire import OriginalJson


class CompletionsReplyReader:
    """Passes on each piece of a choice as it came. The first choice is also the reply's text, for the traces."""

    def __init__(self) -> None:
        self._out = ReplyPartSequencer()
        self._text = self._out.open(0, Text(""))
        self._reply_info: Json = {}
        self._reasons: dict[int, str | None] = {}
        self._usage = Usage()

    @property
    def closing_seconds(self) -> float | None:
        if self._reasons and None not in self._reasons.values():
            return 3
        return None

    def whole(self, body: Any) -> list[Event]:
        self._read(JsonFieldReader(body))
        return self._finish()

    def feed(self, data: bytes) -> list[Event]:
        if data.strip() == b"[DONE]":
            return self._finish()
        self._read(JsonFieldReader(loads(data)))
        return self._out.take()

    def close(self) -> list[Event]:
        if None in self._reasons.values():
            raise UpstreamError("The upstream's stream ended before its reply did.")
        return self._finish()

    def _read(self, chunk: JsonFieldReader) -> None:
        if is_error(chunk.raw):
            raise read_error(PROTOCOL, chunk.raw)
        reply_info = others(chunk.raw, ("choices", "usage"))
        if reply_info != self._reply_info:
            self._reply_info = reply_info
            self._out.add(ReplyMetadata(native=OriginalJson(PROTOCOL, reply_info)))
        if chunk.raw.get("usage"):
            self._usage = read_usage(chunk.child("usage"))
        for choice in chunk.children("choices"):
            index = choice.integer("index") or 0
            text = choice.text("text", "")
            self._reasons[index] = choice.get("finish_reason", str) or self._reasons.get(index)
            self._out.add(PassthroughEvent("text", native=OriginalJson(PROTOCOL, choice.raw)))
            if index == 0:
                self._out.write(self._text, text)

    def _finish(self) -> list[Event]:
        if not self._reasons:
            raise UpstreamError("The upstream's reply is empty.")
        return self._out.finish(Finish(reason_of(self._reasons.get(0)), self._usage))
