"""`agentspec.wrap`: lets a run see what an OpenAI or Anthropic client sends and receives.

Both SDKs put every request through one method of their HTTP client, whichever of their many calls made it.
"""

import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from typing import Any, TypeVar

from agentspec.adapters.frameworks.current import current_session
from agentspec.adapters.frameworks.in_process import InProcessRequest
from agentspec.adapters.frameworks.traffic_observer import ModelTrafficObserver
from agentspec.adapters.wire import chat, guesses, messages, responses

Client = TypeVar("Client")

# Where the SDKs keep their HTTP client, and where frameworks' models keep the SDK's.
_HOLDERS = ("_client", "_async_client", "root_client", "root_async_client", "client", "bound", "wrapped")
_MARK = "_agentspec_tapped"


def wrap(client: Client) -> Client:
    """Returns the same client. It behaves as before, and inside a run the prefetcher follows its requests."""
    if not tap(client) and not any(base.__module__.startswith("langchain_core.") for base in type(client).__mro__):
        raise TypeError(f"agentspec.wrap takes an OpenAI or Anthropic client, not {client!r:.80}.")
    return client


def tap(holder: object, depth: int = 4) -> bool:
    """Whether an HTTP client was found."""
    if hasattr(holder, "send") and hasattr(holder, "build_request"):
        if not hasattr(holder, _MARK):
            setattr(holder, _MARK, True)
            holder.send = (_async_send if inspect.iscoroutinefunction(holder.send) else _send)(holder.send)
        return True
    inner = [getattr(holder, name, None) for name in _HOLDERS] if depth else []
    return sum(tap(one, depth - 1) for one in inner if one is not None) > 0


def _listen(request: Any) -> tuple[ModelTrafficObserver, InProcessRequest | None] | None:
    session = current_session()
    codecs = (chat.CODEC, responses.CODEC, messages.CODEC)
    codec = next((codec for codec in codecs if request.url.path.endswith(codec.path)), None)
    if session is None or codec is None or request.method != "POST" or "/threads/" in request.url.path:
        return None
    listener = ModelTrafficObserver(session, codec, lambda: request.content)
    request.headers.update({name: value for name, value in listener.headers.items() if name not in request.headers})
    here = listener.model is not None and session.home.catalog.answers(listener.model)
    return listener, InProcessRequest(session.home, codec.path, request) if here else None


def _send(send: Callable[..., Any]) -> Callable[..., Any]:
    def tapped(request: Any, *, stream: bool = False, **options: Any) -> Any:
        if (listening := _listen(request)) is None:
            return send(request, stream=stream, **options)
        listener, here = listening
        try:
            response = here.send() if here else send(request, stream=True, **options)
            if guesses.ENVELOPE_HEADER in response.headers:
                with closing(response):
                    events = [one for chunk in response.iter_bytes() for one in listener.envelope_chunk(chunk)]
                response = _opened(response, events)
            if stream and listener.streamed and response.is_success:
                response.iter_bytes = _heard(response, listener)
                return response
            with closing(response):
                response.read()
        except BaseException:
            listener.close()
            raise
        return _heard_whole(response, listener)

    return tapped


def _async_send(send: Callable[..., Any]) -> Callable[..., Any]:
    async def tapped(request: Any, *, stream: bool = False, **options: Any) -> Any:
        if (listening := _listen(request)) is None:
            return await send(request, stream=stream, **options)
        listener, here = listening
        try:
            response = await (here.asend() if here else send(request, stream=True, **options))
            if guesses.ENVELOPE_HEADER in response.headers:
                async with aclosing(response):
                    events = [one async for chunk in response.aiter_bytes() for one in listener.envelope_chunk(chunk)]
                response = _opened(response, events)
            if stream and listener.streamed and response.is_success:
                response.aiter_bytes = _async_heard(response, listener)
                return response
            async with aclosing(response):
                await response.aread()
        except BaseException:
            listener.close()
            raise
        return _heard_whole(response, listener)

    return tapped


def _heard(response: Any, listener: ModelTrafficObserver) -> Callable[..., Iterator[bytes]]:
    def iter_bytes(*args: Any, **kwargs: Any) -> Iterator[bytes]:
        del response.iter_bytes
        with closing(listener):
            for chunk in response.iter_bytes(*args, **kwargs):
                listener.chunk(chunk)
                yield chunk

    return iter_bytes


def _async_heard(response: Any, listener: ModelTrafficObserver) -> Callable[..., AsyncIterator[bytes]]:
    async def aiter_bytes(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        del response.aiter_bytes
        with closing(listener):
            async with aclosing(response.aiter_bytes(*args, **kwargs)) as chunks:
                async for chunk in chunks:
                    listener.chunk(chunk)
                    yield chunk

    return aiter_bytes


def _heard_whole(response: Any, listener: ModelTrafficObserver) -> Any:
    if response.is_success:
        (listener.chunk if listener.streamed else listener.whole)(response.content)
    listener.close()
    return response


def _opened(envelope: Any, events: list[bytes]) -> Any:
    httpx = sys.modules[type(envelope).__module__.partition(".")[0]]
    if not events:
        raise httpx.RemoteProtocolError("The proxy's answer ended before the reply.", request=envelope.request)
    status, headers, body = guesses.read_envelope(events[0])
    response = httpx.Response(status, headers=headers, content=body, request=envelope.request)
    response.elapsed = envelope.elapsed
    return response
