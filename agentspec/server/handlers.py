"""What each POST route does: decode, ask the backend, encode."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from agentspec.adapters.wire import guesses
from agentspec.adapters.wire.fields import JsonFields
from agentspec.adapters.wire.protocol import ReplyWriter
from agentspec.adapters.wire.responses.writer import ResponsesWriter
from agentspec.core.backend import count_tokens, embed
from agentspec.core.catalog import ModelCatalog
from agentspec.core.errors import InvalidRequestError
from agentspec.core.estimate import estimate_tokens
from agentspec.core.events import PATH_HEADER, REASON_HEADER, Event, Finish, GuessedCall, PartEnd, ReplyInfo
from agentspec.core.jsontext import dumps
from agentspec.core.messages import ReplyPart
from agentspec.core.outcomes import ReplyPath
from agentspec.core.reply import fold
from agentspec.core.request import EmbeddingRequest, Request
from agentspec.server.exchange import HttpExchange
from agentspec.server.recorder import EpisodeRecorder
from agentspec.server.request_limits import check_request
from agentspec.server.stored_responses import StoredResponses
from agentspec.server.streaming import KeepAliveStream, StreamTimings
from agentspec.server.tool_gateway import ToolGateway
from agentspec.state.store import Store

BeforeEnd = Callable[[], Awaitable[None]] | None
Answer = tuple[Finish, Sequence[ReplyPart]]

_COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "drafted_tokens", "accepted_tokens")


class RouteHandlers:
    def __init__(
        self,
        catalog: ModelCatalog,
        store: Store,
        patience: StreamTimings,
        tools: ToolGateway | None,
        recorder: EpisodeRecorder | None,
    ) -> None:
        self._recorder = recorder
        self._catalog = catalog
        self._store = store
        self._patience = patience
        self._tools = tools

    async def complete(self, exchange: HttpExchange, body: Any) -> None:
        request = _decoded(exchange, body)
        await self._answer(exchange, request, exchange.codec.reply_writer(request))

    async def respond(self, exchange: HttpExchange, body: Any) -> None:
        stored = StoredResponses(self._store, exchange.caller.name)
        request = _decoded(exchange, await stored.expanded(body))
        writer = ResponsesWriter(request)
        await self._answer(exchange, request, writer, lambda: stored.save(writer.id, writer.output))

    async def count_tokens(self, exchange: HttpExchange, body: Any) -> None:
        request = _decoded(exchange, body)
        if (tokens := await count_tokens(self._catalog.find(request.model), request)) is None:
            tokens = estimate_tokens(request)
            exchange.headers["x-agentspec-estimate"] = "true"
        await exchange.whole(dumps({"input_tokens": tokens}))

    async def embed(self, exchange: HttpExchange, body: Any) -> None:
        name = JsonFields(body).text("model")
        request = EmbeddingRequest(body, name in self._catalog, exchange.caller.credential)
        if (answer := await embed(self._catalog.find(name), request)) is None:
            raise InvalidRequestError(
                f"{name!r} goes to a model that has no embeddings. "
                'Give that name an entry of its own in the config, with kind = "openai".',
                "model",
            )
        await exchange.whole(answer)

    async def _answer(
        self, exchange: HttpExchange, request: Request, writer: ReplyWriter, before_end: BeforeEnd = None
    ) -> None:
        exchange.span.note(model=request.model[:200], entry=self._catalog.entry_for(request.model))
        finish, parts = await (self._streamed if request.stream else self._whole)(exchange, request, writer, before_end)
        exchange.span.note(
            finish=finish.reason, **_path_in(exchange), **{name: getattr(finish.usage, name) for name in _COUNTS}
        )
        if self._recorder and finish.reason in ("stop", "tool_calls") and not request.completion:
            self._recorder.record(request, parts)

    def _events(self, request: Request) -> AsyncGenerator[Event]:
        backend = self._catalog.find(request.model)
        if self._tools and not request.completion:
            return self._tools.watched(backend, request)
        return backend.stream(request)

    async def _whole(
        self, exchange: HttpExchange, request: Request, writer: ReplyWriter, before_end: BeforeEnd
    ) -> Answer:
        written: list[Event] = []
        async with aclosing(self._events(request)) as events:
            async for event in events:
                if isinstance(event, GuessedCall):
                    await exchange.guess_before_whole(event.call)
                else:
                    written.append(event)
        reply = fold(written)
        for head in reply.heads:
            exchange.headers |= head.headers
        exchange.headers.setdefault(PATH_HEADER, ReplyPath.DIRECT)
        body = dumps(writer.whole(reply))
        if before_end:
            await before_end()
        await exchange.whole(body)
        return reply.finish, reply.parts

    async def _streamed(
        self, exchange: HttpExchange, request: Request, writer: ReplyWriter, before_end: BeforeEnd
    ) -> Answer:
        finish = None
        parts = list[ReplyPart]()
        told = False
        async with aclosing(self._events(request)) as events, KeepAliveStream(exchange, writer, self._patience) as line:
            async for event in events:
                if isinstance(event, ReplyInfo):
                    exchange.headers |= event.headers
                    writer.event(event)
                    told |= PATH_HEADER in event.headers and not exchange.streaming
                    continue
                if PATH_HEADER not in exchange.headers:  # a policy would have spoken by now
                    exchange.headers[PATH_HEADER] = ReplyPath.DIRECT
                    told = not exchange.streaming
                if isinstance(event, Finish):
                    finish = event
                elif isinstance(event, GuessedCall):
                    await line.send(guesses.write_guess(event.call))
                else:
                    parts += [event.part] if isinstance(event, PartEnd) else []
                    if data := writer.event(event):
                        await line.send(data)
        if finish is None:
            raise RuntimeError("a backend ended its stream without a Finish")
        ending = writer.event(finish if told else replace(finish, unsent=_path_in(exchange)))
        if before_end:
            await before_end()
        await exchange.stream(ending, last=True)
        return finish, parts


def _path_in(exchange: HttpExchange) -> dict[str, str]:
    names = {"path": PATH_HEADER, "reason": REASON_HEADER}
    return {name: exchange.headers[header] for name, header in names.items() if header in exchange.headers}


def _decoded(exchange: HttpExchange, body: Any) -> Request:
    passed: dict[str, str] = {}
    for name, value in exchange.http.headers.items():
        if name.startswith(exchange.codec.passed_headers):
            passed[name] = f"{passed[name]},{value}" if name in passed else value
    query = exchange.http.scope["query_string"].decode("latin-1")
    reads = guesses.read_reads(exchange.http.headers.get(guesses.READS_HEADER))
    request = exchange.codec.read_request(body)
    (caller, credential) = exchange.caller
    check_request(request, exchange.body_bytes)
    return replace(
        request,
        caller=caller,
        credential=credential,
        headers=passed,
        query=query,
        client_reads={} if request.completion else reads,
        span=exchange.span,
    )
