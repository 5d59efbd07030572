"""Reads and writes Completions requests."""

from typing import Any

from agentspec.adapters.wire import extensions, openai
from agentspec.adapters.wire.chat.request import read_sampling
from agentspec.adapters.wire.fields import JsonFieldReader, unknown_names
from agentspec.adapters.wire.protocol import TargetModel
from agentspec.core import limits
from agentspec.core.jsontext import Json
from agentspec.core.request import CompletionPrompts, Request
from agentspec.core.wire import OriginalJson

PROTOCOL = "completions"

_DEFAULT_LIMIT = 16
"""The protocol's own default for `max_tokens`."""
_KNOWN_FIELDS = openai.HARMLESS_FIELDS | {
    *("model", "prompt", "stream", "stop", "max_tokens", "n", "best_of", "echo", "logprobs"),
    *("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "logit_bias"),
    *extensions.SAMPLING_FIELDS,
}


def read_request(raw: Any) -> Request:
    body = JsonFieldReader(raw)
    completion = CompletionPrompts(_read_prompts(body), body.integer("n", 1) or 1, bool(body.get("echo", bool)))
    if len(completion.prompts) * completion.copies > limits.CHOICES:
        raise body.error("prompt", f"and n ask for more than {limits.CHOICES:,} choices")
    # Some clients send false for none.
    logprobs = None if raw.get("logprobs") is False else body.integer("logprobs", 0, 20)
    partly_supported = {
        "best_of": (body.integer("best_of") or 0) > completion.copies,
        "echo.logprobs": completion.echo and logprobs is not None,
    }
    return Request(
        model=body.text("model"),
        messages=(),
        completion=completion,
        stream=bool(body.get("stream", bool)),
        sampling=read_sampling(body),
        max_tokens=extensions.read_limit(body, "max_tokens", 0) if "max_tokens" in raw else _DEFAULT_LIMIT,
        stop=body.strings("stop"),
        logprobs=logprobs,
        untranslatable=(*unknown_names(raw, _KNOWN_FIELDS), *unknown_names(partly_supported, ())),
        native=OriginalJson(PROTOCOL, raw),
    )


def _read_prompts(body: JsonFieldReader) -> tuple[str | tuple[int, ...], ...]:
    given = body.need("prompt", str, list)
    if isinstance(given, str):
        return (given,)
    if _is_tokens(given):
        return (tuple(given),)
    if given and all(isinstance(prompt, str) for prompt in given):
        return tuple(given)
    if given and all(map(_is_tokens, given)):
        return tuple(map(tuple, given))
    raise body.error("prompt", "must be a string, an array of token numbers, or an array of either")


def _is_tokens(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def write_request(request: Request, target: TargetModel) -> Json:
    body = (request.raw(PROTOCOL) or {}) | {"model": target.model}
    # Here an absent limit is 16, so null is the way to have none.
    if "max_tokens" in body or (target.max_tokens or _DEFAULT_LIMIT) < _DEFAULT_LIMIT:
        body["max_tokens"] = 0 if request.max_tokens == 0 else target.limit(request.max_tokens)
    if request.stream:
        body["stream_options"] = JsonFieldReader(body).child("stream_options").raw | {"include_usage": True}
    return body
