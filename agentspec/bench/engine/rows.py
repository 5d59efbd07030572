"""The table of results."""

from collections.abc import Iterable
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text


class BenchResultRow(NamedTuple):
    measure: str
    ours: str
    peer_name: str
    peer: str
    ratio: str


def faster(measure: str, ours: float, peer_name: str, peer: float, notes: tuple[str, str] = ("", "")) -> BenchResultRow:
    return BenchResultRow(
        measure, duration(ours) + notes[0], peer_name, duration(peer) + notes[1], f"{peer / ours:.2f} as fast"
    )


def as_long(measure: str, ours: float, peer_name: str, peer: float) -> BenchResultRow:
    return BenchResultRow(measure, duration(ours), peer_name, duration(peer), f"{ours / peer:.2f} as long")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 10:
        return f"{seconds:.2f} s"
    return f"{seconds:.1f} s"


def report(title: str, rows: Iterable[BenchResultRow]) -> None:
    """Print each row as it comes, and then the whole table, even if the run broke off."""
    table = Table("Measure", "agentspec", "Against", "Which took", "Ratio", title=Text(title))
    try:
        for row in rows:
            Console(stderr=True).print(Text(" | ".join(row), "dim"), soft_wrap=True)
            table.add_row(*map(Text, row))
    finally:
        if table.rows:
            Console().print(table)
