"""Prints `agentspec report`: the stored figures with their intervals, as JSON or as tables."""

import json

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentspec.core.jsontext import Json
from agentspec.state.store import Store
from agentspec.telemetry.cache_report import cache_summaries, cache_tables
from agentspec.telemetry.display import UNKNOWN, FigureTable, Headline
from agentspec.telemetry.ledger import summed
from agentspec.telemetry.net_savings import net_headlines, saving_table
from agentspec.telemetry.period import Period, read_period
from agentspec.telemetry.policy_figures import LEGEND, projections, reason_table, route_table, stop_table
from agentspec.telemetry.shadow_verdict import verdict_sentence
from agentspec.telemetry.summaries import figures_of, summaries_of
from agentspec.telemetry.terminal import printable, read_and_close
from agentspec.telemetry.traffic import REQUESTS
from agentspec.telemetry.traffic_figures import direct_requests, model_tables, path_table, pool_tables, rates

_MAX_DAYS = 3650


def report(store: Store, days: int, *, as_json: bool) -> None:
    period = read_and_close(store, read_period(store, min(days, _MAX_DAYS)))
    summaries = summaries_of(period.ledger)
    if as_json:
        print(json.dumps(summaries + cache_summaries(period.caching, figures_of(summed([]))), indent=2))
        return

    console = Console(highlight=False, markup=False, emoji=False)
    if not summaries:
        console.print(f"Nothing was drafted or guessed in the last {days} days, in this config's store.")
    if not (summaries or period.traffic_under(REQUESTS)):
        console.print(
            "No request has come through the proxy. Check the agent's base URL, and that --config is the proxy's."
        )
    for summary in summaries:
        _print_policy(console, summary)
    if summaries:
        console.print(LEGEND, end="\n\n")
    for table in (stop_table(period.stops), *cache_tables(period.caching)):
        _print_table(console, table)
    _print_traffic(console, period)
    _print_table(console, saving_table(period))
    for headline in (*rates(period), *net_headlines(period)):
        if headline.figure != UNKNOWN or headline.amounts:
            _print_headline(console, headline)


def _print_policy(console: Console, summary: Json) -> None:
    _print_table(console, route_table(summary))
    _print_table(console, reason_table(summary))
    if "verdict" in summary:
        for headline in projections(summary):
            _print_headline(console, headline)
        console.print(verdict_sentence(printable(summary["policy"]), summary["verdict"]), style="bold", end="\n\n")


def _print_traffic(console: Console, period: Period) -> None:
    for table in (path_table(period), *model_tables(period), *pool_tables(period)):
        _print_table(console, table)
    direct = direct_requests(period)
    if direct:
        console.print(direct, end="\n\n")


def _print_table(console: Console, figures: FigureTable) -> None:
    if figures.rows:
        title = Text(printable(figures.title))
        table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        table.min_width = len(title)
        for heading in figures.headings:
            table.add_column(heading, overflow="fold")
        for row in figures.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        if figures.total:
            table.add_section()
            table.add_row(*map(Text, figures.total), style="bold")
        console.print(table)
    if figures.notes:
        console.print(*map(printable, figures.notes), end="\n\n")


def _print_headline(console: Console, headline: Headline) -> None:
    remark = f" ({headline.remark})" if headline.remark else ""
    figure = Text(printable(f"{headline.title}: {headline.figure}{remark}."), style="bold")
    amounts = [f"{amount.label}: {amount.text}." for amount in headline.amounts]
    console.print(figure, *amounts, *map(printable, headline.notes))
