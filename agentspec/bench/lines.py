"""Reads a benchmark's input: JSON lines, or one JSON array."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from agentspec.adapters.wire.fields import JsonFieldReader
from agentspec.config.text import read_text
from agentspec.core.errors import InvalidRequestError, SetupError
from agentspec.core.jsontext import is_unfinished, loads

log = logging.getLogger(__name__)

T = TypeVar("T")


def read_lines(path: Path, read: Callable[[JsonFieldReader], T]) -> list[T]:
    text = read_text(path, "file")
    if text.lstrip().startswith("["):
        entries = [(f"entry {number}", entry) for number, entry in enumerate(_parsed(text, str(path)), 1)]
    else:
        lines = [(f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        # A recording may be copied, or its proxy killed, in the middle of a line.
        if (
            len(lines) > 1
            and not text.endswith("\n")
            and '"follows"' in lines[-1][1][:50]
            and is_unfinished(lines[-1][1])
        ):
            log.warning("%s, %s: this last line stops short, and is left out.", path, lines.pop()[0])
        entries = [(place, _parsed(line, f"{path}, {place}")) for place, line in lines]
    if not entries:
        raise SetupError(f"{path} is empty.")
    results = []
    for place, entry in entries:
        try:
            results.append(read(JsonFieldReader(entry, "" if isinstance(entry, dict) else "it")))
        except InvalidRequestError as error:
            raise SetupError(f"{path}, {place}: {error.message}") from None
    return results


def _parsed(text: str, place: str) -> Any:
    try:
        return loads(text)
    except ValueError as error:
        raise SetupError(f"{place}: this is not JSON ({error}).") from None


def evenly_spaced(items: list[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
