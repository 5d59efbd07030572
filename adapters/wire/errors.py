"""Reads upstreams' errors, which look much alike in every protocol."""

import re
from collections.abc import Mapping
from typing import Any

from agentspec.core.errors import CONTEXT_OVERFLOW, ApiError, before_quotation
from agentspec.core.jsontext import Json
from agentspec.core.wire import OriginalJson

STATUS_OF_KIND = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}
STATUS_OF_SERVER_KIND = {
    # llama.cpp
    "exceed_context_size_error": 400,
    "server_error": 500,
    "not_supported_error": 501,
    "unavailable_error": 503,
    # vLLM and SGLang
    "BadRequestError": 400,
    "NotFoundError": 404,
    "InternalServerError": 500,
    "NotImplementedError": 501,
    # Text Generation Inference
    "validation": 422,
    "overloaded": 429,
}
_STATUS_OF_CODE = {"rate_limit_exceeded": 429, "insufficient_quota": 429, "invalid_prompt": 400, "server_error": 500}
_OVERFLOW = re.compile(
    r"context (length|window|size|limit)|context_(length|window|size|limit)_exceeded|exceed_context_size"
    r"|prompt is too long|input is too long|maximum model length"
    r"|exceeds the maximum number of tokens|maximum prompt length|prompt too long"
    r"|tokens\) exceeds the maximum allowed length"  # SGLang
    r"|`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # Text Generation Inference
    re.IGNORECASE,
)
# Where a request has no limit, older vLLM takes the room that is left for one, and refuses it if there is none.
_NO_ROOM = re.compile(r"max_tokens must be at least 1, got (0|-[2-9]|-\d\d)")
# A model that does not fit in memory is often blamed on its context size. Compacting would not help.
_CANNOT_LOAD = re.compile(r"(failed|unable) to (load|allocate)|error loading|out of memory", re.IGNORECASE)


def is_error(body: Json) -> bool:
    """Return whether a reply or an event is an error. Older vLLM and SGLang do not wrap one in a field."""
    return bool(body.get("error")) or body.get("object") == "error"


def read_error(
    protocol: str, body: Any, status: int | None = None, headers: Mapping[str, str] | None = None
) -> ApiError:
    """Turn an upstream's error body, which is parsed JSON or plain text, into an ApiError.

    With no `status`, as inside a 200, the error's own kind gives one.
    """
    outer = body
    if isinstance(body, list) and body:
        outer = body[0]
    inner = outer
    outer_kind = None
    if isinstance(outer, dict):
        inner = outer.get("error") or outer
        outer_kind = outer.get("error_type")
    details: Json = inner if isinstance(inner, dict) else {"message": inner}
    message = str(details.get("message") or details.get("detail") or inner or f"The upstream answered {status}.")
    code = details.get("code")
    param = details.get("param")
    kind = str(details.get("type") or outer_kind)
    status_in_code = int(str(code)) if re.fullmatch(r"[45]\d\d", str(code)) else None
    implied_status = (
        status_in_code or _STATUS_OF_CODE.get(str(code)) or STATUS_OF_KIND.get(kind) or STATUS_OF_SERVER_KIND.get(kind)
    )
    if (status or implied_status or 400) in (400, 413, 422, 500) and _is_overflow(f"{kind} {code} {message}"):
        status = 400
        code = CONTEXT_OVERFLOW
    well_formed = isinstance(body, dict) and isinstance(body.get("error"), dict) and "message" in body["error"]
    return ApiError(
        message[:4000],
        status or implied_status or 502,
        code=code if isinstance(code, str) else None,
        param=param if isinstance(param, str) else None,
        headers=headers,
        native=OriginalJson(protocol, body) if well_formed else None,
        cause=_cause_in(message, code),
    )


def _cause_in(message: str, code: object) -> str:
    said = before_quotation(message)
    cause = f"The upstream said: {said}" if said else "The upstream answered with an error."
    return f"{cause} ({code})" if isinstance(code, str) and code.isidentifier() else cause


def _is_overflow(text: str) -> bool:
    return bool(_OVERFLOW.search(text) or _NO_ROOM.search(text)) and not _CANNOT_LOAD.search(text)


def raw_error(error: ApiError, protocol: str) -> Json:
    """Return the upstream's own error body if it spoke this protocol, or else an empty object."""
    if error.native and error.native.protocol == protocol:
        return error.native.value
    return {}
