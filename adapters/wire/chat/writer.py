"""Writes a Chat Completions reply to a client."""

import secrets
import time
from collections.abc import Sequence

from agentspec.adapters.wire import openai, sse
from agentspec.adapters.wire.chat.reader import reason_of
from agentspec.adapters.wire.chat.request import PROTOCOL, reasoning_field, write_call
from agentspec.adapters.wire.fields import JsonFieldReader, others
from agentspec.adapters.wire.protocol import late_path
from agentspec.core.errors import ApiError
from agentspec.core.events import (
    Event,
    Finish,
    Logprobs,
    PartDelta,
    PartEnd,
    PartStart,
    PassthroughEvent,
    ReplyMetadata,
    TokenLogprob,
    Usage,
)
from agentspec.core.jsontext import Json
from agentspec.core.messages import Reasoning, RefusalText, ReplyPart, Text, ToolCall
from agentspec.core.reply import Reply
from agentspec.core.request import Request


class ChatReplyWriter:
    def __init__(self, request: Request) -> None:
        options = JsonFieldReader(request.raw(PROTOCOL) or {}).child("stream_options")
        self._with_usage = bool(options.get("include_usage", bool))
        self._reply_info = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": request.model,
        }
        self._part: ReplyPart = Text("")
        self._call_count = 0
        self._begun = False
        self._logprobs: list[TokenLogprob] = []

    def whole(self, reply: Reply) -> Json:
        for info in reply.infos:
            self._update_reply_info(info)
        message: Json = {"role": "assistant", "content": None, "refusal": None}
        for part in reply.parts:
            if isinstance(part, ToolCall):
                message.setdefault("tool_calls", []).append(write_call(part))
            elif isinstance(part, Text | Reasoning):
                message[_field(part)] = (message.get(_field(part)) or "") + part.text
        if not (message["content"] or message["refusal"] or "tool_calls" in message):
            message["content"] = ""
        choices = [
            {
                "index": 0,
                "message": message,
                "logprobs": _logprobs(reply.logprobs),
                "finish_reason": _reason(reply.finish),
            }
        ]
        for raw in filter(None, (event.raw(PROTOCOL) for event in reply.passthrough)):
            if raw["index"]:
                choices.append(others(raw, ["delta"]) | {"message": raw.get("delta")})
            else:
                message |= raw["delta"]
                choices[0] |= others(raw, ("delta", "finish_reason"))
        return {
            **self._reply_info,
            "object": "chat.completion",
            "choices": choices,
            "usage": write_usage(reply.finish.usage),
        }

    def event(self, event: Event) -> bytes:
        match event:
            case PartDelta() if isinstance(self._part, ToolCall):
                if self._part.freeform:
                    return self._call_chunk({"custom": {"input": event.text}})
                return self._call_chunk({"function": {"arguments": event.text}})
            case PartDelta() if isinstance(self._part, Text | Reasoning):
                return self._chunk({_field(self._part): event.text})
            case PartStart(part):
                self._part = part
                if isinstance(part, ToolCall):
                    self._call_count += 1
                    return self._call_chunk(write_call(part))
            case PartEnd(ToolCall() as call):
                late_fields = others(call.raw(PROTOCOL) or {}, self._part.raw(PROTOCOL) or ())
                if late_fields:
                    return self._call_chunk(late_fields)
            case Logprobs(tokens):
                self._logprobs += tokens
            case ReplyMetadata():
                self._update_reply_info(event)
            case PassthroughEvent():
                raw = event.raw(PROTOCOL)
                if raw:
                    return self._role_chunk(None) + self._frame([raw])
            case Finish():
                last = self._chunk({}, _reason(event), **late_path(event))
                if self._with_usage:
                    last += self._frame([], usage=write_usage(event.usage))
                return last + b"data: [DONE]\n\n"
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def failure(self, error: ApiError) -> bytes:
        return sse.frame(openai.write_error(error, PROTOCOL))

    def _update_reply_info(self, info: ReplyMetadata) -> None:
        # An id that changes in mid-stream makes clients start a new message. Azure's first is empty.
        fixed = ("id", "created") if self._begun else ()
        fields = others(info.raw(PROTOCOL) or {}, fixed)
        self._reply_info |= {name: value for name, value in fields.items() if value != ""}

    def _call_chunk(self, call: Json) -> bytes:
        return self._chunk({"tool_calls": [{"index": self._call_count - 1} | call]})

    def _chunk(self, delta: Json, reason: str | None = None, **extra_fields: Json) -> bytes:
        logprobs = _logprobs(self._logprobs)
        self._logprobs = []
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        first_content = None if "tool_calls" in delta or "refusal" in delta else ""
        return self._role_chunk(first_content) + self._frame([choice], **extra_fields)

    def _role_chunk(self, content: str | None) -> bytes:
        """Return the stream's first chunk, which holds only the role, or nothing if it has been sent.

        The role has a chunk of its own because the openai SDK counts a first chunk's logprobs twice.
        """
        if self._begun:
            return b""
        self._begun = True
        delta = {"role": "assistant", "content": content}
        return self._frame([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])

    def _frame(self, choices: list[Json], **extra_fields: Json) -> bytes:
        return sse.frame({**self._reply_info, "object": "chat.completion.chunk", "choices": choices, **extra_fields})


def _field(part: Text | Reasoning) -> str:
    """Return the name of the message field that holds this part's text."""
    if isinstance(part, Reasoning):
        return reasoning_field(part)
    return "refusal" if type(part) is RefusalText else "content"


def _reason(finish: Finish) -> str:
    stated = (finish.raw(PROTOCOL) or {}).get("finish_reason")
    # A server's own word for a plain stop becomes the standard one; the others carry more than ours.
    says_more = stated == "function_call" or finish.reason != "stop"
    if stated and says_more and reason_of(stated) == finish.reason:
        return str(stated)
    return finish.reason


def _logprobs(tokens: Sequence[TokenLogprob]) -> Json | None:
    if not tokens:
        return None
    return {"content": openai.write_logprobs(tokens), "refusal": None}


def write_usage(usage: Usage) -> Json:
    totals = {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
    details = {
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_tokens,
            "rejected_prediction_tokens": usage.drafted_tokens - usage.accepted_tokens,
        },
    }
    return totals | (usage.raw(PROTOCOL) or details)
