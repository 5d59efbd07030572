"""Reads an upstream's Chat Completions reply."""

import re
from dataclasses import replace
from typing import Any

from agentspec.adapters.wire import openai
from agentspec.adapters.wire.chat.request import PROTOCOL, REASONING_FIELDS, read_reasoning
from agentspec.adapters.wire.errors import is_error, read_error
from agentspec.adapters.wire.fields import JsonFieldReader, others
from agentspec.adapters.wire.sequencer import ReplyPartSequencer, UnfinishedReplyPart
from agentspec.core.errors import UpstreamError
from agentspec.core.events import Event, Finish, FinishReason, Logprobs, PassthroughEvent, ReplyMetadata, Usage, filled
from agentspec.core.jsontext import Json, dumps, loads
from agentspec.core.messages import Reasoning, RefusalText, Text, ToolCall, new_call_id
from agentspec.core.wire import OriginalJson

_FINISHED = re.compile(r"stop(_sequence)?|tool_(calls?|use)|function_call|end(_turn)?|eos(_token)?|completed?|finished")
_FILTERED = re.compile(r"filter|safety|recitation|sensitive|prohibited|blocklist|refusal")
_FAILED = re.compile(r"error|abort|cancel|timeout|insufficient_system_resource|malformed")
_CONTENT_FIELDS = ("audio", "images", "function_call")
_CHUNK_FIELDS = {"choices", "usage", "object", "obfuscation"}
_CHOICE_FIELDS = {"index", "delta", "logprobs", "finish_reason"}
_DELTA_FIELDS = {"role", "content", "refusal", "tool_calls", *REASONING_FIELDS}
_TEXT = Text("")
_REFUSAL = RefusalText("")


def reason_of(stated: str | None) -> FinishReason:
    """Translate an upstream's `finish_reason`. An unknown one counts as a reply cut short, never as a finished one."""
    if stated is None or _FINISHED.fullmatch(stated.lower()):
        return "stop"
    return "content_filter" if _FILTERED.search(stated.lower()) else "length"


class ChatReplyReader:
    def __init__(self) -> None:
        self._out = ReplyPartSequencer()
        self._reply_info: Json = {}
        self._text_part: UnfinishedReplyPart | None = None
        self._last_call: UnfinishedReplyPart | None = None
        self._reason: str | None = None
        self._usage = Usage()

    @property
    def closing_seconds(self) -> float | None:
        if self._reason is None:
            return None
        if self._usage.output_tokens:
            return 1
        # Some servers give a reason with each call, so without the usage a reply of calls is less surely over.
        return 6 if self._reason == "tool_calls" else 3

    def whole(self, body: Any) -> list[Event]:
        reply = JsonFieldReader(body)
        choices = []
        for choice in reply.children("choices"):
            message = choice.child("message")
            calls = [call.raw | {"index": index} for index, call in enumerate(message.children("tool_calls"))]
            delta = dict(message.raw)
            if calls:
                delta["tool_calls"] = calls
            choices.append(others(choice.raw, ["message"]) | {"delta": delta})
        self._read(JsonFieldReader(reply.raw | {"choices": choices}))
        return self._finish()

    def feed(self, data: bytes) -> list[Event]:
        if data.strip() == b"[DONE]":
            return self._finish()
        self._read(JsonFieldReader(loads(data)))
        return self._out.take()

    def close(self) -> list[Event]:
        if self._reason is None:
            raise UpstreamError("The upstream's stream ended before its reply did.")
        return self._finish()

    def _finish(self) -> list[Event]:
        if self._reason in (None, "tool_calls") and not self._out.parts_by_key:
            raise UpstreamError("The upstream's reply is empty.")
        native = OriginalJson(PROTOCOL, {"finish_reason": self._reason})
        finish = Finish(reason_of(self._reason), self._usage, native=native)
        return self._out.finish(finish, stated=self._reason is not None)

    def _read(self, chunk: JsonFieldReader) -> None:
        if is_error(chunk.raw):
            raise read_error(PROTOCOL, chunk.raw)
        reply_info = others(chunk.raw, _CHUNK_FIELDS)
        if reply_info != self._reply_info:
            self._reply_info = reply_info
            self._out.add(ReplyMetadata(native=OriginalJson(PROTOCOL, reply_info)))
        if chunk.raw.get("usage"):
            earlier_input_tokens = self._usage.input_tokens
            self._usage = read_usage(chunk.child("usage"))
            if self._usage.input_tokens != earlier_input_tokens and not self._out.parts_by_key:
                self._out.add(ReplyMetadata(prompt=self._usage))
        for choice in chunk.children("choices"):
            if choice.raw.get("index"):
                self._out.pass_through(None, OriginalJson(PROTOCOL, choice.raw))
            else:
                self._read_choice(choice)

    def _read_choice(self, choice: JsonFieldReader) -> None:
        if choice.raw.get("error"):
            raise read_error(PROTOCOL, choice.raw)
        delta = choice.child("delta")
        self._pass_unknown(choice.raw, delta.raw)
        if choice.raw.get("logprobs"):
            entries = choice.child("logprobs").children("content")
            if entries:
                self._out.add(Logprobs(tuple(map(openai.read_logprob, entries))))
        reasoning = read_reasoning(delta)
        if reasoning:
            self._write_text(reasoning, reasoning.text)
        content = delta.get("content", str, list)
        if isinstance(content, list):
            self._read_content_list(delta)
        else:
            self._write_text(_TEXT, content)
        self._write_text(_REFUSAL, delta.get("refusal", str))
        if delta.raw.get("tool_calls"):
            for call in delta.children("tool_calls"):
                self._read_call(call)
        reason = choice.get("finish_reason", str)
        if reason and reason != "null":
            if _FAILED.search(reason.lower()):
                raise UpstreamError(f"The upstream gave up on the reply, with the finish_reason {reason!r}.")
            # Some servers send "stop" with the usage, after the real reason.
            if reason != "stop" or not self._reason:
                self._reason = reason

    def _pass_unknown(self, choice: Json, delta: Json) -> None:
        """Pass on the fields of a choice that we do not know, for a client of the same protocol."""
        if choice.keys() <= _CHOICE_FIELDS and delta.keys() <= _DELTA_FIELDS:
            return
        choice_extras = others(choice, _CHOICE_FIELDS)
        delta_extras = others(delta, _DELTA_FIELDS)
        if any(value is not None for value in (*choice_extras.values(), *delta_extras.values())):
            native = OriginalJson(PROTOCOL, {"index": 0, "delta": delta_extras, "finish_reason": None} | choice_extras)
            content_field = next((name for name in _CONTENT_FIELDS if delta_extras.get(name)), None)
            self._out.add(PassthroughEvent(content_field, native=native))

    def _read_content_list(self, delta: JsonFieldReader) -> None:
        """Read content that is a list of typed chunks, which Mistral's reasoning models send in place of a string."""
        for piece in delta.children("content"):
            for thought in piece.children("thinking"):
                self._write_text(Reasoning(""), thought.get("text", str))
            self._write_text(_TEXT, piece.get("text", str))

    def _write_text(self, kind: Text | Reasoning, text: str | None) -> None:
        if not text:
            return
        if self._text_part is None or self._text_part.closed or type(self._text_part.part) is not type(kind):
            self._out.close_finished()
            self._text_part = self._out.open(Text, filled(kind, ""))
        self._out.write(self._text_part, text)

    def _read_call(self, call: JsonFieldReader) -> None:
        freeform = "custom" in call.raw and not call.raw.get("function")
        details = call.child("custom" if freeform else "function")
        call_id = call.text("id", "")
        index = call.integer("index")
        name = details.text("name", "")
        arguments = details.get("input" if freeform else "arguments", str, dict) or ""
        unknown = others(call.raw, ("index", "id", "type", "function", "custom"))

        if not isinstance(arguments, str):
            arguments = dumps(arguments).decode()
        open_part = self._call_continued_by(call_id, index, name, arguments)
        if open_part is None:
            self._out.close_finished()
            unique_id = call_id if call_id and call_id not in self._out.parts_by_key else new_call_id()
            open_part = self._out.open(call_id, ToolCall(unique_id, name, "", freeform))
        elif isinstance(open_part.part, ToolCall) and not open_part.written.length and name != open_part.part.name:
            open_part.part = replace(open_part.part, name=open_part.part.name + name)
        if unknown:
            raw = (open_part.part.raw(PROTOCOL) or {}) | unknown
            open_part.part = replace(open_part.part, native=OriginalJson(PROTOCOL, raw))
        self._last_call = open_part
        self._out.parts_by_key[index] = open_part
        repeats_whole_call = name and open_part.written.equals(arguments) and not open_part.has_unparsed_arguments
        if not repeats_whole_call:
            self._out.write(open_part, arguments)

    def _call_continued_by(
        self, call_id: str, index: int | None, name: str, arguments: str
    ) -> UnfinishedReplyPart | None:
        """Return the open call that this chunk continues, or None if it starts a new one.

        Servers repeat, omit and reuse both ids and indexes, so the name decides what those leave open.
        """
        by_id = self._out.parts_by_key.get(call_id) if call_id else None
        by_index = self._last_call if index is None else self._out.parts_by_key.get(index)
        if not name:
            if by_index and isinstance(by_index.part, ToolCall) and by_index.part.id == call_id:
                return by_index
            if call_id:
                return by_id or by_index
            return by_index or self._last_call
        if call_id and by_id is not by_index:
            return None
        open_part = by_index
        if open_part is None or not isinstance(open_part.part, ToolCall):
            return None
        if name != open_part.part.name:
            if open_part.written.length:
                return None
            # Only a server that gives each call an id can be sending the rest of a name.
            if not open_part.part.name or open_part.part.id in self._out.parts_by_key:
                return open_part
            return None
        repeated = call_id and (open_part.part.freeform or not arguments or open_part.written.equals(arguments))
        # Otherwise a name after complete arguments starts another call.
        return open_part if repeated or open_part.has_unparsed_arguments else None


def read_usage(usage: JsonFieldReader) -> Usage:
    prompt = usage.child("prompt_tokens_details")
    output = usage.child("completion_tokens_details")
    accepted = output.integer("accepted_prediction_tokens") or 0
    return Usage(
        input_tokens=usage.integer("prompt_tokens") or 0,
        output_tokens=usage.integer("completion_tokens") or 0,
        cached_tokens=prompt.integer("cached_tokens") or usage.integer("prompt_cache_hit_tokens") or 0,
        cache_write_tokens=prompt.integer("cache_write_tokens") or 0,
        reasoning_tokens=output.integer("reasoning_tokens") or usage.integer("reasoning_tokens") or 0,
        drafted_tokens=accepted + (output.integer("rejected_prediction_tokens") or 0),
        accepted_tokens=accepted,
        native=OriginalJson(PROTOCOL, usage.raw),
    )
