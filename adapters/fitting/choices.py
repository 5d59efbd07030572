"""Serves a completion with several prompts or choices from a model that writes one reply for each request."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from agentspec.adapters.wire.completions.writer import CompletionChoiceWriter
from agentspec.core.backend import Backend
from agentspec.core.events import Event, Finish, Usage
from agentspec.core.request import CompletionPrompts, Request

_MAX_CONCURRENT_CHOICES = 16
"""Limited, so that a large batch leaves room in the model's queue for other callers."""


async def all_choices(model: Backend, request: Request, completion: CompletionPrompts) -> AsyncGenerator[Event]:
    """Write the choices side by side. If one fails, the request fails and the others are cancelled."""
    pieces: asyncio.Queue[Event | None] = asyncio.Queue()
    slots = asyncio.Semaphore(_MAX_CONCURRENT_CHOICES)
    finishes: dict[int, Finish] = {}

    async def write(index: int) -> None:
        prompt = completion.prompts[index // completion.copies]
        single = replace(request, completion=CompletionPrompts((prompt,), echo=completion.echo))
        if request.sampling.seed is not None:
            seed = request.sampling.seed + index % completion.copies
            single = replace(single, sampling=replace(request.sampling, seed=seed))
        prompt_length = len(prompt) if isinstance(prompt, str) else 0
        writer = CompletionChoiceWriter(index, prompt_length)
        async with slots, aclosing(model.stream(single)) as events:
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
        input_tokens=sum(choice.input_tokens for choice in usages[::copies]),
        cached_tokens=sum(choice.cached_tokens for choice in usages[::copies]),
        output_tokens=sum(choice.output_tokens for choice in usages),
        drafted_tokens=sum(choice.drafted_tokens for choice in usages),
        accepted_tokens=sum(choice.accepted_tokens for choice in usages),
    )
    return Finish(finishes[0].reason, usage, tuple(attempt for finish in finishes for attempt in finish.attempts))
