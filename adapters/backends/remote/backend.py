"""A remote model as a backend."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Any

from agentspec.adapters.backends.local.formats import format_named
from agentspec.adapters.backends.remote import probes
from agentspec.adapters.backends.remote.corrections import RequestCorrections
from agentspec.adapters.backends.remote.keys import UpstreamKey
from agentspec.adapters.backends.remote.limits import UpstreamRateLimiter
from agentspec.adapters.backends.remote.retries import RetryBackoff
from agentspec.adapters.backends.remote.think_tags import ThinkTagSplitter, splitter_for
from agentspec.adapters.backends.remote.transport import ConnectionLostError, HttpTransport, UpstreamResponse
from agentspec.adapters.backends.remote.windows import window_in
from agentspec.adapters.wire import completions, sse
from agentspec.adapters.wire.errors import read_error
from agentspec.adapters.wire.fields import others
from agentspec.adapters.wire.protocol import Codec, ReplyReader, TargetModel
from agentspec.adapters.wire.servers import Server, server_of
from agentspec.config import RemoteModelSettings
from agentspec.core.errors import ApiError, InvalidRequestError, UpstreamError
from agentspec.core.events import Attempt, Event, Finish, PartDelta, PartEnd, PassthroughEvent, ReplyInfo, Usage
from agentspec.core.jsontext import Json, dumps, loads, object_or_none
from agentspec.core.request import EmbeddingRequest, ProbePrefix, Request

_NOT_COUNTED = ("max_tokens", "stream", "stop_sequences", "temperature", "top_p", "top_k", "metadata")
_HEADERS = {"content-type": "application/json", "user-agent": "agentspec"}
_NO_SUCH_ROUTE = (404, 405, 501)
"""Many compatible servers have only the main one."""
_LISTING_SECONDS = 2
_LISTING_KEPT_SECONDS = 30


def _is_content(event: Event) -> bool:
    return isinstance(event, PartDelta | PartEnd | Finish) or (
        isinstance(event, PassthroughEvent) and event.content is not None
    )


def _has_several_choices(request: Request) -> bool:
    if request.completion:
        return len(request.completion.prompts) * request.completion.copies > 1
    return "n" in request.untranslatable


class RemoteBackend:
    def __init__(self, name: str, codec: Codec, settings: RemoteModelSettings, api_key: str | None) -> None:
        self._name = name
        self._codec = codec
        self._settings = settings
        self._key = UpstreamKey(codec, api_key)
        self._transport = HttpTransport(settings.url, settings.timeout)
        self._limits = UpstreamRateLimiter(
            name, settings.requests_per_minute, settings.max_concurrency, settings.max_queue
        )
        self._system_messages: dict[str, int] = {}
        self._listing: list[Json] = []
        self._listed_at = -math.inf

    def stream(self, request: Request) -> AsyncGenerator[Event]:
        return self._probe(request, request.probe) if request.probe else self._reply(request)

    async def _reply(self, request: Request) -> AsyncGenerator[Event]:
        started = time.perf_counter()
        written = self._written(request)
        if request.trunk:
            written = probes.streamed(written)
        corrections = RequestCorrections(request, written, self._system_messages)
        retries = RetryBackoff(self._settings.retries if request.retry else 0)
        while True:
            # Nothing goes out before the first content, so until then a failure can be retried unseen.
            held: list[Event] | None = []
            splitter = self._splitter(request)
            try:
                async with aclosing(self._attempt(request, dumps(corrections.body))) as batches:
                    async for events in batches:
                        if splitter is not None:
                            events = splitter.split(events)
                        if held is not None:
                            held += events
                            if not any(map(_is_content, events)):
                                continue
                            events = held
                            held = None
                            corrections.remember()
                        for event in events:
                            if isinstance(event, Finish):
                                attempt = Attempt(written["model"], event.usage, time.perf_counter() - started)
                                event = replace(event, attempts=(attempt,))
                            yield event
                return
            except ApiError as error:
                if held is None:
                    raise
                if not (self._codec.name == "chat" and corrections.correct(error)):
                    await retries.wait_or_raise(error)

    async def _probe(self, request: Request, probe: ProbePrefix) -> AsyncGenerator[Event]:
        """Only while there is room, since a real request may need the place."""
        events: list[Event] = []
        if self._limits.has_room:
            form = format_named(self._settings.tool_format)
            written = RequestCorrections(request, self._written(request), self._system_messages).body
            body = dumps(probes.continuing(written, request, probe, form))
            async with aclosing(self._attempt(request, body)) as batches:
                events = probes.read([event async for batch in batches for event in batch], request, form)
        for event in [*events, Finish("stop", Usage())]:
            yield event

    async def count_tokens(self, request: Request) -> int | None:
        if self._codec.name != "messages":
            return None
        body = others(self._written(request), _NOT_COUNTED)
        try:
            answer = await self._call("/messages/count_tokens", body, self._key_for(request), request)
        except ApiError as error:
            if error.status in _NO_SUCH_ROUTE:
                return None
            raise
        tokens = (object_or_none(answer) or {}).get("input_tokens")
        return tokens if isinstance(tokens, int) else None

    async def embed(self, request: EmbeddingRequest) -> bytes | None:
        if self._codec.name == "messages":
            return None
        # An entry that was reached as the default or by a glob names a chat model, which cannot embed.
        model = (request.by_name and self._settings.model) or request.body["model"]
        return await self._call("/embeddings", request.body | {"model": model}, self._key_for(request))

    async def list_models(self) -> list[str] | None:
        """Costs nothing, and needs a valid key. None if the server has no such list."""
        try:
            models = await self._models()
        except ApiError as error:
            if error.status in _NO_SUCH_ROUTE:
                return None
            raise
        return None if models is None else [str(model.get("id")) for model in models]

    async def context_window(self, model: str) -> int | None:
        """Ask the server's own list. One that is down, slow or closed to the proxy's key tells nothing."""
        if self._server(model) == "provider":
            return None
        if time.monotonic() - self._listed_at > _LISTING_KEPT_SECONDS:
            try:
                async with asyncio.timeout(_LISTING_SECONDS):
                    self._listing = await self._models() or []
            except (ApiError, TimeoutError):
                self._listing = []
            self._listed_at = time.monotonic()
        return window_in(self._listing, self._settings.model or model)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def _models(self) -> list[Json] | None:
        async with self._send("/models", None, self._key, None) as response:
            models = (object_or_none(await response.rest()) or {}).get("data")
        return [model for model in models if isinstance(model, dict)] if isinstance(models, list) else None

    def _server(self, model: str) -> Server:
        return server_of(self._settings.server, self._settings.url, self._settings.model or model)

    def _codec_for(self, request: Request | None) -> Codec:
        return completions.CODEC if request is not None and request.completion else self._codec

    def _splitter(self, request: Request) -> ThinkTagSplitter | None:
        if self._codec_for(request).name != "chat":
            return None
        model = self._settings.model or request.model
        return splitter_for(request, self._settings.think_tags, model, self._server(model))

    def _written(self, request: Request) -> Json:
        target = TargetModel(
            self._settings.model or request.model, self._settings.max_tokens, self._server(request.model)
        )
        return others(self._codec_for(request).write_request(request, target), self._settings.drop)

    async def _attempt(self, request: Request, body: bytes) -> AsyncGenerator[list[Event]]:
        codec = self._codec_for(request)
        reader = codec.reply_reader()
        key = self._key_for(request)
        last = None
        try:
            async with self._send(codec.path, body, key, request) as response:
                yield [ReplyInfo(response.headers if request.raw(codec.name) is not None else {})]
                async with aclosing(self._read(response, reader, key, request)) as batches:
                    async for events in batches:
                        if events and isinstance(events[-1], Finish):
                            last = events
                            break
                        yield events
                await response.linger()
        except ConnectionLostError as error:
            # A connection that breaks after the reply's end has lost nothing.
            try:
                last = reader.close()
            except UpstreamError:
                raise error from None
        yield last or reader.close()

    async def _read(
        self, response: UpstreamResponse, reader: ReplyReader, key: UpstreamKey, request: Request
    ) -> AsyncGenerator[list[Event]]:
        """Goes by the first byte, because servers mislabel streams, and some ignore `stream`."""
        chunk = b""
        while not chunk.strip() and (chunk := await response.next_bytes()):
            pass
        if chunk.lstrip().startswith((b"{", b"[", b"<")):
            yield parsed(lambda data: reader.whole(loads(data)), key.removed_from(await response.rest(chunk)))
            return
        framer = sse.SseParser()
        # Some upstreams never close the stream. With several choices, though, one may be yet to begin.
        may_stop_early = not _has_several_choices(request)
        last_content_at = time.monotonic()
        while chunk:
            for data in framer.feed(chunk):
                was_complete = reader.closing_seconds is not None
                events = parsed(reader.feed, key.removed_from(data))
                yield events
                if not was_complete or any(isinstance(event, PartDelta) for event in events):
                    last_content_at = time.monotonic()
            patience = reader.closing_seconds
            if patience is None or not may_stop_early:
                chunk = await response.next_bytes()
            else:
                chunk = await response.next_bytes_within(last_content_at + patience - time.monotonic())
        for data in framer.close():
            yield parsed(reader.feed, key.removed_from(data))

    def _key_for(self, request: Request | EmbeddingRequest) -> UpstreamKey:
        if not self._settings.api_key_from_caller:
            return self._key
        same = isinstance(request, Request) and request.raw(self._codec.name) is not None
        return UpstreamKey.of_caller(self._name, self._codec, request.credential, same_protocol=same)

    async def _call(self, path: str, body: Json, key: UpstreamKey, request: Request | None = None) -> bytes:
        data = dumps(body)
        retries = RetryBackoff(self._settings.retries)
        while True:
            try:
                async with self._send(path, data, key, request) as response:
                    answer = key.removed_from(await response.rest())
                if (parsed := object_or_none(answer)) is None or parsed.get("error"):
                    raise read_error(self._codec.name, _error_body(answer))
                return answer
            except ApiError as error:
                await retries.wait_or_raise(error)

    @asynccontextmanager
    async def _send(
        self, path: str, body: bytes | None, key: UpstreamKey, request: Request | None
    ) -> AsyncIterator[UpstreamResponse]:
        codec = self._codec_for(request)
        headers = dict(codec.default_headers)
        query = ""
        if request is not None and request.raw(codec.name) is not None:
            headers = headers | dict(request.headers)
            query = request.query
        if request is not None:
            headers |= request.span.headers
        headers |= _HEADERS | key.headers
        # The limits are on a model's work, which a GET is not.
        turn = nullcontext() if body is None else self._limits.turn()
        async with turn, self._transport.send(path, query, headers, body) as response:
            response.headers = {
                name: key.removed_from(text.encode()).decode() for name, text in response.headers.items()
            }
            if response.status >= 400:
                problem = _error_body(key.removed_from(await response.rest(), is_reply=False))
                raise read_error(codec.name, problem, response.status, response.headers)
            if response.status >= 300:
                raise UpstreamError("The upstream redirected the request. Set base_url to its final address.")
            yield response


def parsed(read: Callable[[bytes], list[Event]], data: bytes) -> list[Event]:
    try:
        return read(data) if data.strip() else []
    except (ValueError, TypeError, InvalidRequestError) as error:
        sample = data[:120].decode(errors="replace")
        raise UpstreamError(f"The upstream sent what its protocol does not allow ({error}): {sample!r}") from None


def _error_body(data: bytes) -> Any:
    try:
        return loads(data)
    except ValueError:
        return data[:500].decode(errors="replace").strip()
