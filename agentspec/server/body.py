"""A request's JSON body, which may be compressed, and the limits on it."""

import asyncio
import sys
import zlib
from typing import Any

import brotli
from starlette.requests import Request

from agentspec.core import limits
from agentspec.core.errors import ApiError, InvalidRequestError
from agentspec.core.jsontext import dumps, loads
from agentspec.core.request import Request as ModelRequest
from agentspec.core.request import Tool

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAX_BYTES = limits.BODY_BYTES
_MOST_ENCODINGS = 2


async def read_json(http: Request) -> tuple[Any, int]:
    """With its size in bytes."""
    chunks, size = [], 0
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in http.stream():
                chunks.append(chunk)
                check_size(size := size + len(chunk))
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {limits.BODY_SECONDS} s.", 408) from None
    data, encodings = b"".join(chunks), http.headers.get("content-encoding", "").lower().replace(",", " ").split()
    if len(encodings) > _MOST_ENCODINGS:
        raise ApiError(f"A body may be compressed {_MOST_ENCODINGS} times at most.", 415)
    for encoding in reversed(encodings):
        try:
            data = _decompressed(data, encoding)
        except (zlib.error, zstd.ZstdError, brotli.error) as error:
            raise InvalidRequestError(f"The body is not valid {encoding}: {error}.") from None
        check_size(len(data))
    try:
        return loads(data), len(data)
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None


def _decompressed(data: bytes, encoding: str) -> bytes:
    """Stops just past the limit, so that a small body cannot fill the memory."""
    match encoding:
        case "identity":
            return data
        case "gzip" | "x-gzip" | "deflate":
            # Some clients' deflate lacks the zlib header.
            framed = encoding != "deflate" or (data[:1] and data[0] & 0x0F == 8 and int.from_bytes(data[:2]) % 31 == 0)
            return zlib.decompressobj(32 + zlib.MAX_WBITS if framed else -zlib.MAX_WBITS).decompress(
                data, _MAX_BYTES + 1
            )
        case "zstd":
            return zstd.ZstdDecompressor().decompress(data, _MAX_BYTES + 1)
        case "br":
            return bytes(brotli.Decompressor().process(data, output_buffer_limit=_MAX_BYTES + 1))
    raise ApiError(f"Content-Encoding {encoding!r} is not supported. Use gzip, deflate, br or zstd.", 415)


def check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise ApiError(f"The body is larger than {_MAX_BYTES // 2**20} MB.", 413)


def check_counts(body: Any) -> None:
    """Before the body is decoded, which is where the time goes."""
    most = {"messages": limits.MESSAGES, "input": limits.MESSAGES, "tools": limits.TOOLS}
    for name, limit in most.items() if isinstance(body, dict) else ():
        if isinstance(items := body.get(name), list) and len(items) > limit:
            raise InvalidRequestError(f"{name} has {len(items):,} entries, and may have {limit:,}.", name)


def check_schemas(request: ModelRequest, body_bytes: int) -> None:
    if len(request.tools) > limits.TOOLS:  # namespaces hold more
        raise InvalidRequestError(f"There are {len(request.tools):,} tools, and may be {limits.TOOLS:,}.", "tools")
    if body_bytes <= limits.SCHEMA_BYTES:
        return
    schemas = [(f"of tool {tool.name[:64]!r}", tool.parameters) for tool in request.tools if isinstance(tool, Tool)]
    for owner, schema in [*schemas, ("of the output", request.output and request.output.schema)]:
        if len(dumps(schema)) > limits.SCHEMA_BYTES:
            raise InvalidRequestError(f"The schema {owner} is larger than {limits.SCHEMA_BYTES >> 20} MB.")
