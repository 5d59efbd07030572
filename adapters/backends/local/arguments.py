"""Reads a call's arguments in any notation, and writes them out as JSON while they arrive."""

import re
from collections.abc import Callable

from agentspec.adapters.backends.local.cursor import Paused, TextStreamCursor
from agentspec.adapters.backends.local.notations import (
    BARE_WORD,
    KeywordArgumentSyntax,
    Notation,
    XmlArgumentSyntax,
    to_json,
)
from agentspec.adapters.backends.local.value_types import type_of, types_of_parameter
from agentspec.core.jsontext import Json, loads

Write = Callable[[str], object]

_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPES = {"'": "'", "x": "\\u00"} | {letter: f"\\{letter}" for letter in '"\\/bfnrtu'}
_MAX_DEPTH = 64


def read_json(cursor: TextStreamCursor, write: Write | None = None, closing: str = "") -> Paused[str | None]:
    """Return the text of a JSON value, found by its brackets and quotes alone. None if the reply ends inside it."""
    start = cursor.at
    depth = 0
    quoted = False
    escaped = False
    while char := (yield from cursor.peek()):
        if not quoted:
            # A model that forgets a brace still ends its call with the closing marker.
            if (depth == 0 and char in ",}]") or (closing and (yield from cursor.looking_at(closing))):
                return cursor.since(start).rstrip()
            if char in "{[":
                depth += 1
            elif char in "}]":
                depth -= 1
        cursor.at += 1
        if write:
            write(char)
        if char == '"' and not escaped:
            quoted = not quoted
        escaped = quoted and char == "\\" and not escaped
        if depth == 0 and not quoted and char in '"}]':
            return cursor.since(start)
    return None


def read_arguments(
    cursor: TextStreamCursor, write: Write, notation: Notation, schema: Json | None, tail: str
) -> Paused[bool]:
    """Read the arguments and the `tail` that ends them. Return whether they are whole."""
    if isinstance(notation, XmlArgumentSyntax):
        return (yield from _XmlArgumentsParser(cursor, write, notation, schema).members(tail))
    if isinstance(notation, KeywordArgumentSyntax):
        return (yield from _LiteralArgumentsParser(cursor, write, notation.quote).members(notation.assign, tail))
    if not (yield from cursor.take("{")):
        return False
    cursor.at -= 1
    return (yield from read_json(cursor, write)) is not None


class _LiteralArgumentsParser:
    """Reads JSON, Python's literals, and strings between a quote of the format's own."""

    def __init__(self, cursor: TextStreamCursor, write: Write, quote: str | None = None) -> None:
        self._cursor = cursor
        self._write = write
        self._quote = quote

    def members(self, assign: str, end: str, depth: int = 0) -> Paused[bool]:
        def member() -> Paused[bool]:
            if not ((yield from self._key()) and (yield from self._cursor.take(assign))):
                return False
            self._write(": ")
            return (yield from self.value(depth + 1))

        return self._items("{", "}", end, member)

    def value(self, depth: int = 0) -> Paused[bool]:
        cursor = self._cursor
        if depth > _MAX_DEPTH:
            return False
        if (yield from cursor.take("{")):
            return (yield from self.members(":", "}", depth))
        if (yield from cursor.take("[")):
            return (yield from self._items("[", "]", "]", lambda: self.value(depth + 1)))
        quote = yield from self._opening_quote()
        if quote:
            return (yield from self._string(quote))
        word = yield from cursor.take_run(BARE_WORD)
        if _NUMBER.fullmatch(word):
            self._write(word)
        else:
            self._write(_CONSTANTS.get(word, to_json(word)))
        return bool(word)

    def _items(self, opening: str, closing: str, end: str, item: Callable[[], Paused[bool]]) -> Paused[bool]:
        self._write(opening)
        comma = ""
        while not (yield from self._cursor.take(end)):
            if not (yield from self._cursor.peek()):
                return False
            self._write(comma)
            if not (yield from item()):
                return False
            yield from self._cursor.take(",")
            comma = ", "
        self._write(closing)
        return True

    def _key(self) -> Paused[bool]:
        quote = yield from self._opening_quote()
        if quote:
            return (yield from self._string(quote))
        word = yield from self._cursor.take_run(BARE_WORD)
        self._write(to_json(word))
        return bool(word)

    def _opening_quote(self) -> Paused[str | None]:
        yield from self._cursor.skip_space()
        for quote in (self._quote, '"', "'"):
            if quote and (yield from self._cursor.take_exactly(quote)):
                return quote
        return None

    def _string(self, quote: str) -> Paused[bool]:
        self._write('"')
        while not (yield from self._cursor.take_exactly(quote)):
            char = yield from self._cursor.next()
            if not char:
                return False
            if char == "\\" and quote != self._quote and (yield from self._cursor.peek()) in _ESCAPES:
                self._write(_ESCAPES[(yield from self._cursor.next())])
            else:
                self._write(_escaped(char))
        self._write('"')
        return True


class _XmlArgumentsParser:
    """Reads arguments whose keys and values stand between tags."""

    def __init__(self, cursor: TextStreamCursor, write: Write, tags: XmlArgumentSyntax, schema: Json | None) -> None:
        self._cursor = cursor
        self._write = write
        self._tags = tags
        self._schema = schema

    def members(self, tail: str) -> Paused[bool]:
        self._write("{")
        comma = ""
        while (yield from self._cursor.take_markup(self._tags.before_key)):
            if not (yield from self._member(comma)):
                return False
            comma = ", "
        whole = yield from self._cursor.take_markup(tail)
        if whole:
            self._write("}")
        return whole

    def _member(self, comma: str) -> Paused[bool]:
        cursor = self._cursor
        tags = self._tags
        letters: list[str] = []
        if not (yield from self._until([tags.after_key.split()[0]], letters.append)):
            return False
        key = "".join(letters).strip()
        types = types_of_parameter(key, self._schema)
        if tags.after_json_key and (yield from cursor.take_markup(tags.after_json_key)):
            types = set()
        elif not (yield from cursor.take_markup(tags.after_key)):
            return False
        elif tags.after_json_key:
            types = {"string"}
        self._write(f"{comma}{to_json(key)}: ")
        yield from cursor.take_exactly(tags.padding)
        read = self._string() if types == {"string"} else self._typed(types)
        return (yield from read) and (yield from cursor.take(tags.value_end))

    def _string(self) -> Paused[bool]:
        self._write('"')
        whole = yield from self._text(lambda char: self._write(_escaped(char)))
        if whole:
            self._write('"')
        return whole

    def _typed(self, types: set[str]) -> Paused[bool]:
        """Read a literal of one of these types. Anything else is kept as the string that the model wrote."""
        cursor = self._cursor
        start = cursor.at
        pieces: list[str] = []
        if (yield from _LiteralArgumentsParser(cursor, pieces.append).value()):
            yield from cursor.skip_space()
            literal = "".join(pieces)
            if (yield from cursor.looking_at(self._tags.value_end)) and _fits(literal, types):
                self._write(literal)
                return True
        cursor.at = start
        return (yield from self._string())

    def _text(self, write: Write) -> Paused[bool]:
        return self._until([self._tags.padding + self._tags.value_end, self._tags.value_end], write)

    def _until(self, ends: list[str], write: Write) -> Paused[bool]:
        while char := (yield from self._cursor.peek()):
            for end in ends:
                if (yield from self._cursor.looking_at(end)):
                    return True
            self._cursor.at += 1
            write(char)
        return False


def _fits(literal: str, types: set[str]) -> bool:
    try:
        kind = type_of(loads(literal))
    except ValueError:
        return False
    return "string" not in types or (kind != "string" and kind in types)


def _escaped(char: str) -> str:
    return to_json(char)[1:-1]
