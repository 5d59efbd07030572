"""How a client asks for guesses, and how they reach it: as comments in an event stream, which SDKs skip.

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
    """As many as fit in a header that any server takes."""
    reads = {name: seconds and round(seconds, 3) for name, seconds in seconds_by_tool.items()}
    while len(text := json.dumps(reads, separators=(",", ":"))) > _LONGEST_HEADER:
        reads.popitem()
    return text


def read_reads(header: str | None) -> dict[str, float | None]:
    reads = {} if header is None else object_or_none(header)
    if reads is None or not all(
        one is None or (type(one) in (int, float) and 0 <= one < math.inf) for one in reads.values()
    ):
        raise InvalidRequestError(
            f'{READS_HEADER} must be a JSON object of tools and their seconds, such as {{"search": 1.5, "get": null}}.'
        )
    return reads


def write_guess(call: ToolCall) -> bytes:
    return _COMMENT + dumps({"name": call.name, "namespace": call.namespace, "arguments": call.arguments}) + b"\n\n"


def read_guess(comment: bytes) -> ToolCall | None:
    guess = object_or_none(comment.removeprefix(_COMMENT)) if comment.startswith(_COMMENT) else None
    return (
        guess and ToolCall(new_call_id(), guess["name"], guess["arguments"], namespace=guess.get("namespace"))
    ) or None


def write_envelope(status: int, headers: Mapping[str, str], body: bytes) -> bytes:
    return sse.frame({"status": status, "headers": dict(headers), "body": body.decode()})


def read_envelope(data: bytes) -> tuple[int, dict[str, str], bytes]:
    envelope = loads(data)
    return envelope["status"], envelope["headers"] | {"content-type": "application/json"}, envelope["body"].encode()
