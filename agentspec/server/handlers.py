"""The handlers of the POST routes. Each decodes the request, calls the backend and encodes the reply."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from agentspec.adapters.wire import guesses
from agentspec.adapters.wire.fields import JsonFieldReader, others
from agentspec.adapters.wire.protocol import ReplyWriter
from agentspec.adapters.wire.responses.writer import ResponsesReplyWriter
from agentspec.core.backend import compact, count_tokens, embed
from agentspec.core.catalog import ModelCatalog
from agentspec.core.errors import InvalidRequestError
from agentspec.core.estimate import estimate_tokens
from agentspec.core.events import PATH_HEADER, REASON_HEADER, Event, Finish, GuessedCall, PartEnd, ReplyMetadata, Usage
from agentspec.core.jsontext import dumps
from agentspec.core.messages import ReplyPart, ToolCall
from agentspec.core.outcomes import ReplyPath
from agentspec.core.reply import fold
from agentspec.core.request import EmbeddingRequest, Request
from agentspec.server.budgets import ClientBudgets
from agentspec.server.connection_history import LANE_KEY
from agentspec.server.exchange import HttpExchange
from agentspec.server.recorder import EpisodeRecorder
from agentspec.server.request_limits import check_request
from agentspec.server.stored_responses import StoredResponses
from agentspec.server.streaming import KeepAliveStream, KeepAliveTimings
from agentspec.server.tool_gateway import McpGatewayInterface
from agentspec.state.store import Store
from agentspec.telemetry.timelines.pieces import note_opening

BeforeEnd = Callable[[], Awaitable[None]] | None
Answer = tuple[Finish, Sequence[ReplyPart]]

_TOKEN_COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "drafted_tokens", "accepted_tokens")


class RouteHandlers:
    def __init__(
        self,
        catalog: ModelCatalog,
        store: Store,
        timings: KeepAliveTimings,
        tool_gateway: McpGatewayInterface | None,
        recorder: EpisodeRecorder | None,
        budgets: ClientBudgets,
    ) -> None:
        self._budgets = budgets
        self._recorder = recorder
        self._catalog = catalog
        self._store = store
        self._timings = timings
        self._tool_gateway = tool_gateway

    async def complete(self, exchange: HttpExchange, body: Any) -> None:
        request = _decode_request(exchange, body)
        await self._answer(exchange, request, exchange.codec.reply_writer(request))

    async def respond(self, exchange: HttpExchange, body: Any) -> None:
        lane = exchange.http.scope.get(LANE_KEY)
        stored = StoredResponses(self._store, exchange.caller.name, lane)
        expanded = await stored.expanded(body)
        generates = True
        if lane:
            generates = JsonFieldReader(expanded).get("generate", bool) is not False
            expanded = others(expanded, ["generate"])
        request = _decode_request(exchange, expanded)
        writer = ResponsesReplyWriter(request)
        if not generates:
            # A warm-up calls no model. It leaves an empty response, which the next request continues.
            self._catalog.find(request.model)
            await stored.save(writer.id, [])
            await exchange.stream(writer.event(Finish("stop", Usage())), last=True)
            return
        await self._answer(exchange, request, writer, lambda: stored.save(writer.id, writer.output))

    async def compact(self, exchange: HttpExchange, body: Any) -> None:
        stored = StoredResponses(self._store, exchange.caller.name)
        request = _decode_request(exchange, await stored.expanded(body))
        exchange.span.note(model=request.model[:200], entry=self._catalog.entry_for(request.model))
        await self._budgets.admit(request.caller, exchange.span)
        compacted = await compact(self._catalog.find(request.model), request)
        if compacted is None:
            raise InvalidRequestError(
                f"{request.model!r} goes to a model that cannot compact a history. That takes an entry with "
                'kind = "responses" whose server has /responses/compact, or a policy with one as its strong model.',
                "model",
            )
        exchange.span.note(path=ReplyPath.DIRECT)
        await exchange.send_whole(compacted.body)

    async def count_tokens(self, exchange: HttpExchange, body: Any) -> None:
        request = _decode_request(exchange, body)
        tokens = await count_tokens(self._catalog.find(request.model), request)
        if tokens is None:
            tokens = estimate_tokens(request)
            exchange.headers["x-agentspec-estimate"] = "true"
        await exchange.send_whole(dumps({"input_tokens": tokens}))

    async def embed(self, exchange: HttpExchange, body: Any) -> None:
        name = JsonFieldReader(body).text("model")
        request = EmbeddingRequest(body, name in self._catalog, exchange.caller.credential)
        await self._budgets.admit(exchange.caller.name, exchange.span)
        answer = await embed(self._catalog.find(name), request)
        if answer is None:
            raise InvalidRequestError(
                f"{name!r} goes to a model that has no embeddings. "
                'Give that name an entry of its own in the config, with kind = "openai".',
                "model",
            )
        await exchange.send_whole(answer)

    async def _answer(
        self, exchange: HttpExchange, request: Request, writer: ReplyWriter, before_end: BeforeEnd = None
    ) -> None:
        exchange.span.note(model=request.model[:200], entry=self._catalog.entry_for(request.model))
        exchange.span.defer(partial(note_opening, request))
        await self._budgets.admit(request.caller, exchange.span)
        send_reply = self._stream_reply if request.stream else self._send_whole_reply
        finish, parts = await send_reply(exchange, request, writer, before_end)
        token_counts = {name: getattr(finish.usage, name) for name in _TOKEN_COUNTS}
        exchange.span.note(finish=finish.reason, **_path_and_reason(exchange), **token_counts)
        exchange.span.details["tools"] = ", ".join(part.name for part in parts if isinstance(part, ToolCall))
        if self._recorder and finish.reason in ("stop", "tool_calls") and not request.completion:
            self._recorder.record(request, parts)

    def _events(self, request: Request) -> AsyncGenerator[Event]:
        backend = self._catalog.find(request.model)
        if self._tool_gateway and not request.completion:
            return self._tool_gateway.watched(backend, request)
        return backend.stream(request)

    async def _send_whole_reply(
        self, exchange: HttpExchange, request: Request, writer: ReplyWriter, before_end: BeforeEnd
    ) -> Answer:
        reply_events: list[Event] = []
        async with aclosing(self._events(request)) as events:
            async for event in events:
                if isinstance(event, GuessedCall):
                    await exchange.send_guess(event.call)
                else:
                    reply_events.append(event)
        reply = fold(reply_events)
        for info in reply.infos:
            exchange.headers |= info.headers
        exchange.headers.setdefault(PATH_HEADER, ReplyPath.DIRECT)
        body = dumps(writer.whole(reply))
        if before_end:
            await before_end()
        await exchange.send_whole(body)
        return reply.finish, reply.parts

    async def _stream_reply(
        self, exchange: HttpExchange, request: Request, writer: ReplyWriter, before_end: BeforeEnd
    ) -> Answer:
        finish = None
        parts = list[ReplyPart]()
        path_in_headers = False
        async with (
            aclosing(self._events(request)) as events,
            KeepAliveStream(exchange, writer, self._timings) as stream,
        ):
            async for event in events:
                if isinstance(event, ReplyMetadata):
                    exchange.headers |= event.headers
                    writer.event(event)
                    if PATH_HEADER in event.headers and not exchange.streaming:
                        path_in_headers = True
                    continue
                if PATH_HEADER not in exchange.headers:  # a policy would have named its path by now
                    exchange.headers[PATH_HEADER] = ReplyPath.DIRECT
                    path_in_headers = not exchange.streaming
                if isinstance(event, Finish):
                    finish = event
                elif isinstance(event, GuessedCall):
                    await stream.send(guesses.write_guess(event.call))
                else:
                    if isinstance(event, PartEnd):
                        parts.append(event.part)
                    data = writer.event(event)
                    if data:
                        await stream.send(data)
        if finish is None:
            raise RuntimeError("a backend ended its stream without a Finish")
        if LANE_KEY in exchange.http.scope:  # a reply on a WebSocket has no headers
            path_in_headers = False
        last_event = finish if path_in_headers else replace(finish, unsent=_path_and_reason(exchange))
        ending = writer.event(last_event)
        if before_end:
            await before_end()
        await exchange.stream(ending, last=True)
        return finish, parts


def _path_and_reason(exchange: HttpExchange) -> dict[str, str]:
    names = {"path": PATH_HEADER, "reason": REASON_HEADER}
    return {name: exchange.headers[header] for name, header in names.items() if header in exchange.headers}


def _decode_request(exchange: HttpExchange, body: Any) -> Request:
    passed_headers: dict[str, str] = {}
    for name, value in exchange.http.headers.items():
        if name.startswith(exchange.codec.passed_headers):
            passed_headers[name] = f"{passed_headers[name]},{value}" if name in passed_headers else value
    query = exchange.http.scope["query_string"].decode("latin-1")
    reads = guesses.read_reads(exchange.http.headers.get(guesses.READS_HEADER))
    request = exchange.codec.read_request(body)
    caller, credential = exchange.caller
    check_request(request, exchange.body_bytes)
    return replace(
        request,
        caller=caller,
        credential=credential,
        headers=passed_headers,
        query=query,
        client_reads={} if request.completion else reads,
        span=exchange.span,
    )
