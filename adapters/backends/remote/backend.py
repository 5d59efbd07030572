"""A remote model as a backend."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial

from agentspec.adapters.backends.local.formats import format_named
from agentspec.adapters.backends.remote import compaction, probes
from agentspec.adapters.backends.remote.attempts import AttemptTracer
from agentspec.adapters.backends.remote.corrections import LearnedRefusals, RejectedRequestFixer
from agentspec.adapters.backends.remote.keys import UpstreamKey
from agentspec.adapters.backends.remote.limits import UpstreamRateLimiter
from agentspec.adapters.backends.remote.provider_calls import Sender, send_signed, with_extra_body
from agentspec.adapters.backends.remote.reading import error_body, read_reply
from agentspec.adapters.backends.remote.retries import RetryBackoff
from agentspec.adapters.backends.remote.sign_in import key_of_entry
from agentspec.adapters.backends.remote.socket_transport import SocketTransport
from agentspec.adapters.backends.remote.think_tags import LoneTagLog, ThinkTagSplitter, splitter_for
from agentspec.adapters.backends.remote.transport import ConnectionLostError, HttpTransport, UpstreamResponse
from agentspec.adapters.backends.remote.windows import window_in
from agentspec.adapters.fitting.body import fitted_body, target_of
from agentspec.adapters.fitting.families import check_family
from agentspec.adapters.providers.base import HttpCall
from agentspec.adapters.wire import completions
from agentspec.adapters.wire.cache_hints import takes_cache_key, with_cache_key
from agentspec.adapters.wire.callers import sign_in_headers
from agentspec.adapters.wire.errors import read_error
from agentspec.adapters.wire.fields import others
from agentspec.adapters.wire.protocol import Codec
from agentspec.adapters.wire.refresh import refresh_body
from agentspec.adapters.wire.servers import Server
from agentspec.config import RemoteModelSettings
from agentspec.core.backend import CompactedHistory
from agentspec.core.errors import NO_SUCH_ROUTE, ApiError, UpstreamError
from agentspec.core.events import (
    Event,
    Finish,
    ModelAttempt,
    PartDelta,
    PartEnd,
    PassthroughEvent,
    ReplyMetadata,
    Usage,
)
from agentspec.core.jsontext import Json, dumps, object_or_none
from agentspec.core.request import EmbeddingRequest, ForkProbePrefix, Request
from agentspec.core.wire import OriginalJson

_NOT_FOR_COUNTING = ("max_tokens", "stream", "stop_sequences", "temperature", "top_p", "top_k", "metadata")
_HEADERS = {"content-type": "application/json", "user-agent": "agentspec"}
_LISTING_SECONDS = 2
_LISTING_KEPT_SECONDS = 30


def _is_content(event: Event) -> bool:
    return isinstance(event, PartDelta | PartEnd | Finish) or (
        isinstance(event, PassthroughEvent) and event.content is not None
    )


class RemoteBackend:
    """Calls one upstream model over HTTP, with retries and rate limits, and streams its replies as events."""

    def __init__(self, name: str, codec: Codec, settings: RemoteModelSettings, api_key: str | None) -> None:
        check_family(name, settings.family)
        self._name = name
        self._codec = codec
        self._settings = settings
        self._key = key_of_entry(name, codec, settings, api_key)
        self._transport = HttpTransport(
            settings.url, settings.timeout, versioned=settings.provider_details.versioned_paths
        )
        self._sockets = SocketTransport(self._transport, settings)
        self._limiter = UpstreamRateLimiter(
            name, settings.requests_per_minute, settings.max_concurrency, settings.max_queue
        )
        self._refusals = LearnedRefusals(codec.name, frozenset(settings.extra_body))
        self._adds_cache_keys = settings.cache_hints and codec.name != "messages" and settings.server is None
        self._lone_tags = LoneTagLog()
        self._listing: list[Json] = []
        self._listed_at = -math.inf

    def stream(self, request: Request) -> AsyncGenerator[Event]:
        if request.probe:
            return self._probe(request, request.probe)
        if request.refresh_body:
            return self._refresh(request, request.refresh_body)
        return self._reply(request)

    def refresh_request(self, request: Request) -> Request:
        """Return a request that renews this one's prompt cache. It holds the prompt only as the bytes to send."""
        kept = replace(request, postscript=None)
        body = RejectedRequestFixer(kept, self._request_body(kept), self._refusals).body
        profile = target_of(self._settings, request.model).profile
        return Request(
            request.model,
            messages=(),
            caller=request.caller,
            credential=request.credential if self._settings.api_key_from_caller else None,
            headers=request.headers,
            query=request.query,
            refresh_body=dumps(refresh_body(self._codec.name, request, body, self._settings.drop, profile)),
            stripped_protocol=request.stripped_protocol,
            native=OriginalJson(request.native.protocol, {}) if request.native else None,
        )

    async def _reply(self, request: Request) -> AsyncGenerator[Event]:
        started = time.perf_counter()
        request_body = self._request_body(request)
        if request.fork_id:
            request_body = probes.streamed(request_body)
        corrections = RejectedRequestFixer(request, request_body, self._refusals)
        async with aclosing(self._with_retries(request, corrections)) as batches:
            async for events in batches:
                for event in events:
                    if isinstance(event, Finish):
                        attempt = ModelAttempt(request_body["model"], event.usage, time.perf_counter() - started)
                        event = replace(event, attempts=(attempt,))
                    yield event

    async def _with_retries(self, request: Request, corrections: RejectedRequestFixer) -> AsyncGenerator[list[Event]]:
        """Send a request until its reply begins, and yield that reply's events in batches."""
        retries = RetryBackoff(self._settings.retries if request.retry else 0)
        with AttemptTracer(request.span) as attempts:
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
                            yield events
                    return
                except ApiError as error:
                    if held is None:
                        raise
                    with attempts.retrying(error):
                        if corrections.remove_added_cache_key(error, self._codec.name):
                            self._adds_cache_keys = False
                        elif not corrections.correct(error):
                            await retries.wait_or_raise(error)

    async def _refresh(self, request: Request, body: bytes) -> AsyncGenerator[Event]:
        async with aclosing(self._attempt(request, body)) as batches:
            async for events in batches:
                for event in events:
                    yield event

    async def _probe(self, request: Request, probe: ForkProbePrefix) -> AsyncGenerator[Event]:
        """Ask the upstream to continue a reply with a tool call.

        The probe is skipped unless there is spare capacity, since a real request may need it.
        """
        events: list[Event] = []
        if self._limiter.has_room:
            form = format_named(self._settings.tool_format)
            request_body = RejectedRequestFixer(request, self._request_body(request), self._refusals).body
            body = dumps(probes.continuing(request_body, request, probe, form))
            async with aclosing(self._attempt(request, body)) as batches:
                events = probes.read([event async for batch in batches for event in batch], request, form)
        for event in [*events, Finish("stop", Usage())]:
            yield event

    async def count_tokens(self, request: Request) -> int | None:
        if self._codec.name != "messages":
            return None
        body = others(self._request_body(request), (*_NOT_FOR_COUNTING, *self._settings.extra_body))
        try:
            answer = await self._call("/messages/count_tokens", body, self._key_for(request), request)
        except ApiError as error:
            if error.status in NO_SUCH_ROUTE:
                return None
            raise
        tokens = (object_or_none(answer) or {}).get("input_tokens")
        return tokens if isinstance(tokens, int) else None

    async def compact(self, request: Request) -> CompactedHistory | None:
        body = others(self._request_body(request), self._settings.extra_body)
        return await compaction.compact(body, partial(self._call, key=self._key_for(request), request=request))

    async def embed(self, request: EmbeddingRequest) -> bytes | None:
        if self._codec.name == "messages":
            return None
        # An entry that was reached as the default or by a glob names a chat model, which cannot embed.
        model = request.body["model"]
        if request.by_name and self._settings.model:
            model = self._settings.model
        return await self._call("/embeddings", request.body | {"model": model}, self._key_for(request))

    async def list_models(self) -> list[str] | None:
        """Return the ids of the server's models, or None if it has no such list.

        The call costs nothing, and needs a valid key.
        """
        await self._key.renew()  # so that the sign-in is checked even where there is no list
        try:
            models = await self._models()
        except ApiError as error:
            if error.status in NO_SUCH_ROUTE:
                return None
            raise
        if models is None:
            return None
        return [str(model.get("id")) for model in models]

    async def context_window(self, model: str) -> int | None:
        """Look up a model's context window in the server's list of models.

        Return None if the server is down, is slow or refuses the proxy's key.
        """
        if self._server(model) == "provider" or not self._settings.provider_details.lists_models:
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
        await self._sockets.aclose()
        await self._transport.aclose()

    async def _models(self) -> list[Json] | None:
        async with self._send("/models", None, self._key, None) as response:
            models = (object_or_none(await response.rest()) or {}).get("data")
        if not isinstance(models, list):
            return None
        return [model for model in models if isinstance(model, dict)]

    def _server(self, model: str) -> Server:
        return target_of(self._settings, model).server

    def _codec_for(self, request: Request | None) -> Codec:
        if request is not None and request.completion:
            return completions.CODEC
        return self._codec

    def _splitter(self, request: Request) -> ThinkTagSplitter | None:
        if self._codec_for(request).name != "chat":
            return None
        model = self._settings.model or request.model
        return splitter_for(request, self._settings.think_tags, model, self._server(model), self._lone_tags)

    def _request_body(self, request: Request) -> Json:
        settings = self._settings
        target = target_of(settings, request.model)
        body = fitted_body(self._codec_for(request), request, target)
        model = settings.family or target.model
        if self._adds_cache_keys and not request.completion and takes_cache_key(settings.url, model, settings.provider):
            body = with_cache_key(body, request)
        return with_extra_body(others(body, settings.drop), settings.extra_body)

    async def _attempt(self, request: Request, body: bytes) -> AsyncGenerator[list[Event]]:
        """Send the request once, and yield the reply's events in batches."""
        codec = self._codec_for(request)
        reader = codec.reply_reader()
        key = self._key_for(request)
        last = None
        try:
            async with self._send(codec.path, body, key, request) as response:
                same_protocol = request.raw(codec.name) is not None
                yield [ReplyMetadata(response.headers if same_protocol else {})]
                async with aclosing(read_reply(response, reader, key, request)) as batches:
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

    def _key_for(self, request: Request | EmbeddingRequest) -> UpstreamKey:
        if not self._settings.api_key_from_caller:
            return self._key
        same_protocol = isinstance(request, Request) and request.came_in(self._codec.name)
        return UpstreamKey.of_caller(
            self._name, self._codec, self._settings, request.credential, same_protocol=same_protocol
        )

    async def _call(self, path: str, body: Json, key: UpstreamKey, request: Request | None = None) -> bytes:
        """Post a request that is not streamed, with retries, and return the response's body."""
        data = dumps(body)
        retries = RetryBackoff(self._settings.retries if request is None or request.retry else 0)
        while True:
            try:
                async with self._send(path, data, key, request) as response:
                    answer = key.removed_from(await response.rest())
                decoded = object_or_none(answer)
                if decoded is None or decoded.get("error"):
                    raise read_error(self._codec.name, error_body(answer))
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
        elif request is not None and request.came_in(codec.name) and self._settings.api_key_from_caller:
            headers |= sign_in_headers(request)
        if request is not None:
            headers |= request.span.headers
        call = HttpCall(path, query, headers | _HEADERS, body)
        # A refresh that waited in the queue would delay real requests, and come too late.
        may_wait = request is None or request.refresh_body is None
        span = request.span if request else None
        # A GET makes the model do no work, so it is not rate limited.
        admission = nullcontext() if body is None else self._limiter.turn(may_wait=may_wait, span=span)
        send: Sender = self._transport.send
        if request is not None and self._sockets.carries(path, request):
            send = partial(self._sockets.send, request)
        async with admission, send_signed(self._transport, send, self._settings, key, call) as response:
            response.headers = {
                name: key.removed_from(text.encode()).decode() for name, text in response.headers.items()
            }
            if response.status >= 400:
                problem = error_body(key.removed_from(await response.rest(), is_reply=False))
                raise read_error(codec.name, problem, response.status, response.headers)
            if response.status >= 300:
                raise UpstreamError("The upstream redirected the request. Set base_url to its final address.")
            yield response
