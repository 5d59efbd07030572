"""Figures as text, ready to show. The report prints these objects and the dashboard draws them, so the two agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from agentspec.telemetry.dollars import dollars

UNKNOWN = "-"


@dataclass(frozen=True, slots=True)
class Amount:
    label: str
    text: str
    value: float


@dataclass(frozen=True, slots=True)
class Headline:
    """One figure, with what it takes to read it."""

    name: str
    title: str
    figure: str = UNKNOWN
    remark: str = ""
    tone: Literal["good", "bad", "plain"] = "plain"
    amounts: Sequence[Amount] = ()
    """The sums behind the figure."""
    notes: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class FigureTable:
    name: str
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    total: Sequence[str] = ()
    notes: Sequence[str] = ()
    searched_as: str = ""
    """The field under which the dashboard can search the requests for a row's first cell."""


def duration(seconds: float) -> str:
    size = abs(seconds)
    if size < 0.9995:
        return f"{round(seconds * 1000)} ms"
    if size < 120:
        return f"{seconds:.1f} s"
    if size < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def money(amount: float | None) -> str:
    return UNKNOWN if amount is None else dollars(amount)


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else UNKNOWN


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def tone_of(saving: float) -> Literal["good", "bad", "plain"]:
    if saving == 0:
        return "plain"
    return "good" if saving > 0 else "bad"
