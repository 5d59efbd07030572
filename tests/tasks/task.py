"""What the benchmark asks of a task of any kind."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

Tools = Mapping[str, Callable[..., str]]

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


class Task(Protocol):
    id: str
    kind: str
    system: str
    question: str
    final_tool: str | None
    """The write that hands in the answer, if the answer is not a reply. Every other tool only reads."""

    def set_up(self, folder: Path) -> Tools:
        """Prepares an empty folder for the task, and returns the agent's tools."""

    def is_solved(self, answer: str, folder: Path) -> bool: ...


def numbers_in(text: str) -> list[float]:
    return [float(number.replace(",", "")) for number in _NUMBER.findall(text)]
