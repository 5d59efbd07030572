"""Reads the tool calls that begin at a cursor."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress

from agentspec.adapters.backends.local.arguments import read_arguments, read_json
from agentspec.adapters.backends.local.cursor import Paused, TextStreamCursor
from agentspec.adapters.backends.local.formats import FENCE, NAME, ToolCallFormat
from agentspec.adapters.backends.local.notations import JsonArgumentSyntax, to_json
from agentspec.adapters.backends.local.parts import PartEventEmitter
from agentspec.core.jsontext import Json, is_unfinished, loads
from agentspec.core.messages import ToolCall, new_call_id

Schemas = Mapping[str, Json | None]
"""The parameters of each tool, by its name."""


class ToolCallParser(ABC):
    """Reads tool calls in one format. A method that finds no call returns False, and has consumed nothing."""

    def __init__(
        self, cursor: TextStreamCursor, writer: PartEventEmitter, form: ToolCallFormat, tools: Schemas, single: bool
    ) -> None:
        self.count = 0
        self.inside = False
        """The cursor is in the markup of calls."""
        self.abandoned = False
        """The reply ended, or stopped making sense, inside a call. Its first words are of no use as text."""
        self._cursor = cursor
        self._writer = writer
        self._form = form
        self._tools = tools
        self._single = single

    @property
    def done(self) -> bool:
        return self.abandoned or (self._single and self.count > 0)

    def announced(self) -> Paused[bool]:
        """Read calls that begin with the format's marker."""
        start = self._cursor.at
        found = False
        if self._tools and (yield from self._take_opening()):
            self.inside = True
            found = yield from self._announced()
            self.inside = False
        if not found:
            self._cursor.at = start
        return found

    def bare(self) -> Paused[bool]:
        """Read calls that have no marker, which only the start of an answer can have."""
        yield from ()
        return False

    @abstractmethod
    def _take_opening(self) -> Paused[bool]:
        """Consume what announces calls."""

    @abstractmethod
    def _announced(self) -> Paused[bool]:
        """Read the calls that follow it."""

    def _start(self, name: str) -> None:
        self.count += 1
        self._writer.start(ToolCall(new_call_id(), name, ""))

    def _take_ending(self, markup: str) -> Paused[None]:
        """Consume the markup that ends a call. A whole call counts even if that is missing or cut short."""
        cursor = self._cursor
        cursor.ran_out = False
        if not (yield from cursor.take_markup(markup)) and cursor.ran_out:
            cursor.at = len(cursor.text)


class MarkupToolCallParser(ToolCallParser):
    """Reads calls in formats that give a tool's name in markup, and then its arguments."""

    def _take_opening(self) -> Paused[bool]:
        return self._cursor.take_any(self._form.lead_ins)

    def _announced(self) -> Paused[bool]:
        cursor = self._cursor
        form = self._form
        cursor.ran_out = False
        if not (yield from self._call()):
            if cursor.ran_out:
                self.abandoned = True
            return self.abandoned
        while form.separator is not None and not self.done:
            yield from cursor.take_markup(form.separator)
            if not (yield from self._call()):
                break
        if not self.done:
            yield from self._take_ending(form.lead_out)
        return True

    def _call(self) -> Paused[bool]:
        name = yield from self._name()
        if name is None:
            return False
        form = self._form
        self._start(name)
        whole = yield from read_arguments(self._cursor, self._writer.write, form.notation, self._tools[name], form.tail)
        if not whole:
            self.abandoned = True
            return True
        self._writer.end()
        if isinstance(form.notation, JsonArgumentSyntax) and not self.done:
            yield from self._take_ending(form.tail)
        return True

    def _name(self) -> Paused[str | None]:
        cursor = self._cursor
        start = cursor.at
        for name in self._tools:
            for head in self._form.heads:
                if not (yield from cursor.take_markup(head.replace(NAME, name))):
                    continue
                if not (head.rstrip().endswith(NAME) and re.match(r"[^\s<]", (yield from cursor.peek()))):
                    return name
                cursor.at = start
        return None


class JsonToolCallParser(ToolCallParser):
    """Reads calls in formats in which a call is a JSON object. Small models vary these a good deal."""

    def bare(self) -> Paused[bool]:
        cursor = self._cursor
        start = cursor.at
        fenced = yield from cursor.take(FENCE)
        if fenced:
            yield from cursor.take_exactly("json")
        found = False
        if (yield from self._at_known_call()):
            self.inside = True
            found = yield from self._calls(announced=False)
            self.inside = False
        if not found:
            cursor.at = start
        elif fenced and not self.done:
            yield from self._take_ending(FENCE)
        return found

    def _take_opening(self) -> Paused[bool]:
        return self._cursor.take(self._form.opening)

    def _announced(self) -> Paused[bool]:
        return self._calls(announced=True)

    def _at_known_call(self) -> Paused[bool]:
        """Return whether an object begins here with a tool's name. The grammar takes hold on the same words."""
        cursor = self._cursor
        start = cursor.at
        found = False
        yield from cursor.take("[")
        if (yield from cursor.take("{")):
            yield from cursor.take('"type"', ":", '"function"', ",")
            for name in self._tools:
                found = found or (yield from cursor.take('"name"', ":", to_json(name)))
        cursor.at = start
        return found

    def _calls(self, announced: bool) -> Paused[bool]:
        """Read one call or a list of them."""
        cursor = self._cursor
        before = self.count
        listed = yield from cursor.take("[")
        while (yield from self._call(announced)) and not self.done:
            yield from cursor.take_any([",", ";"])
        if self.done:
            return True
        closed = listed and (yield from cursor.take("]"))
        if self.count == before and not (closed and announced):
            return False
        while (yield from cursor.take_any(["}", "]"])):
            pass
        yield from self._take_ending(self._form.closing)
        return True

    def _call(self, announced: bool) -> Paused[bool]:
        cursor = self._cursor
        start = cursor.at
        name = None
        written = False
        # Unannounced, an object with only a name is more likely an answer than a call.
        arguments = "{}" if announced else None
        opened = yield from cursor.take("{")
        while opened:
            key = yield from self._key()
            if key is None:
                break
            holds_arguments = key in ("arguments", "parameters", "args", "input")
            if holds_arguments and name and not written and (yield from cursor.peek()) == "{":
                self._start(name)
                if (yield from read_json(cursor, self._writer.write, self._form.closing)) is not None:
                    self._writer.end()
                written = True
            else:
                value = yield from read_json(cursor, closing=self._form.closing)
                if value is None:
                    break
                if key == "name" and not written:
                    name = _string(value)
                    if not announced and name not in self._tools:
                        name = None
                elif holds_arguments and value == "null":
                    arguments = "{}"
                elif holds_arguments:
                    arguments = _string(value) or value
            yield from cursor.take(",")
        closed = opened and (yield from cursor.take("}"))
        if written:
            return True
        if closed and name and arguments:
            self._start(name)
            self._writer.write(arguments)
            self._writer.end()
            return True
        if announced and opened and cursor.ended and is_unfinished(cursor.text[start:]):
            self.abandoned = True
        cursor.at = start
        return False

    def _key(self) -> Paused[str | None]:
        cursor = self._cursor
        start = cursor.at
        if (yield from cursor.take('"')):
            cursor.at -= 1
            key = _string((yield from read_json(cursor)) or "")
            if key is not None and (yield from cursor.take(":")):
                yield from cursor.skip_space()
                return key
        cursor.at = start
        return None


def call_reader(
    cursor: TextStreamCursor, writer: PartEventEmitter, form: ToolCallFormat, tools: Schemas, single: bool = False
) -> ToolCallParser:
    kind = JsonToolCallParser if form.whole_objects else MarkupToolCallParser
    return kind(cursor, writer, form, tools, single)


def _string(json_text: str) -> str | None:
    with suppress(ValueError):
        value = loads(json_text)
        if isinstance(value, str):
            return value
    return None
