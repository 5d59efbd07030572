"""Reads an upstream's Responses reply. Each output item is one part."""

from dataclasses import replace
from typing import Any

from agentspec.adapters.wire import openai
from agentspec.adapters.wire.errors import is_error, read_error
from agentspec.adapters.wire.fields import JsonFields, others
from agentspec.adapters.wire.responses.items import PROTOCOL, read_item
from agentspec.adapters.wire.sequencer import OpenPart, PartSequencer
from agentspec.core.errors import UpstreamError
from agentspec.core.events import Event, Finish, FinishReason, Logprobs, ReplyInfo, Usage, filled, text_of
from agentspec.core.jsontext import loads, object_or_none
from agentspec.core.messages import OpaquePart, Reasoning, Refusal, ReplyPart, Text, ToolCall
from agentspec.core.wire import WireJson

_DELTAS: dict[str, type[ReplyPart]] = {
    "response.output_text.delta": Text,
    "response.refusal.delta": Text,
    "response.reasoning_summary_text.delta": Reasoning,
    "response.reasoning_text.delta": Reasoning,
    "response.function_call_arguments.delta": ToolCall,
    "response.custom_tool_call_input.delta": ToolCall,
}


class ResponsesReader:
    closing_seconds = None
    """The event that completes the reply is also its last."""

    def __init__(self) -> None:
        self._out = PartSequencer()
        self._lanes: list[OpenPart] = []
        self._has_logprobs = False

    def whole(self, body: Any) -> list[Event]:
        return self._finish(JsonFields(body), "completed")

    def feed(self, data: bytes) -> list[Event]:
        if data.strip() == b"[DONE]":
            return self.close()
        event = JsonFields(loads(data))
        match kind := event.text("type", "error"):
            case _ if kind in _DELTAS:
                self._read_delta(event, kind)
            case "response.output_item.added":
                self._open(event, _read_part(event.child("item")))
            case "response.output_item.done":
                self._complete(event, event.child("item"))
            case "response.created" | "response.in_progress" | "response.queued":
                self._out.add(ReplyInfo(native=WireJson(PROTOCOL, others(event.child("response").raw, ["output"]))))
            case "response.completed" | "response.done" | "response.incomplete" | "response.failed":
                return self._finish(event.child("response"), kind.removeprefix("response."))
            case "response.function_call_arguments.done" | "response.custom_tool_call_input.done":
                pass  # clients may take it as leave to run the call, so it is written anew when the call ends
            case _ if kind == "error" or is_error(event.raw):
                raise read_error(PROTOCOL, event.raw)
            case _:
                self._read_other(event, kind)
        return self._out.take()

    def close(self) -> list[Event]:
        raise UpstreamError("The upstream's stream ended before its reply did.")

    def _finish(self, response: JsonFields, event: str) -> list[Event]:
        status = event if event in ("incomplete", "failed") else response.text("status", "completed")
        if response.raw.get("error"):
            raise read_error(PROTOCOL, {"error": response.raw["error"]})
        if status not in ("completed", "incomplete") or not (self._lanes or "output" in response.raw):
            raise UpstreamError(f"The upstream's response is {'empty' if status == 'completed' else status}.")
        # Some servers give an item, or its end, only here.
        for place, item in enumerate(response.children("output")):
            self._complete(None, item, place, interrupted=status == "incomplete")
        reason: FinishReason = "stop"
        if status == "incomplete":
            filtered = response.child("incomplete_details").raw.get("reason") == "content_filter"
            reason = "content_filter" if filtered else "length"
        native = WireJson(PROTOCOL, others(response.raw, ["output"]))
        return self._out.finish(Finish(reason, _read_usage(response.child("usage")), native=native))

    def _open(self, event: JsonFields | None, part: ReplyPart) -> OpenPart:
        lane = self._out.open(event.integer("output_index") if event else None, part)
        self._lanes.append(lane)
        for name in _names(part, event):
            self._out.lanes[name] = lane
        return lane

    def _lane(self, event: JsonFields) -> OpenPart | None:
        """Some servers change an item's id in every event, and others give every item the index 0."""
        item_id = event.get("item_id", str)
        index = event.integer("output_index")
        return (self._out.lanes.get(item_id) if item_id else None) or self._out.lanes.get(index)

    def _read_delta(self, event: JsonFields, kind: str) -> None:
        lane = self._lane(event)
        expected = _DELTAS[kind]
        if lane is None or not isinstance(lane.part, expected):
            if expected is ToolCall:
                raise UpstreamError("The upstream sent arguments for a tool call that it had not started.")
            lane = self._open(event, Text("") if expected is Text else Reasoning(""))
        if kind == "response.refusal.delta":
            self._refuse(lane)
        if event.raw.get("logprobs"):
            self._has_logprobs = True
            self._out.add(Logprobs(tuple(map(openai.read_logprob, event.children("logprobs")))))
        self._out.write(lane, event.text("delta", ""), WireJson(PROTOCOL, event.raw))

    def _read_other(self, event: JsonFields, kind: str) -> None:
        lane = self._lane(event) if "output_index" in event.raw else None
        native = WireJson(PROTOCOL, event.raw)
        if lane and kind == "response.content_part.added" and event.child("part").raw.get("type") == "refusal":
            self._refuse(lane)
        if lane and lane.written.length and kind == "response.reasoning_summary_part.added":
            self._out.write(lane, "\n\n", native)
        else:
            self._out.aside(lane, native)

    def _refuse(self, lane: OpenPart) -> None:
        if not lane.started:
            lane.part = Refusal("", native=lane.part.native)

    def _complete(self, event: JsonFields | None, item: JsonFields, place: int = 0, interrupted: bool = False) -> None:
        part = _read_part(item)
        lane = self._lane_of(part, event, place) or self._open(event, filled(part, ""))
        if lane.closed:
            return
        written = lane.text
        final = text_of(part)
        if not self._has_logprobs and not written:
            entries = [entry for content in item.children("content") for entry in content.children("logprobs")]
            if entries:
                self._out.add(Logprobs(tuple(map(openai.read_logprob, entries))))
        if isinstance(part, ToolCall) and isinstance(lane.part, ToolCall) and lane.started:
            part = replace(part, id=lane.part.id)
        lane.part = filled(part, "")
        if final.startswith(written):
            self._out.write(lane, final[len(written) :])
        elif isinstance(part, ToolCall) and final and (object_or_none(final) or final) != object_or_none(written):
            raise UpstreamError(f"The upstream streamed other arguments for {part.name} than it ended with.")
        if isinstance(part, ToolCall):
            status = item.raw.get("status")
            # Complete JSON shows that a call is whole; free-form text cannot.
            unproven = part.freeform and (status == "in_progress" or (interrupted and status != "completed"))
            lane.abandoned = status == "incomplete" or unproven
        self._out.close(lane)

    def _lane_of(self, part: ReplyPart, event: JsonFields | None, place: int) -> OpenPart | None:
        named = (self._out.lanes.get(name) for name in _names(part, None))
        placed = self._lane(event) if event else self._lanes[place] if place < len(self._lanes) else None
        if placed and placed.closed and event:
            placed = None
        # In the last event both ids and places may be new.
        alike = (
            one for one in self._lanes if not event and not isinstance(part, ToolCall) and one.text == text_of(part)
        )
        for lane in filter(None, (*named, *alike, placed)):
            other_call = isinstance(part, ToolCall) and isinstance(lane.part, ToolCall) and lane.part.id != part.id
            same_kind = isinstance(part, type(lane.part)) or isinstance(lane.part, type(part))
            if same_kind and not (other_call and lane is not placed):
                return lane
        return None


def _names(part: ReplyPart, event: JsonFields | None) -> list[str]:
    item_id = (part.raw(PROTOCOL) or {}).get("id") or (event and event.raw.get("item_id"))
    return [name for name in (part.id if isinstance(part, ToolCall) else None, item_id) if isinstance(name, str)]


def _read_part(item: JsonFields) -> ReplyPart:
    native = WireJson(PROTOCOL, item.raw)
    if item.raw.get("type") == "message":
        texts = [
            part for part in read_item(JsonFields({"role": "assistant"} | item.raw)).parts if isinstance(part, Text)
        ]
        return type(texts[0] if texts else Text(""))("".join(part.text for part in texts), native=native)
    (part,) = read_item(item).parts
    return part if isinstance(part, Reasoning | ToolCall) else OpaquePart(item.text("type"), native=native)


def _read_usage(usage: JsonFields) -> Usage:
    details = usage.child("input_tokens_details")
    return Usage(
        input_tokens=usage.integer("input_tokens") or 0,
        output_tokens=usage.integer("output_tokens") or 0,
        cached_tokens=details.integer("cached_tokens") or 0,
        cache_write_tokens=details.integer("cache_write_tokens") or 0,
        reasoning_tokens=usage.child("output_tokens_details").integer("reasoning_tokens") or 0,
        native=WireJson(PROTOCOL, usage.raw),
    )
