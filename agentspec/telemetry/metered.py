"""Wraps a model so that every call to it is recorded as a span."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from agentspec.config import LocalModelSettings, RemoteModelSettings
from agentspec.core.backend import (
    Backend,
    CompactedHistory,
    ReplyScore,
    compact,
    context_window,
    count_tokens,
    embed,
    score,
)
from agentspec.core.errors import ApiError
from agentspec.core.events import Event, Finish, PartDelta, PartEnd, Usage
from agentspec.core.messages import Message, Part, Text
from agentspec.core.request import EmbeddingRequest, Request
from agentspec.core.spans import Span
from agentspec.telemetry import conventions

_PROVIDERS = {"responses": "openai", "local": "agentspec"}


@dataclass(slots=True)
class _TracedModelCall:
    request: Request
    usage: Usage | None = None
    finish: str | None = None
    reply: list[Part] = field(default_factory=list)


class TracedBackend:
    def __init__(self, inner: Backend, entry: LocalModelSettings | RemoteModelSettings) -> None:
        self._inner = inner
        self._entry = entry
        self._with_content = conventions.content_is_wanted()
        url = urlsplit(entry.url if isinstance(entry, RemoteModelSettings) else "")
        self._server_facts = {"provider": _PROVIDERS.get(entry.kind, entry.kind), "address": url.hostname}
        self._port = url.port or {"http": 80, "https": 443}.get(url.scheme)

    async def stream(self, request: Request) -> AsyncGenerator[Event]:
        with self._metered_call(request) as call:
            span = call.request.span
            awaiting_first_chunk = request.stream
            async with aclosing(self._inner.stream(call.request)) as events:
                async for event in events:
                    if isinstance(event, PartDelta):
                        if awaiting_first_chunk:
                            awaiting_first_chunk = False
                            span.facts["first_chunk"] = time.time() - span.began
                    elif isinstance(event, PartEnd):
                        call.reply.append(event.part)
                    elif isinstance(event, Finish):
                        call.usage = event.usage
                        call.finish = event.reason
                    yield event

    async def score(self, request: Request, reply: Message) -> ReplyScore | None:
        with self._metered_call(request) as call:
            scored = await score(self._inner, call.request, reply)
            call.usage = scored.usage if scored else None
            return scored

    async def count_tokens(self, request: Request) -> int | None:
        return await count_tokens(self._inner, request)

    async def context_window(self, model: str) -> int | None:
        return await context_window(self._inner, model)

    async def compact(self, request: Request) -> CompactedHistory | None:
        with self._metered_call(request) as call:
            compacted = await compact(self._inner, call.request)
            call.usage = compacted.usage if compacted else None
            return compacted

    async def embed(self, request: EmbeddingRequest) -> bytes | None:
        return await embed(self._inner, request)

    async def aclose(self) -> None:
        await self._inner.aclose()

    @contextmanager
    def _metered_call(self, request: Request) -> Iterator[_TracedModelCall]:
        span = request.span.child("chat", self._entry.model or request.model)
        # A failover changes the pool's choice, so it is copied now.
        choices = (above.details["pool_choice"] for above in span.lineage() if "pool_choice" in above.details)
        span.details["pool_member"] = next(choices, None)
        call = _TracedModelCall(replace(request, span=span))
        span.later = lambda span: self._describe(span, call)
        try:
            yield call
        except ApiError as error:
            span.note_failed_call(error)
            raise
        finally:
            span.end()

    def _describe(self, span: Span, call: _TracedModelCall) -> None:
        from agentspec.telemetry.prices import cost_of  # slow to import

        request = call.request
        span.note(**self._server_facts, port=self._port, stream=request.stream, finish=call.finish)
        usage = call.usage
        if usage and usage.input_tokens:
            span.note(**{name: getattr(usage, name) for name in conventions.TOKENS})
            span.note(cost=cost_of(usage, self._entry, span.label))
        if self._with_content:
            messages = list(request.messages)
            if request.postscript:
                messages.append(Message("user", (Text(request.postscript),)))
            if request.completion:
                messages += [Message("user", (Text(str(prompt)),)) for prompt in request.completion.prompts]
            span.note(input=conventions.messages_text(messages))
            reply = Message("assistant", tuple(call.reply))
            span.note(output=conventions.messages_text([reply], call.finish or "error"))
