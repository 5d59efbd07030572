"""Lays out each policy's figures: its routes, why turns were not faster, and shadow mode's projection."""

from collections.abc import Iterator

from agentspec.core.jsontext import Json
from agentspec.telemetry.display import UNKNOWN, FigureTable, Headline, counted, duration
from agentspec.telemetry.dollars import dollars
from agentspec.telemetry.ledger import PREFETCH, PROBE
from agentspec.telemetry.terminal import printable

LEGEND = (
    "Agreement is the share of judged drafts that the strong model accepted. For (prefetch) a turn is a tool call "
    "started on a guess, agreement is the share that were used, and time is of the calls that found one. "
    "In its rows named ahead, a turn is a model call that ran ahead. "
    "Savings are estimates, net of wasted "
    "drafts and reviews, against the strong model alone. Brackets are 95% intervals; n is the number of turns behind a "
    "figure. A dash is unknown: it needs a price, or a few ordinary turns of the strong model to time."
)


def route_table(summary: Json) -> FigureTable:
    saved = "would save" if summary["mode"] == "shadow" else "saved"
    rows = [[_name_of(route), *_cells(route)] for route in summary["routes"]]
    return FigureTable(
        "routes",
        f"{summary['policy']} ({summary['mode']})",
        ("Route", "Turns", "Agreement", f"Time {saved}", f"Cost {saved}"),
        rows,
        total=["all", *_cells(summary["all"])],
        notes=[_bottom_line(summary), *_remarks(summary)] if rows else [],
    )


def reason_table(summary: Json) -> FigureTable:
    were = "would not be" if summary["mode"] == "shadow" else "were not"
    return FigureTable(
        "reasons",
        f"Why turns {were} faster in {summary['policy']}",
        ("Reason", "Share", "What to change"),
        [(one["reason"], f"{one['share']:.0%}", one["advice"]) for one in summary.get("not_faster", ())],
    )


def projections(summary: Json) -> list[Headline]:
    """Return what an entry in shadow mode would save if it were live."""
    return [
        _projection(f"projected-{noun}", f"Projected {noun} saved in {summary['policy']}", summary["all"][measure])
        for measure, noun in (("seconds", "time"), ("cost", "money"))
    ]


def stop_table(stops: list[Json]) -> FigureTable:
    rows = []
    for stop in stops:
        if "why" not in stop:
            loss = dollars(stop["loss"]) if stop["measure"] == "cost" else duration(stop["loss"])
            rows.append((f"{stop['activity']}: {stop['kind']}", f"It lost {loss} a try.", f"{stop['tries']:,.0f}"))
    notes = ["At most one turn in 40 tries again."] if rows else []
    notes += [f"{stop['activity']} is ruled out for {stop['kind']}. {stop['why']}" for stop in stops if "why" in stop]
    return FigureTable("stops", "Turned off in the last day", ("What", "Why", "Tries"), rows, notes=notes)


def _projection(name: str, title: str, saving: Json | None) -> Headline:
    if saving is None:
        return Headline(name, title, notes=["It needs a sampled turn, and for money the prices of both models."])
    interval = "There are too few for an interval."
    if saving["low"] is not None:
        interval = f"The 95% interval is {saving['low']:.0%} to {saving['high']:.0%}."
    sample = f"From {counted(saving['n'], 'sampled turn')}."
    return Headline(name, title, f"{saving['value']:.0%}", notes=[f"{sample} {interval}"])


def _name_of(route: Json) -> str:
    return f"{route['route']}: {printable(route['tool'])}" if route["tool"] else str(route["route"])


def _cells(figures: Json) -> list[str]:
    return [f"{figures['turns']:,}", *(_share(figures[name]) for name in ("agreement", "seconds", "cost"))]


def _share(figure: Json | None) -> str:
    if figure is None:
        return UNKNOWN
    interval = ""
    if figure["low"] is not None:
        interval = f" [{figure['low'] * 100:.0f}, {figure['high'] * 100:.0f}]"
    return f"{figure['value']:.0%}{interval} n={figure['n']}"


def _bottom_line(summary: Json) -> str:
    total = summary["all"]
    audits = summary["audits"]
    if summary["policy"] == PREFETCH:
        return _prefetch_bottom_line(summary)
    if all(route["route"] == PROBE for route in summary["routes"]):
        return "Each row is a probe of a reply. Agreement is the share of its guesses that the reply then made."
    spent = "an unknown sum" if audits["cost"] is None else dollars(audits["cost"])
    line = f"{total['unusable']} verdicts were unusable. {audits['count']} sampled checks cost {spent}."
    if summary["mode"] == "shadow" or total["cost"] is None or audits["cost"] is None:
        return line
    net = total["cost"]["saved"] - audits["cost"]
    return f"{line} After them, the saving is {dollars(net)} of {dollars(total['cost']['alone'])}."


def _remarks(summary: Json) -> Iterator[str]:
    if "untimed" in summary:
        yield "The time that these turns saved will show once the strong model has written three turns itself."
    if first_token := summary.get("first_token"):
        began = "would begin" if summary["mode"] == "shadow" else "began"
        yield (
            f"A streamed answer {began} after {first_token['seconds']:.1f} s on average, against "
            f"{first_token['alone']:.1f} s on the strong model alone (n={first_token['n']})."
        )
    if "shortened_agreement" in summary:
        yield f"Where draft_history shortened the prompt, agreement was {_share(summary['shortened_agreement'])}."


def _prefetch_bottom_line(summary: Json) -> str:
    saved = (summary["all"]["seconds"] or {}).get("saved", 0)
    ahead = summary.get("ahead")
    if ahead is None:
        return f"Agents waited {saved:,.1f} s less for their tools."
    dropped = ahead["dropped"]
    spent = "an unknown sum" if dropped["cost"] is None else dollars(dropped["cost"])
    return (
        f"Agents waited {saved:,.1f} s less for their tools and models. "
        f"Of {ahead['calls']:,} model calls that ran ahead, {dropped['calls']:,} were dropped. Those used about "
        f"{dropped['input_tokens']:,} input and {dropped['output_tokens']:,} output tokens, and cost {spent}."
    )
