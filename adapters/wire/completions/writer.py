"""Writes a Completions reply to a client.

Several choices grow at once, which a reply's parts cannot, so each piece of a choice comes as a PassthroughEvent.
"""

import secrets
import time
from collections.abc import Sequence

from agentspec.adapters.wire import openai, sse
from agentspec.adapters.wire.chat.writer import write_usage
from agentspec.adapters.wire.completions.request import PROTOCOL
from agentspec.adapters.wire.fields import JsonFieldReader, present
from agentspec.adapters.wire.protocol import late_path
from agentspec.core.errors import ApiError
from agentspec.core.events import Event, Finish, Logprobs, PartDelta, PassthroughEvent, ReplyMetadata, TokenLogprob
from agentspec.core.jsontext import Json
from agentspec.core.reply import Reply
from agentspec.core.request import Request
from agentspec.core.wire import OriginalJson


class CompletionsReplyWriter:
    def __init__(self, request: Request) -> None:
        options = JsonFieldReader(request.raw(PROTOCOL) or {}).child("stream_options")
        self._with_usage = bool(options.get("include_usage", bool))
        self._reply_info: Json = {"id": f"cmpl-{secrets.token_hex(12)}", "object": "text_completion"}
        self._reply_info |= {"created": int(time.time()), "model": request.model}

    def whole(self, reply: Reply) -> Json:
        for info in reply.infos:
            self._reply_info |= info.raw(PROTOCOL) or {}
        pieces: dict[int, list[Json]] = {}
        for piece in filter(None, (event.raw(PROTOCOL) for event in reply.passthrough)):
            pieces.setdefault(piece.get("index") or 0, []).append(piece)
        choices = [_joined(pieces[index]) for index in sorted(pieces)]
        return self._reply_info | {"choices": choices, "usage": write_usage(reply.finish.usage)}

    def event(self, event: Event) -> bytes:
        match event:
            case ReplyMetadata():
                self._reply_info |= event.raw(PROTOCOL) or {}
            case PassthroughEvent():
                return sse.frame(self._reply_info | {"choices": [event.raw(PROTOCOL)]})
            case Finish():
                # Only a client that asks for usage expects a chunk without a choice.
                ending = {"choices": [], "usage": write_usage(event.usage)} | late_path(event)
                if self._with_usage:
                    return sse.frame(self._reply_info | ending) + b"data: [DONE]\n\n"
                return b"data: [DONE]\n\n"
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def failure(self, error: ApiError) -> bytes:
        return sse.frame(openai.write_error(error, PROTOCOL))


class CompletionChoiceWriter:
    """Turns the events of one reply into the pieces of one choice."""

    def __init__(self, index: int, offset: int) -> None:
        """`offset` is the length of the prompt's text, from which tokens' places are counted."""
        self._index = index
        self._offset = offset
        self._unsent: list[TokenLogprob] = []

    def piece(self, event: Event) -> PassthroughEvent | None:
        match event:
            case Logprobs(tokens):
                self._unsent += tokens
            case PartDelta(text):
                return self._piece(text, None)
            case Finish(reason):
                return self._piece("", reason)
        return None

    def _piece(self, text: str, reason: str | None) -> PassthroughEvent:
        logprobs = self._logprobs(self._unsent) if self._unsent else None
        self._unsent = []
        choice = {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        return PassthroughEvent("text", native=OriginalJson(PROTOCOL, choice))

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token.token)
        return {
            "tokens": [token.token for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {candidate.token: candidate.logprob for candidate in (*token.alternatives, token)} for token in tokens
            ],
            "text_offset": offsets,
        }


def _joined(pieces: list[Json]) -> Json:
    """Join the streamed pieces of one choice into a whole choice."""
    if len(pieces) == 1:
        return pieces[0]
    choice: Json = {}
    logprobs: Json = {}
    for piece in pieces:
        choice = piece | choice | present(**piece)
        for name, values in JsonFieldReader(piece).child("logprobs").raw.items():
            if isinstance(values, list):
                logprobs.setdefault(name, []).extend(values)
    return choice | {"text": "".join(piece.get("text") or "" for piece in pieces), "logprobs": logprobs or None}
