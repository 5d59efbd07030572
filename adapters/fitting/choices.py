"""A completion of several prompts, or with several choices for each, from a model that writes one reply a request."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from agentspec.adapters.wire.completions.writer import ChoiceWriter
from agentspec.core.backend import Backend
from agentspec.core.events import Event, Finish, Usage
from agentspec.core.request import CompletionPrompts, Request

_AT_ONCE = 16
"""A large batch leaves room in the model's queue for other callers."""


async def all_choices(model: Backend, request: Request, completion: CompletionPrompts) -> AsyncGenerator[Event]:
    """Write the choices side by side. If one fails, the request fails and the others are cancelled."""
    pieces: asyncio.Queue[Event | None] = asyncio.Queue()
    places = asyncio.Semaphore(_AT_ONCE)
    finishes: dict[int, Finish] = {}

    async def write(index: int) -> None:
        prompt = completion.prompts[index // completion.copies]
        single = replace(request, completion=CompletionPrompts((prompt,), echo=completion.echo))
        if request.sampling.seed is not None:
            seed = request.sampling.seed + index % completion.copies
            single = replace(single, sampling=replace(request.sampling, seed=seed))
        writer = ChoiceWriter(index, len(prompt) if isinstance(prompt, str) else 0)
        async with places, aclosing(model.stream(single)) as events:
            async for event in events:
                if isinstance(event, Finish):
                    finishes[index] = event
                piece = writer.piece(event)
                if piece is not None:
                    pieces.put_nowait(piece)

    count = len(completion.prompts) * completion.copies
    tasks = [asyncio.create_task(write(index)) for index in range(count)]
    writing = asyncio.gather(*tasks)
    writing.add_done_callback(lambda _: pieces.put_nowait(None))
    try:
        while (piece := await pieces.get()) is not None:
            yield piece
        writing.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(writing, *tasks, return_exceptions=True)
    yield _summed([finishes[index] for index in range(count)], completion.copies)


def _summed(finishes: list[Finish], copies: int) -> Finish:
    """Add up the choices' usage. A prompt counts once, however many choices it has."""
    usages = [finish.usage for finish in finishes]
    usage = Usage(
        input_tokens=sum(one.input_tokens for one in usages[::copies]),
        cached_tokens=sum(one.cached_tokens for one in usages[::copies]),
        output_tokens=sum(one.output_tokens for one in usages),
        drafted_tokens=sum(one.drafted_tokens for one in usages),
        accepted_tokens=sum(one.accepted_tokens for one in usages),
    )
    return Finish(finishes[0].reason, usage, tuple(attempt for finish in finishes for attempt in finish.attempts))
