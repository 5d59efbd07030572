"""A Chat Completions server that answers at once with fixed bytes, so that only the proxy is measured."""

import asyncio
import re
import sys

from agentspec.adapters.wire import sse
from agentspec.core.jsontext import Json, dumps

CHUNKS = 500
LAST_WORD = "finis"

_HEAD = {"id": "chatcmpl-1", "created": 1, "model": "scripted"}
_USAGE = {"prompt_tokens": 500, "completion_tokens": CHUNKS, "total_tokens": 500 + CHUNKS}


def _chunk(delta: Json, reason: str | None = None) -> Json:
    return {
        **_HEAD,
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": delta, "finish_reason": reason}],
    }


def _stream() -> list[bytes]:
    words = [_chunk({"content": f"word{number} "}) for number in range(CHUNKS - 1)]
    ending = [_chunk({"content": LAST_WORD}), _chunk({}, "stop"), _chunk({}) | {"choices": [], "usage": _USAGE}]
    frames = [
        *map(sse.frame, [_chunk({"role": "assistant", "content": ""}), *words, *ending]),
        b"data: [DONE]\n\n",
        b"",
    ]
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    return [head, *(b"%x\r\n%s\r\n" % (len(frame), frame) for frame in frames)]


def _whole() -> list[bytes]:
    choice = {"index": 0, "message": {"role": "assistant", "content": LAST_WORD}, "finish_reason": "stop"}
    body = dumps({**_HEAD, "object": "chat.completion", "choices": [choice], "usage": _USAGE})
    return [b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)]


async def _serve(port: int) -> None:
    stream = _stream()
    whole = _whole()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while length := re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n")):
                body = await reader.readexactly(int(length[1]))
                # A write for each chunk, as a model's server makes.
                wants_stream = b'"stream":true' in body or b'"stream": true' in body
                pieces = stream if wants_stream else whole
                for piece in pieces:
                    writer.write(piece)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1])))
