"""Puts an upstream's parts one after another, and decides when a tool call is safe to close."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from agentspec.core.errors import UpstreamError
from agentspec.core.events import Event, Finish, PartDelta, PartEnd, PartStart, PassthroughEvent, filled, text_of
from agentspec.core.jsontext import is_unfinished
from agentspec.core.messages import ReplyPart, ToolCall
from agentspec.core.streamed_text import StreamedJsonBuffer
from agentspec.core.wire import OriginalJson


@dataclass(eq=False, slots=True)
class UnfinishedReplyPart:
    """A part that an upstream is writing, perhaps alongside others."""

    part: ReplyPart
    """It may be amended until it has started, and again for its PartEnd."""
    written: StreamedJsonBuffer = field(default_factory=StreamedJsonBuffer)
    buffered: list[Event] = field(default_factory=list)
    """Its events that wait for an earlier part to end."""
    started: bool = False
    closed: bool = False
    abandoned: bool = False
    """The upstream has said that it is incomplete."""

    @property
    def text(self) -> str:
        return self.written.text

    @property
    def has_unparsed_arguments(self) -> bool:
        """Return whether this is a call whose arguments are not, or not yet, a JSON object."""
        return isinstance(self.part, ToolCall) and not self.part.freeform and not self.written.is_object

    @property
    def is_truncated(self) -> bool:
        """Return whether the upstream abandoned this part, or its arguments are JSON that breaks off."""
        return self.abandoned or (self.has_unparsed_arguments and bool(self.text.strip()) and is_unfinished(self.text))


class ReplyPartSequencer:
    """Turns parts that an upstream may interleave into events for one part at a time."""

    def __init__(self) -> None:
        self.parts_by_key: dict[Hashable, UnfinishedReplyPart] = {}
        """The latest part under each of the upstream's indexes or ids."""
        self._unended: deque[UnfinishedReplyPart] = deque()
        self._events: list[Event] = []
        self._has_tool_call = False

    def open(self, key: Hashable, part: ReplyPart) -> UnfinishedReplyPart:
        """Begin a part under the upstream's `key`. Any text that `part` has already counts as written."""
        open_part = UnfinishedReplyPart(filled(part, ""))
        self.parts_by_key[key] = open_part
        self._unended.append(open_part)
        self._advance()
        self.write(open_part, text_of(part))
        return open_part

    def write(self, open_part: UnfinishedReplyPart, text: str, native: OriginalJson | None = None) -> None:
        if open_part.closed and open_part not in self._unended:
            if text.strip():
                raise UpstreamError("The upstream added to a part of its reply that was complete.")
        elif text:
            open_part.written.add(text)
            self._emit(open_part, PartDelta(text, native=native))

    def pass_through(self, open_part: UnfinishedReplyPart | None, native: OriginalJson) -> None:
        """Pass on an event that we do not interpret, in order with the part that it belongs to."""
        if open_part in self._unended and open_part is not None:
            self._emit(open_part, PassthroughEvent(native=native))
        else:
            self.add(PassthroughEvent(native=native))

    def add(self, event: Event) -> None:
        self._events.append(event)

    def close(self, open_part: UnfinishedReplyPart) -> None:
        open_part.closed = True
        self._advance()

    def close_finished(self) -> None:
        """Close the parts that cannot still be growing. Call this when another part begins."""
        for open_part in self._unended:
            is_freeform_call = isinstance(open_part.part, ToolCall) and open_part.part.freeform
            if not (is_freeform_call or open_part.has_unparsed_arguments):
                open_part.closed = True
        self._advance()

    def take(self) -> list[Event]:
        """Return the events that are ready, and forget them."""
        events = self._events
        self._events = []
        return events

    def finish(self, finish: Finish, *, stated: bool = True) -> list[Event]:
        """End every part that is whole, and return the remaining events with the Finish last.

        `stated` means that the upstream gave the finish reason, and we did not infer it.
        """
        reason = finish.reason
        cut_off = reason in ("length", "content_filter")
        while self._unended:
            if self._is_half_written(cut_off or not stated):
                if not stated:
                    raise UpstreamError("The upstream's stream ended in the middle of a tool call.")
                if not cut_off:
                    reason = "length"
                cut_off = True
                break
            self._end()
        if not cut_off:
            reason = "tool_calls" if self._has_tool_call else "stop"
        return [*self.take(), replace(finish, reason=reason)]

    def _advance(self) -> None:
        """End the closed parts at the front of the queue."""
        while self._unended and self._unended[0].closed:
            open_part = self._unended[0]
            # Upstreams also close a call that hit the token limit, so one that does not parse waits for what follows.
            if open_part.is_truncated or (open_part.has_unparsed_arguments and len(self._unended) == 1):
                return
            self._end()

    def _is_half_written(self, interrupted: bool) -> bool:
        """Return whether the part at the front of the queue is a tool call that must not be ended."""
        open_part, *later = self._unended
        if not isinstance(open_part.part, ToolCall):
            return False
        if open_part.abandoned or open_part.part.freeform:
            return open_part.abandoned or (interrupted and not open_part.closed)
        if any(other.written.length and not other.has_unparsed_arguments for other in later):
            # The model went on to finish another part, so whatever this call holds is what it meant to write.
            return interrupted and open_part.is_truncated
        # Some servers report a call that ran out of tokens as finished.
        return open_part.has_unparsed_arguments and (interrupted or open_part.is_truncated)

    def _emit(self, open_part: UnfinishedReplyPart, event: Event) -> None:
        if open_part is self._unended[0]:
            if not open_part.started:
                self._start(open_part)
            self._events.append(event)
        else:
            open_part.buffered.append(event)

    def _start(self, open_part: UnfinishedReplyPart) -> None:
        """Emit a part's PartStart and its buffered events.

        This is put off until there is content, so that an upstream which fails first can be retried unseen.
        """
        if isinstance(open_part.part, ToolCall) and not open_part.part.name:
            raise UpstreamError("The upstream sent a tool call with no name.")
        open_part.started = True
        self._events += [PartStart(open_part.part), *open_part.buffered]

    def _end(self) -> None:
        open_part = self._unended[0]
        if open_part.has_unparsed_arguments and not open_part.text.strip():
            self.write(open_part, "{}")
        if not open_part.started:
            self._start(open_part)
        open_part.closed = True
        if isinstance(open_part.part, ToolCall):
            self._has_tool_call = True
        self._events.append(PartEnd(filled(open_part.part, open_part.text)))
        self._unended.popleft()
        if self._unended and self._unended[0].buffered:
            self._start(self._unended[0])
