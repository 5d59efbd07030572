"""Turns running text into well-formed PartStart, PartDelta and PartEnd events."""

from agentspec.core.events import Event, PartDelta, PartEnd, PartStart, filled
from agentspec.core.messages import ReplyPart


class PartEventEmitter:
    def __init__(self) -> None:
        self.open: ReplyPart | None = None
        self._pieces: list[str] = []
        self._taken = 0
        self._events: list[Event] = []

    def start(self, part: ReplyPart) -> None:
        self.end()
        self.open = part
        self._events.append(PartStart(part))

    def write(self, text: str) -> None:
        self._pieces.append(text)

    def write_as(self, empty: ReplyPart, text: str) -> None:
        """Write to a part of this kind, starting one if need be."""
        if type(self.open) is not type(empty):
            self.start(empty)
        self.write(text)

    def end(self) -> None:
        self._flush()
        if self.open is not None:
            self._events.append(PartEnd(filled(self.open, "".join(self._pieces))))
        self.open = None
        self._pieces = []
        self._taken = 0

    def take(self) -> list[Event]:
        self._flush()
        events = self._events
        self._events = []
        return events

    def _flush(self) -> None:
        text = "".join(self._pieces[self._taken :])
        if text:
            self._events.append(PartDelta(text))
        self._taken = len(self._pieces)
