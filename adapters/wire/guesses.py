"""Carries a client's request for guessed calls, and the guesses: as comments in an event stream, which SDKs skip.

A reply that was not to be streamed is sent in an envelope if a guess comes first: a stream whose one event holds it.
"""

import json
import math
from collections.abc import Mapping

from agentspec.adapters.wire import sse
from agentspec.core.errors import InvalidRequestError
from agentspec.core.jsontext import dumps, loads, object_or_none
from agentspec.core.messages import ToolCall, new_call_id

READS_HEADER = "x-agentspec-reads"
ID_HEADER = "x-agentspec-request-id"
ENVELOPE_HEADER = "x-agentspec-envelope"

_COMMENT = b": agentspec-guess "
_LONGEST_HEADER = 4000


def write_reads(seconds_by_tool: Mapping[str, float | None]) -> str:
    """Write the header that lists the client's read-only tools, with as many as fit in a size that any server takes."""
    reads = {name: seconds and round(seconds, 3) for name, seconds in seconds_by_tool.items()}
    while len(text := json.dumps(reads, separators=(",", ":"))) > _LONGEST_HEADER:
        reads.popitem()
    return text


def read_reads(header: str | None) -> dict[str, float | None]:
    """Read the header that lists the client's read-only tools and the seconds that each takes."""
    if header is None:
        return {}
    reads = object_or_none(header)
    if reads is None or not all(map(_is_duration_or_none, reads.values())):
        raise InvalidRequestError(
            f'{READS_HEADER} must be a JSON object of tools and their seconds, such as {{"search": 1.5, "get": null}}.'
        )
    return reads


def _is_duration_or_none(seconds: object) -> bool:
    if seconds is None:
        return True
    return (type(seconds) is int or type(seconds) is float) and 0 <= seconds < math.inf


def write_guess(call: ToolCall) -> bytes:
    return _COMMENT + dumps({"name": call.name, "namespace": call.namespace, "arguments": call.arguments}) + b"\n\n"


def read_guess(comment: bytes) -> ToolCall | None:
    """Return the guessed call in a stream's comment, or None if the comment holds none."""
    if not comment.startswith(_COMMENT):
        return None
    guess = object_or_none(comment.removeprefix(_COMMENT))
    if not guess:
        return None
    return ToolCall(new_call_id(), guess["name"], guess["arguments"], namespace=guess.get("namespace"))


def write_envelope(status: int, headers: Mapping[str, str], body: bytes) -> bytes:
    return sse.frame({"status": status, "headers": dict(headers), "body": body.decode()})


def read_envelope(data: bytes) -> tuple[int, dict[str, str], bytes]:
    envelope = loads(data)
    return envelope["status"], envelope["headers"] | {"content-type": "application/json"}, envelope["body"].encode()
