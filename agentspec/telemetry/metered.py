"""A model whose every call is a span."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from agentspec.config import LocalModelSettings, RemoteModelSettings
from agentspec.core.backend import Backend, ReplyScore, context_window, count_tokens, embed, score
from agentspec.core.errors import ApiError
from agentspec.core.events import Event, Finish, PartDelta, PartEnd, Usage
from agentspec.core.messages import Message, Part, Text
from agentspec.core.request import EmbeddingRequest, Request
from agentspec.core.spans import Span
from agentspec.telemetry import conventions

_PROVIDERS = {"responses": "openai", "local": "agentspec"}


@dataclass(slots=True)
class _MeteredCall:
    request: Request
    usage: Usage | None = None
    finish: str | None = None
    reply: list[Part] = field(default_factory=list)


class MeteredBackend:
    def __init__(self, inner: Backend, entry: LocalModelSettings | RemoteModelSettings) -> None:
        self._inner = inner
        self._entry = entry
        self._with_content = conventions.content_is_wanted()
        url = urlsplit(entry.url if isinstance(entry, RemoteModelSettings) else "")
        self._place = {"provider": _PROVIDERS.get(entry.kind, entry.kind), "address": url.hostname}
        self._port = url.port or {"http": 80, "https": 443}.get(url.scheme)

    async def stream(self, request: Request) -> AsyncGenerator[Event]:
        with self._calling(request) as call:
            span = call.request.span
            waiting = request.stream
            async with aclosing(self._inner.stream(call.request)) as events:
                async for event in events:
                    if isinstance(event, PartDelta):
                        if waiting:
                            waiting = False
                            span.facts["first_chunk"] = time.time() - span.began
                    elif isinstance(event, PartEnd):
                        call.reply.append(event.part)
                    elif isinstance(event, Finish):
                        call.usage = event.usage
                        call.finish = event.reason
                    yield event

    async def score(self, request: Request, reply: Message) -> ReplyScore | None:
        with self._calling(request) as call:
            scored = await score(self._inner, call.request, reply)
            call.usage = scored.usage if scored else None
            return scored

    async def count_tokens(self, request: Request) -> int | None:
        return await count_tokens(self._inner, request)

    async def context_window(self, model: str) -> int | None:
        return await context_window(self._inner, model)

    async def embed(self, request: EmbeddingRequest) -> bytes | None:
        return await embed(self._inner, request)

    async def aclose(self) -> None:
        await self._inner.aclose()

    @contextmanager
    def _calling(self, request: Request) -> Iterator[_MeteredCall]:
        span = request.span.child("chat", self._entry.model or request.model)
        call = _MeteredCall(replace(request, span=span))
        span.later = lambda span: self._describe(span, call)
        try:
            yield call
        except ApiError as error:
            span.note(error=(error.code or str(error.status))[:64])
            raise
        finally:
            span.end()

    def _describe(self, span: Span, call: _MeteredCall) -> None:
        from agentspec.telemetry.prices import cost_of  # slow to import

        request = call.request
        span.note(**self._place, port=self._port, stream=request.stream, finish=call.finish)
        if (usage := call.usage) and usage.input_tokens:
            span.note(**{name: getattr(usage, name) for name in conventions.TOKENS})
            span.note(cost=cost_of(usage, self._entry, span.label))
        if self._with_content:
            postscript = [Message("user", (Text(request.postscript),))] if request.postscript else []
            prompts = request.completion.prompts if request.completion else ()
            plain = [Message("user", (Text(str(prompt)),)) for prompt in prompts]
            span.note(input=conventions.messages_text([*request.messages, *postscript, *plain]))
            span.note(
                output=conventions.messages_text([Message("assistant", tuple(call.reply))], call.finish or "error")
            )
