"""Reads reasoning, text and tool calls out of what a local model writes.

This is an ordinary recursive-descent parser whose methods pause, as generators, when they reach the end
of the text so far. No decision is made on partial input, so it cannot matter where the text was split.
"""

import json
from collections.abc import Collection, Generator
from contextlib import suppress
from typing import TypeVar

from agentspec.adapters.backends.local.formats import END_THINK, THINK, ToolFormat
from agentspec.adapters.backends.local.parts import PartWriter
from agentspec.core.events import Event
from agentspec.core.jsontext import is_unfinished, loads
from agentspec.core.messages import Reasoning, Text, ToolCall, new_call_id

T = TypeVar("T")
Paused = Generator[None, None, T]

_TEXT, _REASONING = Text(""), Reasoning("")


class ReplyParser:
    def __init__(
        self,
        form: ToolFormat,
        tools: Collection[str],
        *,
        thinking: bool = False,
        single_call: bool = False,
        json_answer: bool = False,
    ) -> None:
        """`thinking`: the prompt has opened the reasoning already. With no `tools`, calls stay text, as
        they do inside a `json_answer`."""
        self.calls = 0
        self.done = False
        """Nothing more will be read."""
        self.calling = False
        """The text so far stops inside the markup of calls."""
        self._abandoned = False
        self._form, self._tools, self._single_call, self._json_answer = form, tools, single_call, json_answer
        self._text, self._at, self._ended = "", 0, False
        self._out = PartWriter()
        self._steps = self._reply(thinking)

    @property
    def cut_off(self) -> bool:
        """The text so far stops inside a call."""
        return self._abandoned or isinstance(self._out.open, ToolCall)

    def feed(self, text: str) -> list[Event]:
        self._text += text
        next(self._steps, None)
        return self._out.take()

    def close(self) -> list[Event]:
        self._ended = True
        next(self._steps, None)
        if not isinstance(self._out.open, ToolCall):
            self._out.end()
        return self._out.take()

    def _reply(self, thinking: bool) -> Paused[None]:
        if thinking or (yield from self._take(THINK)):
            yield from self._reasoning()
        if self._tools and self._form.unannounced and (yield from self._at_known_call()):
            yield from self._calls(announced=False)
            self.calling = False
        while not self.done and (yield from self._peek()):
            start = self._at
            if self._tools and (yield from self._take(self._form.opening)):
                self.calling = True
                if not (yield from self._calls(announced=True)):
                    self._out.write_as(_TEXT, self._text[start : self._at])
                self.calling = False
            else:
                yield from self._copy_as(_TEXT)
                self._tools = () if self._json_answer else self._tools
        self.done = True

    def _reasoning(self) -> Paused[None]:
        yield from self._skip_space()
        while (yield from self._peek()) and not (yield from self._take(END_THINK)):
            yield from self._copy_as(_REASONING)
        self._out.end()
        yield from self._skip_space()

    def _at_known_call(self) -> Paused[bool]:
        """Whether an object begins here with a tool's name. The grammar takes hold on the same words."""
        start, found = self._at, False
        yield from self._take("[")
        typed = ["{", '"type"', ":", '"function"', ","]
        if (yield from self._take_all(*typed)) or (yield from self._take("{")):
            for name in self._tools:
                found = found or (yield from self._take_all('"name"', ":", json.dumps(name, ensure_ascii=False)))
        self._at = start
        return found

    def _calls(self, announced: bool) -> Paused[bool]:
        """Read one call or a list of them. If there is none, nothing is consumed."""
        start, before = self._at, self.calls
        listed = yield from self._take("[")
        while (yield from self._call(announced)):
            if self._single_call:
                self.done = True
                return True
            _ = (yield from self._take(",")) or (yield from self._take(";"))
        if self._abandoned:
            return True
        closed = listed and (yield from self._take("]"))
        if self.calls == before and not (closed and announced):
            self._at = start
            return False
        while (yield from self._take("}")) or (yield from self._take("]")):
            pass
        if self._form.closing and not (yield from self._take(self._form.closing)):
            cut_off = self._ended and self._form.closing.startswith(self._text[self._at :].lstrip())
            self._at = len(self._text) if cut_off else self._at
        if self.calls > before:
            yield from self._skip_space()
        return True

    def _call(self, announced: bool) -> Paused[bool]:
        start, name, written = self._at, None, False
        # Unannounced, an object with only a name is more likely an answer than a call.
        arguments = "{}" if announced else None
        opened = yield from self._take("{")
        while opened and (key := (yield from self._key())) is not None:
            holds_arguments = key in ("arguments", "parameters", "args", "input")
            if holds_arguments and name and not written and (yield from self._peek()) == "{":
                self._start_call(name)
                if (yield from self._value(streamed=True)) is not None:
                    self._out.end()
                written = True
            elif (value := (yield from self._value())) is None:
                break
            elif key == "name" and not written:
                name = _string(value) if announced or _string(value) in self._tools else None
            elif holds_arguments:
                arguments = "{}" if value == "null" else _string(value) or value
            yield from self._take(",")
        closed = opened and (yield from self._take("}"))
        if closed and name and arguments and not written:
            self._start_call(name)
            self._out.write(arguments)
            self._out.end()
        elif not written:
            # The first words of a call are of no use to anyone as text.
            self._abandoned = announced and opened and self._ended and is_unfinished(self._text[start:])
            self._at = len(self._text) if self._abandoned else start
            return False
        return True

    def _start_call(self, name: str) -> None:
        self.calls, self.calling = self.calls + 1, True
        self._out.start(ToolCall(new_call_id(), name, ""))

    def _key(self) -> Paused[str | None]:
        start = self._at
        if (yield from self._take('"')):
            self._at -= 1
            key = _string((yield from self._value()) or "")
            if key is not None and (yield from self._take(":")):
                yield from self._skip_space()
                return key
        self._at = start
        return None

    def _value(self, streamed: bool = False) -> Paused[str | None]:
        """The text of a JSON value, found by its brackets and quotes alone. None if the reply ends inside it."""
        start, depth, quoted, escaped = self._at, 0, False, False
        while char := (yield from self._peek()):
            if not quoted:
                # A model that forgets a brace still ends its call with the closing tag.
                if (depth == 0 and char in ",}]") or (yield from self._at_closing()):
                    return self._text[start : self._at].rstrip()
                depth += (char in "{[") - (char in "}]")
            self._at += 1
            if streamed:
                self._out.write(char)
            if char == '"' and not escaped:
                quoted = not quoted
            escaped = quoted and char == "\\" and not escaped
            if depth == 0 and not quoted and char in '"}]':
                return self._text[start : self._at]
        return None

    def _at_closing(self) -> Paused[bool]:
        return bool(self._form.closing) and (yield from self._looking_at(self._form.closing))

    def _copy_as(self, kind: Text | Reasoning) -> Paused[None]:
        """Copy one character, or one run of white space."""
        start = self._at
        yield from self._skip_space()
        self._at = max(self._at, start + 1)
        self._out.write_as(kind, self._text[start : self._at])

    def _take(self, word: str) -> Paused[bool]:
        """Consume white space and then `word`, or nothing."""
        start = self._at
        yield from self._skip_space()
        found = yield from self._looking_at(word)
        self._at = self._at + len(word) if found else start
        return found

    def _take_all(self, *words: str) -> Paused[bool]:
        start = self._at
        for word in words:
            if not (yield from self._take(word)):
                self._at = start
                return False
        return True

    def _looking_at(self, word: str) -> Paused[bool]:
        while (ahead := self._text[self._at : self._at + len(word)]) != word:
            if self._ended or not word.startswith(ahead):
                return False
            yield
        return True

    def _skip_space(self) -> Paused[None]:
        while (yield from self._peek()).isspace():
            self._at += 1

    def _peek(self) -> Paused[str]:
        """The next character, or "" at the end of the reply."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]


def _string(json_text: str) -> str | None:
    with suppress(ValueError):
        if isinstance(value := loads(json_text), str):
            return value
    return None
