"""Reads an upstream's Chat Completions reply."""

import re
from dataclasses import replace
from typing import Any

from agentspec.adapters.wire import openai
from agentspec.adapters.wire.chat.request import PROTOCOL, REASONING_FIELDS, read_reasoning
from agentspec.adapters.wire.errors import is_error, read_error
from agentspec.adapters.wire.fields import JsonFields, others
from agentspec.adapters.wire.sequencer import OpenPart, PartSequencer
from agentspec.core.errors import UpstreamError
from agentspec.core.events import Event, Finish, FinishReason, Logprobs, PassthroughEvent, ReplyInfo, Usage, filled
from agentspec.core.jsontext import Json, dumps, loads
from agentspec.core.messages import Reasoning, Refusal, Text, ToolCall, new_call_id
from agentspec.core.wire import WireJson

_FINISHED = re.compile(r"stop(_sequence)?|tool_(calls?|use)|function_call|end(_turn)?|eos(_token)?|completed?|finished")
_FILTERED = re.compile(r"filter|safety|recitation|sensitive|prohibited|blocklist|refusal")
_FAILED = re.compile(r"error|abort|cancel|timeout|insufficient_system_resource|malformed")
_CONTENT_FIELDS = ("audio", "images", "function_call")
_CHUNK_FIELDS = {"choices", "usage", "object", "obfuscation"}
_CHOICE_FIELDS = {"index", "delta", "logprobs", "finish_reason"}
_DELTA_FIELDS = {"role", "content", "refusal", "tool_calls", *REASONING_FIELDS}
_TEXT = Text("")
_REFUSAL = Refusal("")


def reason_of(stated: str | None) -> FinishReason:
    """A reason that we do not know is taken for a reply cut short, never for a finished one."""
    if stated is None or _FINISHED.fullmatch(stated.lower()):
        return "stop"
    return "content_filter" if _FILTERED.search(stated.lower()) else "length"


class ChatReader:
    def __init__(self) -> None:
        self._out = PartSequencer()
        self._head: Json = {}
        self._prose: OpenPart | None = None
        self._call: OpenPart | None = None
        self._reason: str | None = None
        self._usage = Usage()

    @property
    def closing_seconds(self) -> float | None:
        if self._reason is None:
            return None
        # Some servers give a reason with each call, so without the usage the reply is less surely over.
        return 1 if self._usage.output_tokens else 3

    def whole(self, body: Any) -> list[Event]:
        reply = JsonFields(body)
        choices = []
        for choice in reply.children("choices"):
            message = choice.child("message")
            calls = [call.raw | {"index": index} for index, call in enumerate(message.children("tool_calls"))]
            delta = message.raw | ({"tool_calls": calls} if calls else {})
            choices.append(others(choice.raw, ["message"]) | {"delta": delta})
        self._read(JsonFields(reply.raw | {"choices": choices}))
        return self._finish()

    def feed(self, data: bytes) -> list[Event]:
        if data.strip() == b"[DONE]":
            return self._finish()
        self._read(JsonFields(loads(data)))
        return self._out.take()

    def close(self) -> list[Event]:
        if self._reason is None:
            raise UpstreamError("The upstream's stream ended before its reply did.")
        return self._finish()

    def _finish(self) -> list[Event]:
        if self._reason in (None, "tool_calls") and not self._out.lanes:
            raise UpstreamError("The upstream's reply is empty.")
        native = WireJson(PROTOCOL, {"finish_reason": self._reason})
        finish = Finish(reason_of(self._reason), self._usage, native=native)
        return self._out.finish(finish, stated=self._reason is not None)

    def _read(self, chunk: JsonFields) -> None:
        if is_error(chunk.raw):
            raise read_error(PROTOCOL, chunk.raw)
        if (head := others(chunk.raw, _CHUNK_FIELDS)) != self._head:
            self._head = head
            self._out.add(ReplyInfo(native=WireJson(PROTOCOL, head)))
        if chunk.raw.get("usage"):
            counted = self._usage.input_tokens
            self._usage = read_usage(chunk.child("usage"))
            if self._usage.input_tokens != counted and not self._out.lanes:
                self._out.add(ReplyInfo(prompt=self._usage))
        for choice in chunk.children("choices"):
            if choice.raw.get("index"):
                self._out.aside(None, WireJson(PROTOCOL, choice.raw))
            else:
                self._read_choice(choice)

    def _read_choice(self, choice: JsonFields) -> None:
        if choice.raw.get("error"):
            raise read_error(PROTOCOL, choice.raw)
        delta = choice.child("delta")
        self._pass_unknown(choice.raw, delta.raw)
        if choice.raw.get("logprobs") and (entries := choice.child("logprobs").children("content")):
            self._out.add(Logprobs(tuple(map(openai.read_logprob, entries))))
        if reasoning := read_reasoning(delta):
            self._write_prose(reasoning, reasoning.text)
        if isinstance(content := delta.get("content", str, list), list):
            self._read_content_list(delta)
        else:
            self._write_prose(_TEXT, content)
        self._write_prose(_REFUSAL, delta.get("refusal", str))
        if delta.raw.get("tool_calls"):
            for call in delta.children("tool_calls"):
                self._read_call(call)
        if (reason := choice.get("finish_reason", str)) and reason != "null":
            if _FAILED.search(reason.lower()):
                raise UpstreamError(f"The upstream gave up on the reply, with the finish_reason {reason!r}.")
            # Some servers send "stop" with the usage, after the real reason.
            self._reason = self._reason if self._reason and reason == "stop" else reason

    def _pass_unknown(self, choice: Json, delta: Json) -> None:
        if choice.keys() <= _CHOICE_FIELDS and delta.keys() <= _DELTA_FIELDS:
            return
        beside = others(choice, _CHOICE_FIELDS)
        inside = others(delta, _DELTA_FIELDS)
        if any(value is not None for value in (*beside.values(), *inside.values())):
            native = WireJson(PROTOCOL, {"index": 0, "delta": inside, "finish_reason": None} | beside)
            self._out.add(
                PassthroughEvent(next((name for name in _CONTENT_FIELDS if inside.get(name)), None), native=native)
            )

    def _read_content_list(self, delta: JsonFields) -> None:
        """Mistral's reasoning models send typed chunks in place of a string."""
        for piece in delta.children("content"):
            for thought in piece.children("thinking"):
                self._write_prose(Reasoning(""), thought.get("text", str))
            self._write_prose(_TEXT, piece.get("text", str))

    def _write_prose(self, kind: Text | Reasoning, text: str | None) -> None:
        if not text:
            return
        if self._prose is None or self._prose.closed or type(self._prose.part) is not type(kind):
            self._out.settle()
            self._prose = self._out.open(Text, filled(kind, ""))
        self._out.write(self._prose, text)

    def _read_call(self, call: JsonFields) -> None:
        freeform = "custom" in call.raw and not call.raw.get("function")
        details = call.child("custom" if freeform else "function")
        call_id = call.text("id", "")
        index = call.integer("index")
        name = details.text("name", "")
        arguments = details.get("input" if freeform else "arguments", str, dict) or ""
        unknown = others(call.raw, ("index", "id", "type", "function", "custom"))

        arguments = arguments if isinstance(arguments, str) else dumps(arguments).decode()
        lane = self._lane_continued_by(call_id, index, name, arguments)
        if lane is None:
            self._out.settle()
            unique = call_id if call_id and call_id not in self._out.lanes else new_call_id()
            lane = self._out.open(call_id, ToolCall(unique, name, "", freeform))
        elif isinstance(lane.part, ToolCall) and not lane.written.length and name != lane.part.name:
            lane.part = replace(lane.part, name=lane.part.name + name)
        if unknown:
            lane.part = replace(lane.part, native=WireJson(PROTOCOL, (lane.part.raw(PROTOCOL) or {}) | unknown))
        self._call = self._out.lanes[index] = lane
        if not (name and lane.written.equals(arguments) and not lane.doubtful):  # the whole call once more
            self._out.write(lane, arguments)

    def _lane_continued_by(self, call_id: str, index: int | None, name: str, arguments: str) -> OpenPart | None:
        """Servers repeat, omit and reuse both ids and indexes, so a name decides what they leave open."""
        by_id = self._out.lanes.get(call_id) if call_id else None
        by_index = self._call if index is None else self._out.lanes.get(index)
        if not name:
            agree = by_index and isinstance(by_index.part, ToolCall) and by_index.part.id == call_id
            return by_index if agree else by_id or by_index or (None if call_id else self._call)
        lane = by_index if not call_id or by_id is by_index else None
        if lane is None or not isinstance(lane.part, ToolCall):
            return None
        if name != lane.part.name:
            # Only a server that gives each call an id can be sending the rest of a name.
            return lane if not lane.written.length and (not lane.part.name or lane.part.id in self._out.lanes) else None
        repeated = call_id and (lane.part.freeform or not arguments or lane.written.equals(arguments))
        # Otherwise a name after complete arguments starts another call.
        return lane if repeated or lane.doubtful else None


def read_usage(usage: JsonFields) -> Usage:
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
        native=WireJson(PROTOCOL, usage.raw),
    )
