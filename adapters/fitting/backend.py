"""A backend that takes requests of any protocol, made of one that has rules."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from agentspec.adapters.fitting.destination import Destination
from agentspec.adapters.fitting.features import translatable
from agentspec.adapters.fitting.history import with_legal_ids, with_paired_results
from agentspec.adapters.fitting.reasoning import ReasoningLedger
from agentspec.adapters.fitting.tools import ToolMap
from agentspec.adapters.wire import thinking
from agentspec.core.backend import Backend, Score, count_tokens, embed, score
from agentspec.core.errors import UpstreamError
from agentspec.core.events import Aside, End, Event, Finish
from agentspec.core.messages import Message
from agentspec.core.request import Embedding, Request
from agentspec.state.store import Store


class Fitted:
    def __init__(self, inner: Backend, destination: Destination, store: Store) -> None:
        self._inner, self._destination, self._store = inner, destination, store

    async def stream(self, request: Request) -> AsyncGenerator[Event]:
        fitted, tools, reasoning = await self._fit(request)
        async with aclosing(self._inner.stream(fitted)) as events:
            async for written in events:
                for event in tools.restored(written):
                    if isinstance(event, End):
                        event = End(reasoning.noted(event.part))
                    elif isinstance(event, Aside) and event.content and self._destination.translates(request):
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

    async def score(self, request: Request, reply: Message) -> Score | None:
        fitted, tools, _ = await self._fit(request)
        return await score(self._inner, fitted, tools.lowered_message(reply))

    async def embed(self, request: Embedding) -> bytes | None:
        return await embed(self._inner, request)

    async def aclose(self) -> None:
        await self._inner.aclose()

    async def _fit(self, request: Request) -> tuple[Request, ToolMap, ReasoningLedger]:
        to = self._destination
        translated = to.translates(request)
        if translated:
            request = translatable(request, to)
        if to.protocol == "local" and thinking.is_hidden(request):
            # Its client would wait for that reasoning and spend its token limit on it, and never see it.
            request = replace(request, reasoning_effort="none")
        reasoning = ReasoningLedger(self._store, request, to)
        messages = tuple(with_legal_ids(await reasoning.sorted_out(request.messages), to.call_id_pattern(request)))
        if translated:
            messages = tuple(with_paired_results(messages))
        tools = ToolMap(request, translated=translated)
        return tools.lowered(replace(request, messages=messages)), tools, reasoning
