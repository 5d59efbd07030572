"""Text that arrives in pieces, and may be a JSON object."""

import re

from agentspec.core.jsontext import object_or_none

_SIGNIFICANT = re.compile(r'\\.?|["{}]', re.DOTALL)


class StreamedJsonBuffer:
    """Each piece is scanned once, so it is cheap to ask after every piece whether the object is complete."""

    def __init__(self) -> None:
        self.length = 0
        self._pieces: list[str] = []
        self._scanned = 0
        self._depth = 0
        self._in_string = False
        self._after_backslash = False
        self._is_object: bool | None = None
        """None until the outermost brace has closed."""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            self.length += len(piece)

    def equals(self, text: str) -> bool:
        return len(text) == self.length and text == self.text

    @property
    def is_object(self) -> bool:
        """Whether the text so far is one whole JSON object."""
        unscanned = "".join(self._pieces[self._scanned :])
        self._scanned = len(self._pieces)
        if self._is_object is None:
            if self._closes_object(unscanned):
                self._is_object = object_or_none(self.text) is not None
        elif unscanned.strip(" \t\r\n"):
            self._is_object = False
        return bool(self._is_object)

    def _closes_object(self, piece: str) -> bool:
        if self._after_backslash:
            piece = "\\" + piece
        self._after_backslash = False
        for mark in _SIGNIFICANT.findall(piece):
            if mark == "\\":
                self._after_backslash = True
            elif mark == '"':
                self._in_string = not self._in_string
            elif mark == "{" and not self._in_string:
                self._depth += 1
            elif mark == "}" and not self._in_string:
                self._depth -= 1
                if self._depth <= 0:
                    return True
        return False
