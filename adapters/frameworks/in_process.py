"""Answers an SDK's request from a config's models, by running the proxy's own app on the background loop."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from starlette.types import Message

if TYPE_CHECKING:
    from agentspec.adapters.frameworks.background_loop import BackgroundLoop


class InProcessRequest:
    def __init__(self, background: "BackgroundLoop", path: str, request: Any) -> None:
        self._background = background
        self._path = path
        self._request = request
        # The SDKs use httpx or httpx2, according to their age.
        self._httpx = sys.modules[type(request).__module__.partition(".")[0]]
        self._timeout = request.extensions.get("timeout", {}).get("read")
        self._began = time.monotonic()
        self._incoming: asyncio.Queue[Message] = asyncio.Queue()
        self._outgoing: asyncio.Queue[Message] = asyncio.Queue()
        self._incoming.put_nowait({"type": "http.request", "body": request.content})

    def send(self) -> Any:
        def receive() -> Message:
            with self._receiving() as next_message:
                return next_message.result(self._timeout)

        def body() -> Iterator[bytes]:
            while True:
                message = receive()
                yield message["body"]
                if not message.get("more_body"):
                    return

        self._start()
        response = self._response(receive(), body())
        response.stream.close = self._disconnect
        return response

    async def asend(self) -> Any:
        async def receive() -> Message:
            with self._receiving() as next_message:
                return await asyncio.wait_for(asyncio.wrap_future(next_message), self._timeout)

        async def body() -> AsyncIterator[bytes]:
            while True:
                message = await receive()
                yield message["body"]
                if not message.get("more_body"):
                    return

        async def disconnect() -> None:
            self._disconnect()

        self._start()
        response = self._response(await receive(), body())
        response.stream.aclose = disconnect
        return response

    def _start(self) -> None:
        headers = [(name.lower(), value) for name, value in self._request.headers.raw]
        scope = {"type": "http", "method": "POST", "path": self._path, "headers": headers}

        async def serve() -> None:
            await self._background.app(
                scope | {"query_string": self._request.url.query}, self._incoming.get, self._outgoing.put
            )

        self._serving = asyncio.run_coroutine_threadsafe(serve(), self._background.loop)

    @contextmanager
    def _receiving(self) -> Iterator[Future[Message]]:
        next_message = asyncio.run_coroutine_threadsafe(self._outgoing.get(), self._background.loop)
        try:
            yield next_message
        except BaseException as error:
            next_message.cancel()
            self._disconnect()
            if isinstance(error, TimeoutError):
                raise self._httpx.ReadTimeout("The model took too long.", request=self._request) from None
            raise

    def _response(self, start: Message, body: object) -> Any:
        response = self._httpx.Response(start["status"], headers=start["headers"], content=body, request=self._request)
        response.elapsed = timedelta(seconds=time.monotonic() - self._began)
        return response

    def _disconnect(self) -> None:
        self._background.loop.call_soon_threadsafe(self._incoming.put_nowait, {"type": "http.disconnect"})
