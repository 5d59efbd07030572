"""A replay as a table, as JSON and as a plot."""

import json
import os
import time
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentspec.bench.traffic.plot import PlotPanel, plot
from agentspec.bench.traffic.sides import ALONE, TRIED, ReplayComparison
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json
from agentspec.telemetry.report import dollars


@dataclass(frozen=True, slots=True)
class ReplayedTurn:
    """One turn, by one side."""

    episode: int
    seconds: float
    cost: float | None
    path: str | None
    as_recorded: bool
    """It made the recorded calls, or like the recording made none."""
    cut_off: bool
    error: str | None


class ReplayOutputFiles:
    """Checked before anything is spent."""

    def __init__(self, name: Path | None, episodes: Path) -> None:
        name = name or Path(time.strftime("bench-%Y%m%d-%H%M%S"))
        stem = name.with_suffix("") if name.suffix in (".json", ".svg") else name
        self.json = Path(f"{stem}.json")
        self.svg = Path(f"{stem}.svg")
        for path in (self.json, self.svg):
            if path.exists() and path.samefile(episodes):
                raise SetupError(f"--output would write over {episodes}. Choose another name.")
            if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
                raise SetupError(f"Cannot write {path}. Choose another --output.")


def report(
    played: list[dict[str, ReplayedTurn]], matches: list[ReplayComparison], output: ReplayOutputFiles, *, whole: bool
) -> None:
    sides = [side for side in (TRIED, ALONE) if any(side in turn for turn in played)]
    # An entry that speculates on nothing is its own baseline.
    turns = [{side: turn.get(side, turn[TRIED]) for side in sides} for turn in played]
    sound = [turn for turn in turns if not any(one.error for one in turn.values())]
    totals = {side: _totals([turn[side] for turn in sound]) for side in sides}
    for side, total in totals.items():
        total["entries"] = sorted({match.entries[side] for match in matches if side in match.entries})
        total["failed"] = sum(turn[side].error is not None for turn in turns)
    console = Console(highlight=False)
    console.print(_table(totals, len(sound), whole=whole))
    if sound:
        console.print(_verdict(totals))
    if error := next((one.error for turn in turns for one in turn.values() if one.error), None):
        spent = dollars(sum(one.cost or 0 for turn in played for one in turn.values()))
        console.print(
            Text(f"Turns that failed on either side are left out; with them, {spent} was spent. The first: {error!r}")
        )

    details = [{side: asdict(one) for side, one in turn.items()} for turn in played]
    panels = [
        PlotPanel(title, {side: list(accumulate(getattr(turn[side], name) for turn in sound)) for side in sides})
        for name, title in (("seconds", "Seconds so far"), ("cost", "US dollars so far"))
        if all(total[name] for total in totals.values())
    ]
    try:
        output.json.write_text(json.dumps({"whole": whole, "totals": totals, "turns": details}, indent=1), "utf-8")
        output.svg.write_bytes(plot(panels))
    except OSError as error:
        raise SetupError(f"Cannot write {error.filename}: {error.strerror}.") from None
    console.print(Text(f"Wrote {output.json} and {output.svg}"), soft_wrap=True)


def _totals(turns: list[ReplayedTurn]) -> Json:
    seconds = [turn.seconds for turn in turns]
    costs = [turn.cost for turn in turns]
    return {
        "turns": len(turns),
        "seconds": sum(seconds),
        "median_seconds": median(seconds) if turns else None,
        "cost": None if None in costs else sum(filter(None, costs)),
        "as_recorded": sum(turn.as_recorded for turn in turns),
        "cut_off": sum(turn.cut_off for turn in turns),
        "paths": dict(Counter(turn.path for turn in turns).most_common()),
    }


def _table(totals: dict[str, Json], turns: int, *, whole: bool) -> Table:
    title = f"Turns compared: {turns:,}" + ("" if whole else " (stopped early)")
    table = Table("", *totals, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    columns = [
        [
            ", ".join(total["entries"]),
            f"{total['seconds']:,.1f} s",
            f"{total['median_seconds']:.2f} s" if turns else "-",
            "unknown" if total["cost"] is None else dollars(total["cost"]),
            f"{total['as_recorded'] / turns:.0%}" if turns else "-",
            ", ".join(f"{path} {count}" for path, count in total["paths"].items()),
            str(total["cut_off"]),
            str(total["failed"]),
        ]
        for total in totals.values()
    ]
    names = ["Entry", "Time", "Median turn", "Cost", "Calls as recorded", "Paths", "Cut off", "Failed"]
    for row in zip(names, *columns, strict=True):
        table.add_row(*map(Text, row))
    return table


def _verdict(totals: dict[str, Json]) -> str:
    tried = totals[TRIED]
    alone = totals.get(ALONE)
    if alone is None:
        return "This entry speculates on nothing. Name another with --against to compare."
    cost = f", and cost {tried['cost'] / alone['cost'] - 1:+.1%}" if tried["cost"] is not None and alone["cost"] else ""
    return (
        f"Against the baseline: {alone['seconds'] / tried['seconds']:.2f}x as fast{cost}. "
        "Each turn follows the recorded history, so the extra step that a wrong read would cause is not counted."
    )
