"""A backend that takes requests of any protocol, made of one that has rules."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from agentspec.adapters.fitting.choices import all_choices
from agentspec.adapters.fitting.destination import DestinationProfile
from agentspec.adapters.fitting.features import translatable
from agentspec.adapters.fitting.history import with_legal_ids, with_paired_results
from agentspec.adapters.fitting.reasoning import ReasoningTracker
from agentspec.adapters.fitting.tools import ToolTranslator
from agentspec.adapters.wire import thinking
from agentspec.core.backend import Backend, ReplyScore, context_window, count_tokens, embed, score
from agentspec.core.errors import InvalidRequestError, UpstreamError
from agentspec.core.events import Event, Finish, PartEnd, PassthroughEvent
from agentspec.core.messages import Message
from agentspec.core.request import CompletionPrompts, EmbeddingRequest, Request
from agentspec.state.store import Store


class TranslatingBackend:
    def __init__(self, inner: Backend, destination: DestinationProfile, store: Store) -> None:
        self._inner = inner
        self._destination = destination
        self._store = store

    def stream(self, request: Request) -> AsyncGenerator[Event]:
        return self._complete(request, request.completion) if request.completion else self._reply(request)

    async def _complete(self, request: Request, completion: CompletionPrompts) -> AsyncGenerator[Event]:
        to = self._destination
        if to.protocol == "messages":
            problem = f"{to.name!r} is a Messages upstream, which has no plain completions. Use /v1/chat/completions."
            raise InvalidRequestError(problem, "model")
        if to.protocol != "local":
            events = self._inner.stream(request)
        elif request.max_tokens == 0:
            raise InvalidRequestError("max_tokens must be at least 1 on a local model.", "max_tokens")
        else:
            events = all_choices(self._inner, translatable(request, to), completion)
        async with aclosing(events):
            async for event in events:
                yield event

    async def _reply(self, request: Request) -> AsyncGenerator[Event]:
        fitted, tools, reasoning = await self._fit(request)
        async with aclosing(self._inner.stream(fitted)) as events:
            async for written in events:
                for event in tools.restored(written):
                    if isinstance(event, PartEnd):
                        event = PartEnd(reasoning.noted(event.part))
                    elif (
                        isinstance(event, PassthroughEvent) and event.content and self._destination.translates(request)
                    ):
                        raise UpstreamError(
                            f"The model replied with {event.content}, which this protocol cannot carry."
                        )
                    elif isinstance(event, Finish) and not (request.postscript or request.probe):
                        # Before the client can send its next turn. Anthropic signs reasoning together with its
                        # prompt, so what followed a postscript would be refused without it.
                        await reasoning.save()
                    yield event

    async def count_tokens(self, request: Request) -> int | None:
        return await count_tokens(self._inner, (await self._fit(request))[0])

    async def score(self, request: Request, reply: Message) -> ReplyScore | None:
        fitted, tools, _ = await self._fit(request)
        return await score(self._inner, fitted, tools.lowered_message(reply))

    async def context_window(self, model: str) -> int | None:
        return await context_window(self._inner, model)

    async def embed(self, request: EmbeddingRequest) -> bytes | None:
        return await embed(self._inner, request)

    async def aclose(self) -> None:
        await self._inner.aclose()

    async def _fit(self, request: Request) -> tuple[Request, ToolTranslator, ReasoningTracker]:
        to = self._destination
        translated = to.translates(request)
        if translated:
            request = translatable(request, to)
        if to.protocol == "local" and thinking.is_hidden(request):
            # Its client would wait for that reasoning and spend its token limit on it, and never see it.
            request = replace(request, reasoning_effort="none")
        reasoning = ReasoningTracker(self._store, request, to)
        messages = tuple(with_legal_ids(await reasoning.sorted_out(request.messages), to.call_id_pattern(request)))
        if translated:
            messages = tuple(with_paired_results(messages))
        tools = ToolTranslator(request, translated=translated)
        return tools.lowered(replace(request, messages=messages)), tools, reasoning
