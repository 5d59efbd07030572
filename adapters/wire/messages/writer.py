"""Writes a Messages reply to a client."""

import secrets
from dataclasses import replace

from agentspec.adapters.wire import sse, thinking
from agentspec.adapters.wire.errors import STATUS_OF_KIND, STATUS_OF_SERVER_KIND, raw_error
from agentspec.adapters.wire.fields import present
from agentspec.adapters.wire.messages.blocks import PROTOCOL, write_block
from agentspec.adapters.wire.messages.reader import REASONS, reason_of
from agentspec.adapters.wire.protocol import late_path
from agentspec.core.errors import CONTEXT_OVERFLOW, ApiError, UpstreamError
from agentspec.core.events import Event, Finish, PartDelta, PartEnd, PartStart, PassthroughEvent, ReplyInfo, Usage
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import OpaquePart, Reasoning, Refusal, ReplyPart, ToolCall
from agentspec.core.reply import Reply
from agentspec.core.request import Request

_STOP_REASONS = {reason: name for name, reason in reversed(REASONS.items())}
_ERROR_KINDS = {status: kind for kind, status in STATUS_OF_KIND.items()} | {503: "overloaded_error"}
# Claude Code compacts its history when it sees these words.
_TOO_LONG = "prompt is too long"
# With these, Anthropic says that the prompt fits and the limit does not. Claude Code then lowers the limit.
_LIMIT_TOO_HIGH = "`max_tokens` exceed context limit"


class MessagesWriter:
    def __init__(self, request: Request) -> None:
        self._wants_thinking = not thinking.is_hidden(request)
        self._head: Json = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._head |= {"model": request.model, "stop_reason": None, "stop_sequence": None, "usage": _usage(Usage())}
        self._begun = self._refused = False
        self._part: ReplyPart | None = None
        self._index = -1

    def whole(self, reply: Reply) -> Json:
        for head in reply.heads:
            self._head |= head.raw(PROTOCOL) or {}
        # Half a call has no input that is safe to run.
        parts = reply.parts[:-1] if reply.cut_off and isinstance(reply.parts[-1], ToolCall) else reply.parts
        content = [write_block(_checked(part)) for part in parts if self._shows(part)]
        self._refused = any(isinstance(part, Refusal) for part in parts)
        return self._head | {"content": content} | self._ending(reply.finish) | {"usage": _usage(reply.finish.usage)}

    def event(self, event: Event) -> bytes:
        match event:
            case PartDelta() if self._part is not None:
                return self._in_block(event.raw(PROTOCOL) or _delta(self._part, event.text))
            case PartStart(part):
                self._part = part if self._shows(part) else None
                if self._part is not None:
                    self._index += 1
                    self._refused |= isinstance(part, Refusal)
                    return self._in_block({"type": "content_block_start", "content_block": write_block(part)})
            case PartEnd(part) if self._part is not None:
                self._part = None
                signature = b""
                if isinstance(_checked(part), Reasoning) and (seal := write_block(part).get("signature")):
                    delta = {"type": "signature_delta", "signature": seal}
                    signature = self._in_block({"type": "content_block_delta", "delta": delta})
                return signature + self._in_block({"type": "content_block_stop"})
            case ReplyInfo():
                self._head |= event.raw(PROTOCOL) or {}
                if event.prompt is not None and event.raw(PROTOCOL) is None:
                    self._head["usage"] = _usage(replace(event.prompt, output_tokens=0, reasoning_tokens=0))
            case PassthroughEvent() if raw := event.raw(PROTOCOL):
                return self._in_block(raw) if "index" in raw else self._frame(raw)
            case Finish():
                ending = {"type": "message_delta", "delta": self._ending(event), "usage": _usage(event.usage)}
                return self._frame((event.raw(PROTOCOL) or {}) | ending | late_path(event)) + self._frame(
                    {"type": "message_stop"}
                )
        return b""

    def keep_alive(self) -> bytes:
        return self._frame({"type": "ping"})

    def failure(self, error: ApiError) -> bytes:
        return sse.frame(write_error(error), "error")

    def _shows(self, part: ReplyPart) -> bool:
        """A client that did not ask for thinking may expect text in its first block."""
        foreign = part.raw(PROTOCOL) is None
        return not (
            foreign and (isinstance(part, OpaquePart) or (isinstance(part, Reasoning) and not self._wants_thinking))
        )

    def _ending(self, finish: Finish) -> Json:
        raw: Json = (finish.raw(PROTOCOL) or {}).get("delta", {})
        stated = raw.get("stop_reason")
        reason = _STOP_REASONS[finish.reason]
        if stated and reason_of(stated) == finish.reason:
            reason = stated
        elif finish.reason == "stop":
            reason = "refusal" if self._refused else "stop_sequence" if finish.stop_sequence else reason
        return raw | {"stop_reason": reason, "stop_sequence": finish.stop_sequence}

    def _in_block(self, event: Json) -> bytes:
        return self._frame(event | {"index": self._index})

    def _frame(self, event: Json) -> bytes:
        data = sse.frame(event, event.get("type"))
        if self._begun:
            return data
        self._begun = True
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None}
        return sse.frame({"type": "message_start", "message": message}, "message_start") + data


def _checked(part: ReplyPart) -> ReplyPart:
    if isinstance(part, ToolCall) and object_or_none(part.arguments) is None:
        raise UpstreamError(f"The model called {part.name} with arguments that are not a JSON object.")
    return part


def _delta(part: ReplyPart, text: str) -> Json:
    if isinstance(part, ToolCall):
        delta = {"type": "input_json_delta", "partial_json": text}
    elif isinstance(part, Reasoning):
        delta = {"type": "thinking_delta", "thinking": text}
    else:
        delta = {"type": "text_delta", "text": text}
    return {"type": "content_block_delta", "delta": delta}


def _usage(usage: Usage) -> Json:
    totals = {
        "input_tokens": max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens),
        "output_tokens": usage.output_tokens,
    }
    details = present(
        cache_creation_input_tokens=usage.cache_write_tokens,
        cache_read_input_tokens=usage.cached_tokens,
        output_tokens_details={"thinking_tokens": usage.reasoning_tokens} if usage.reasoning_tokens else None,
    )
    return totals | (usage.raw(PROTOCOL) or details)


def write_error(error: ApiError) -> Json:
    kind = _ERROR_KINDS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    raw = raw_error(error, PROTOCOL)
    details = {"type": kind, "message": error.message} | raw.get("error", {})
    # vLLM and llama.cpp speak this protocol too, but keep their own words for errors.
    if str(details["type"]) in STATUS_OF_SERVER_KIND:
        details["type"] = kind
    if error.code == CONTEXT_OVERFLOW and _TOO_LONG not in error.message and _LIMIT_TOO_HIGH not in error.message:
        details |= {"type": kind, "message": f"{_TOO_LONG}: {error.message}"}
    return {"type": "error"} | raw | {"error": details}
