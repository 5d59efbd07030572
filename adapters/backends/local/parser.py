"""Reads reasoning, text and tool calls out of what a local model writes, as it writes.

transformers has a reply parser too, but it gives a call's arguments only once the call is over.
"""

from collections.abc import Iterable

from agentspec.adapters.backends.local.calls import Schemas, call_reader
from agentspec.adapters.backends.local.cursor import Paused, TextStreamCursor
from agentspec.adapters.backends.local.formats import HarmonyChannelMarkers, ToolCallFormat
from agentspec.adapters.backends.local.parts import PartEventEmitter
from agentspec.adapters.backends.local.stops import StopStringScanner
from agentspec.core.events import Event, PartEnd
from agentspec.core.jsontext import object_or_none
from agentspec.core.messages import Reasoning, Text, ToolCall

_TEXT = Text("")
_REASONING = Reasoning("")


class ReplyParser:
    def __init__(
        self,
        form: ToolCallFormat,
        tools: Schemas,
        *,
        thinking: bool = False,
        single_call: bool = False,
        json_answer: bool = False,
        stops: Iterable[str] = (),
        begun: str = "",
    ) -> None:
        """Prepare to parse one reply.

        `thinking` says that the prompt has opened the reasoning already. With no `tools`, calls stay text, as they do
        inside a `json_answer`. `stops` apply to text alone. `begun` is the start of the reply, which the prompt holds:
        its text is not given out again.
        """
        self.done = False
        """Nothing more will be read."""
        self.reasoning_end = 0
        """The number of characters fed, as far as the end of the reasoning."""
        self._form = form
        self._tools = tools
        self._json_answer = json_answer
        self._stops = StopStringScanner(stops)
        self._begun_length = len(begun)
        self._finished = False
        self._cursor = TextStreamCursor()
        self._cursor.text = begun
        self._writer = PartEventEmitter()
        self._calls = call_reader(self._cursor, self._writer, form, tools, single_call)
        self._steps = self._reply(thinking)

    @property
    def calls(self) -> int:
        return self._calls.count

    @property
    def calling(self) -> bool:
        """Whether the text so far stops inside the markup of calls."""
        # With channels, every header is tried as a call's.
        return self._calls.inside and (not self._form.channels or self.calls > 0)

    @property
    def cut_off(self) -> bool:
        """Whether the text so far stops inside a call."""
        return self._calls.abandoned or isinstance(self._writer.open, ToolCall)

    @property
    def stop(self) -> str | None:
        """The stop string that ended the reply."""
        return self._stops.found

    def feed(self, text: str) -> list[Event]:
        self._cursor.text += text
        next(self._steps, None)
        return self._writer.take()

    def close(self, finished: bool = True) -> list[Event]:
        """End the reply, and return its last events. `finished` says that the model ended the reply itself."""
        self._cursor.ended = True
        self._finished = finished
        next(self._steps, None)
        if not isinstance(self._writer.open, ToolCall):
            self._writer.end()
        return self._writer.take()

    @property
    def _is_over(self) -> bool:
        return self._calls.done or self.stop is not None

    def _reply(self, thinking: bool) -> Paused[None]:
        if self._form.channels:
            yield from self._messages(self._form.channels, thinking)
        else:
            yield from self._plain_reply(thinking)
        self._release_text()
        self.done = True

    def _plain_reply(self, thinking: bool) -> Paused[None]:
        cursor = self._cursor
        if thinking or (yield from cursor.take_markup(self._form.thought.opening)):
            yield from self._reasoning()
            # A model whose reasoning was closed for it, at its budget, may then close it once more.
            yield from cursor.take(self._form.thought.closing)
            yield from cursor.skip_space()
        if self._tools and (self._form.unannounced or not self._json_answer):
            yield from self._calls.bare()
        answering = False
        while not self._is_over and (yield from cursor.peek()):
            start = cursor.at
            if self.calls and not answering:
                yield from cursor.skip_space()
                start = cursor.at
            if (yield from self._space_that_stops()):
                return
            if self._tools and not (answering and self._json_answer) and (yield from self._at_calls()):
                answering = False
                continue
            yield from cursor.next()
            self._write_text(start)
            answering = True

    def _messages(self, channels: HarmonyChannelMarkers, thinking: bool) -> Paused[None]:
        cursor = self._cursor
        while not self._is_over and (yield from cursor.peek()):
            cursor.ran_out = False
            if thinking or (yield from cursor.take_markup(self._form.thought.opening)):
                yield from self._reasoning()
            elif (yield from cursor.take_any(channels.text_headers)):
                yield from self._text_until(channels.end)
            elif cursor.ran_out:
                return
            elif not (yield from self._calls.announced()):
                yield from self._text_until(channels.end)
            if self._is_over:
                return
            thinking = False
            cursor.ran_out = False
            yield from cursor.take(channels.end)
            if not (yield from cursor.take(channels.start)) and cursor.ran_out:
                return

    def _text_until(self, end: str) -> Paused[None]:
        cursor = self._cursor
        while not self._is_over and (yield from cursor.peek()) and not (yield from cursor.looking_at(end)):
            cursor.at += 1
            self._write_text(cursor.at - 1)
        self._release_text()
        self._writer.end()

    def _space_that_stops(self) -> Paused[bool]:
        """Consume white space, which is held in case a call follows. A stop string in it ends the reply at once."""
        cursor = self._cursor
        start = cursor.at
        while (yield from cursor.peek()).isspace():
            cursor.at += 1
            if start >= self._begun_length and self._stops.would_stop(cursor.since(start)):
                self._write_text(start)
                return True
        return False

    def _at_calls(self) -> Paused[bool]:
        """Read the calls that begin here, if any do."""
        if not (yield from self._at_opening()):
            return False
        self._release_text()
        return (yield from self._calls.announced())

    def _at_opening(self) -> Paused[bool]:
        start = self._cursor.at
        found = yield from self._cursor.take_any(self._form.openings)
        self._cursor.at = start
        return found

    def _reasoning(self) -> Paused[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        while (yield from cursor.peek()) and not (yield from cursor.take(self._form.thought.closing)):
            if (yield from self._at_last_calls()):
                break
            start = cursor.at
            yield from cursor.skip_space()
            cursor.at = max(cursor.at, start + 1)
            if cursor.at > self._begun_length:
                self._writer.write_as(_REASONING, cursor.since(max(start, self._begun_length)))
        self._writer.end()
        self.reasoning_end = cursor.at - self._begun_length

    def _at_last_calls(self) -> Paused[bool]:
        """Return whether all that is left of the reply is whole calls.

        Then the model has forgotten to close its reasoning. A call with anything after it was only thought about.
        """
        if not self._tools or self._form.channels or not (yield from self._at_opening()):
            return False
        cursor = self._cursor
        start = cursor.at
        trial = PartEventEmitter()
        calls = call_reader(cursor, trial, self._form, self._tools)
        while not calls.done and (yield from calls.announced()):
            pass
        last = False
        if calls.count and not calls.abandoned:
            yield from cursor.skip_space()
            last = not (yield from cursor.peek()) and self._finished
        cursor.at = start
        ended = [event.part for event in trial.take() if isinstance(event, PartEnd)]
        return last and len(ended) == calls.count and all(map(self._is_usable, ended))

    def _is_usable(self, call: object) -> bool:
        return isinstance(call, ToolCall) and call.name in self._tools and object_or_none(call.arguments) is not None

    def _write_text(self, start: int) -> None:
        text = self._stops.feed(self._cursor.since(max(start, self._begun_length)))
        if text:
            self._writer.write_as(_TEXT, text)

    def _release_text(self) -> None:
        """Write the text that was held because it might have begun a stop string."""
        text = self._stops.flush()
        if text:
            self._writer.write_as(_TEXT, text)
