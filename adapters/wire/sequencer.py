"""Puts an upstream's parts one after another, and decides when a tool call is safe to close."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from agentspec.core.errors import UpstreamError
from agentspec.core.events import Event, Finish, PartDelta, PartEnd, PartStart, PassthroughEvent, filled, text_of
from agentspec.core.jsontext import is_unfinished
from agentspec.core.messages import ReplyPart, ToolCall
from agentspec.core.streamed_text import StreamedText
from agentspec.core.wire import WireJson


@dataclass(eq=False, slots=True)
class OpenPart:
    """A part that an upstream is writing, perhaps alongside others."""

    part: ReplyPart
    """May be amended until it has started, and again for its End."""
    written: StreamedText = field(default_factory=StreamedText)
    held: list[Event] = field(default_factory=list)
    started: bool = False
    closed: bool = False
    abandoned: bool = False
    """The upstream has said that it is incomplete."""

    @property
    def text(self) -> str:
        return self.written.text

    @property
    def doubtful(self) -> bool:
        """A call whose arguments are not, or not yet, a JSON object."""
        return isinstance(self.part, ToolCall) and not self.part.freeform and not self.written.is_object

    @property
    def stops_short(self) -> bool:
        return self.abandoned or (self.doubtful and bool(self.text.strip()) and is_unfinished(self.text))


class PartSequencer:
    def __init__(self) -> None:
        self.lanes: dict[Hashable, OpenPart] = {}
        """The latest lane under each of the upstream's indexes or ids."""
        self._unended: deque[OpenPart] = deque()
        self._events: list[Event] = []
        self._called = False

    def open(self, key: Hashable, part: ReplyPart) -> OpenPart:
        """Any text that `part` has already counts as written."""
        lane = self.lanes[key] = OpenPart(filled(part, ""))
        self._unended.append(lane)
        self._advance()
        self.write(lane, text_of(part))
        return lane

    def write(self, lane: OpenPart, text: str, native: WireJson | None = None) -> None:
        if lane.closed and lane not in self._unended:
            if text.strip():
                raise UpstreamError("The upstream added to a part of its reply that was complete.")
        elif text:
            lane.written.add(text)
            self._emit(lane, PartDelta(text, native=native))

    def aside(self, lane: OpenPart | None, native: WireJson) -> None:
        if lane in self._unended and lane is not None:
            self._emit(lane, PassthroughEvent(native=native))
        else:
            self.add(PassthroughEvent(native=native))

    def add(self, event: Event) -> None:
        self._events.append(event)

    def close(self, lane: OpenPart) -> None:
        lane.closed = True
        self._advance()

    def settle(self) -> None:
        """Another part is beginning: close those that cannot still be growing."""
        for lane in self._unended:
            if not (lane.doubtful or (isinstance(lane.part, ToolCall) and lane.part.freeform)):
                lane.closed = True
        self._advance()

    def take(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def finish(self, finish: Finish, *, stated: bool = True) -> list[Event]:
        """`stated`: the upstream gave this reason, and we did not infer it."""
        reason = finish.reason
        cut = reason in ("length", "content_filter")
        while self._unended:
            if self._is_half_written(cut or not stated):
                if not stated:
                    raise UpstreamError("The upstream's stream ended in the middle of a tool call.")
                reason = reason if cut else "length"
                cut = True
                break
            self._end()
        if not cut:
            reason = "tool_calls" if self._called else "stop"
        return [*self.take(), replace(finish, reason=reason)]

    def _advance(self) -> None:
        # Upstreams also close a call that hit the token limit, so a doubtful one waits for what follows.
        while self._unended and (lane := self._unended[0]).closed:
            if lane.stops_short or (lane.doubtful and len(self._unended) == 1):
                return
            self._end()

    def _is_half_written(self, interrupted: bool) -> bool:
        lane, *later = self._unended
        if not isinstance(lane.part, ToolCall):
            return False
        if lane.abandoned or lane.part.freeform:
            return lane.abandoned or (interrupted and not lane.closed)
        if any(other.written.length and not other.doubtful for other in later):
            # The model went on to finish another part, so whatever this call holds is what it meant to write.
            return interrupted and lane.stops_short
        # Some servers report a call that ran out of tokens as finished.
        return lane.doubtful and (interrupted or lane.stops_short)

    def _emit(self, lane: OpenPart, event: Event) -> None:
        if lane is self._unended[0]:
            if not lane.started:
                self._start(lane)
            self._events.append(event)
        else:
            lane.held.append(event)

    def _start(self, lane: OpenPart) -> None:
        """Put off until there is content, so that an upstream which fails first can be retried unseen."""
        if isinstance(lane.part, ToolCall) and not lane.part.name:
            raise UpstreamError("The upstream sent a tool call with no name.")
        lane.started = True
        self._events += [PartStart(lane.part), *lane.held]

    def _end(self) -> None:
        lane = self._unended[0]
        if lane.doubtful and not lane.text.strip():
            self.write(lane, "{}")
        if not lane.started:
            self._start(lane)
        lane.closed = True
        self._called |= isinstance(lane.part, ToolCall)
        self._events.append(PartEnd(filled(lane.part, lane.text)))
        self._unended.popleft()
        if self._unended and self._unended[0].held:
            self._start(self._unended[0])
