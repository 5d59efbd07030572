"""Collects a stream of events into a whole reply."""

from collections.abc import AsyncIterable, Iterable
from dataclasses import dataclass

from agentspec.core.events import (
    Event,
    Finish,
    Logprobs,
    PartDelta,
    PartEnd,
    PartStart,
    PassthroughEvent,
    ReplyMetadata,
    TokenLogprob,
    filled,
    text_of,
)
from agentspec.core.messages import ReplyPart


@dataclass(frozen=True, slots=True)
class Reply:
    parts: tuple[ReplyPart, ...]
    finish: Finish
    cut_off: bool
    """The last part never ended."""
    logprobs: tuple[TokenLogprob, ...]
    infos: tuple[ReplyMetadata, ...]
    passthrough: tuple[PassthroughEvent, ...]


def fold(events: Iterable[Event]) -> Reply:
    """Build the whole reply from its events, which must end with a Finish."""
    parts: list[ReplyPart] = []
    logprobs: list[TokenLogprob] = []
    infos: list[ReplyMetadata] = []
    passthrough: list[PassthroughEvent] = []
    unended: ReplyPart | None = None
    pieces: list[str] = []
    for event in events:
        match event:
            case PartDelta(text):
                pieces.append(text)
            case PartStart(part):
                unended = part
                pieces = []
            case PartEnd(part):
                parts.append(part)
                unended = None
            case Logprobs(tokens):
                logprobs += tokens
            case ReplyMetadata():
                infos.append(event)
            case PassthroughEvent():
                passthrough.append(event)
            case Finish():
                if unended is not None:
                    parts.append(filled(unended, "".join(pieces)))
                return Reply(
                    tuple(parts), event, unended is not None, tuple(logprobs), tuple(infos), tuple(passthrough)
                )
    raise RuntimeError("a backend ended its stream without a Finish")


def whole_part(part: ReplyPart) -> list[Event]:
    """Return the events of a part that is already written."""
    return [PartStart(filled(part, "")), PartDelta(text_of(part)), PartEnd(part)]


async def collect(events: AsyncIterable[Event]) -> Reply:
    return fold([event async for event in events])
