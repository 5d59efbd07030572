"""A cursor for parsing a text that is still being written.

Its methods pause, as generators, when they reach the end of the text so far. No decision is made on partial
input, so it cannot matter where the text was split.
"""

import re
from collections.abc import Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Paused = Generator[None, None, T]


class TextStreamCursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.ran_out = False
        """Set when the text ends where a word that was looked for might have gone on."""

    def since(self, start: int) -> str:
        return self.text[start : self.at]

    def peek(self) -> Paused[str]:
        """Return the next character, or "" at the end of the text."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def next(self) -> Paused[str]:
        char = yield from self.peek()
        self.at += len(char)
        return char

    def skip_space(self) -> Paused[None]:
        while (yield from self.peek()).isspace():
            self.at += 1

    def looking_at(self, word: str) -> Paused[bool]:
        while (ahead := self.text[self.at : self.at + len(word)]) != word:
            if not word.startswith(ahead):
                return False
            if self.ended:
                self.ran_out = True
                return False
            yield
        return True

    def take_exactly(self, word: str) -> Paused[bool]:
        found = yield from self.looking_at(word)
        if found:
            self.at += len(word)
        return found

    def take(self, *words: str) -> Paused[bool]:
        """Consume all the words, with any white space before each, or nothing."""
        start = self.at
        for word in words:
            yield from self.skip_space()
            if not (yield from self.take_exactly(word)):
                self.at = start
                return False
        return True

    def take_markup(self, markup: str) -> Paused[bool]:
        """Consume a format's fixed text, however it is spaced."""
        return self.take(*markup.split())

    def take_any(self, markups: Iterable[str]) -> Paused[bool]:
        for markup in markups:
            if (yield from self.take_markup(markup)):
                return True
        return False

    def take_run(self, character: str) -> Paused[str]:
        """Consume and return the characters that match a regular expression."""
        start = self.at
        while re.fullmatch(character, (yield from self.peek())):
            self.at += 1
        return self.since(start)
