"""Writes a Messages reply to a client."""

import secrets
from dataclasses import replace

from agentspec.adapters.wire import sse, thinking
from agentspec.adapters.wire.errors import STATUS_OF_KIND, STATUS_OF_SERVER_KIND, raw_error
from agentspec.adapters.wire.messages.blocks import PROTOCOL, write_block
from agentspec.adapters.wire.messages.reader import REASONS, reason_of
from agentspec.adapters.wire.protocol import late_path
from agentspec.core.errors import CONTEXT_OVERFLOW, ApiError, UpstreamError
from agentspec.core.events import Event, Finish, PartDelta, PartEnd, PartStart, PassthroughEvent, ReplyMetadata, Usage
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import OpaquePart, Reasoning, RefusalText, ReplyPart, ToolCall
from agentspec.core.reply import Reply
from agentspec.core.request import Request

_STOP_REASONS = {reason: name for name, reason in reversed(REASONS.items())}
_ERROR_KINDS = {status: kind for kind, status in STATUS_OF_KIND.items()} | {503: "overloaded_error"}
# Claude Code compacts its history when it sees these words.
_TOO_LONG = "prompt is too long"
# With these, Anthropic says that the prompt fits and the limit does not. Claude Code then lowers the limit.
_LIMIT_TOO_HIGH = "`max_tokens` exceed context limit"


class MessagesReplyWriter:
    def __init__(self, request: Request) -> None:
        self._wants_thinking = not thinking.is_hidden(request)
        self._reply_info: Json = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._reply_info |= {
            "model": request.model,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage()),
        }
        self._begun = False
        self._refused = False
        self._part: ReplyPart | None = None
        self._index = -1

    def whole(self, reply: Reply) -> Json:
        for info in reply.infos:
            self._reply_info |= info.raw(PROTOCOL) or {}
        parts = reply.parts
        if reply.cut_off and isinstance(parts[-1], ToolCall):
            # Half a call has no input that is safe to run.
            parts = parts[:-1]
        content = [write_block(_checked(part)) for part in parts if self._is_shown(part)]
        self._refused = any(isinstance(part, RefusalText) for part in parts)
        return (
            self._reply_info | {"content": content} | self._ending(reply.finish) | {"usage": _usage(reply.finish.usage)}
        )

    def event(self, event: Event) -> bytes:
        match event:
            case PartDelta() if self._part is not None:
                return self._in_block(event.raw(PROTOCOL) or _delta(self._part, event.text))
            case PartStart(part):
                self._part = part if self._is_shown(part) else None
                if self._part is not None:
                    self._index += 1
                    if isinstance(part, RefusalText):
                        self._refused = True
                    return self._in_block({"type": "content_block_start", "content_block": write_block(part)})
            case PartEnd(part) if self._part is not None:
                self._part = None
                signature = b""
                if isinstance(_checked(part), Reasoning):
                    seal = write_block(part).get("signature")
                    if seal:
                        delta = {"type": "signature_delta", "signature": seal}
                        signature = self._in_block({"type": "content_block_delta", "delta": delta})
                return signature + self._in_block({"type": "content_block_stop"})
            case ReplyMetadata():
                self._reply_info |= event.raw(PROTOCOL) or {}
                if event.prompt is not None and event.raw(PROTOCOL) is None:
                    self._reply_info["usage"] = _usage(replace(event.prompt, output_tokens=0, reasoning_tokens=0))
            case PassthroughEvent():
                raw = event.raw(PROTOCOL)
                if raw:
                    return self._in_block(raw) if "index" in raw else self._frame(raw)
            case Finish():
                ending = {"type": "message_delta", "delta": self._ending(event), "usage": _usage(event.usage)}
                message_delta = self._frame((event.raw(PROTOCOL) or {}) | ending | late_path(event))
                return message_delta + self._frame({"type": "message_stop"})
        return b""

    def keep_alive(self) -> bytes:
        return self._frame({"type": "ping"})

    def failure(self, error: ApiError) -> bytes:
        return sse.frame(write_error(error), "error")

    def _is_shown(self, part: ReplyPart) -> bool:
        """Return whether the client is sent this part.

        A client that did not ask for thinking may expect text in its first block.
        """
        if part.raw(PROTOCOL) is not None:
            return True
        if isinstance(part, OpaquePart):
            return False
        return not isinstance(part, Reasoning) or self._wants_thinking

    def _ending(self, finish: Finish) -> Json:
        raw: Json = (finish.raw(PROTOCOL) or {}).get("delta", {})
        stated = raw.get("stop_reason")
        reason = _STOP_REASONS[finish.reason]
        if stated and reason_of(stated) == finish.reason:
            reason = stated
        elif finish.reason == "stop":
            if self._refused:
                reason = "refusal"
            elif finish.stop_sequence:
                reason = "stop_sequence"
        return raw | {"stop_reason": reason, "stop_sequence": finish.stop_sequence}

    def _in_block(self, event: Json) -> bytes:
        return self._frame(event | {"index": self._index})

    def _frame(self, event: Json) -> bytes:
        data = sse.frame(event, event.get("type"))
        if self._begun:
            return data
        self._begun = True
        message: Json = self._reply_info | {"content": [], "stop_reason": None, "stop_sequence": None}
        return sse.frame({"type": "message_start", "message": message}, "message_start") + data


def _checked(part: ReplyPart) -> ReplyPart:
    """Return the part, or raise if it is a tool call whose arguments are not a JSON object."""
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
    details: Json = {
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
    }
    if usage.reasoning_tokens:
        details["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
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
