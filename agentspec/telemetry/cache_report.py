"""The figures about prompt caches: what misses cost, and what refreshes saved."""

from collections import defaultdict

from agentspec.core.jsontext import Json
from agentspec.telemetry.display import FigureTable, money
from agentspec.telemetry.ledger import MISS, NOT_REFRESHED, REFRESH, Counts, LedgerKey, summed
from agentspec.telemetry.period import Rows

CACHE = "(cache)"
"""Stands in place of a policy's name in the report's JSON."""

_PLACES_SHOWN = 3


def cache_figures(rows: Rows) -> Json:
    """Return the misses by cause, the refreshes, and the reasons for not refreshing, for each entry."""
    return {
        "misses": _misses(rows),
        "refreshes": [_refreshes(row, counts) for row, counts in rows.items() if row.mode == REFRESH],
        "not_refreshed": [
            {"entry": row.policy, "reason": row.route, "count": counts["count"]}
            for row, counts in rows.items()
            if row.mode == NOT_REFRESHED
        ],
    }


def cache_summaries(rows: Rows, no_turns: Json) -> list[Json]:
    """Return the report's item for caches, if there is one. It has a policy's keys too, for scripts that read those."""
    if not rows:
        return []
    like_a_policy = {"policy": CACHE, "mode": "live", "routes": [], "all": no_turns, "audits": {"count": 0, "cost": 0}}
    return [like_a_policy | cache_figures(rows)]


def cache_tables(rows: Rows) -> list[FigureTable]:
    figures = cache_figures(rows)
    return [_miss_table(figures["misses"]), _refresh_table(figures["refreshes"], figures["not_refreshed"])]


def _misses(rows: Rows) -> list[Json]:
    """Return a row for each entry and cause, with the places of its first differences. Most tokens come first."""
    by_cause = defaultdict[tuple[str, str], dict[str, Counts]](dict)
    for row, counts in sorted(rows.items(), key=lambda item: -item[1]["tokens"]):
        if row.mode == MISS:
            by_cause[row.policy, row.route][row.tool] = counts
    misses = []
    for (entry, cause), by_place in by_cause.items():
        places = [{"place": place} | _loss(counts) for place, counts in by_place.items() if place]
        misses.append({"entry": entry, "cause": cause} | _loss(summed(by_place.values())) | {"places": places})
    return sorted(misses, key=lambda miss: -miss["tokens"])


def _loss(counts: Counts) -> Json:
    return {"count": counts["count"], "tokens": counts["tokens"], "cost": _priced(counts, counts["cost"])}


def _refreshes(row: LedgerKey, counts: Counts) -> Json:
    return {
        "entry": row.policy,
        "waiting_for": row.route,
        "count": counts["count"],
        "missed": counts["missed"],
        "resumed": counts["resumed"],
        "tokens": counts["tokens"],
        "cost": _priced(counts, counts["cost"]),
        "net_saved": _priced(counts, counts["saved"] - counts["cost"]),
    }


def _priced(counts: Counts, amount: float) -> float | None:
    return None if counts["unpriced"] else amount


def _miss_table(misses: list[Json]) -> FigureTable:
    rows = []
    for miss in misses:
        places = ", ".join(f"{place['place']} ({place['count']:,})" for place in miss["places"][:_PLACES_SHOWN])
        counts = [f"{miss[name]:,}" for name in ("count", "tokens")]
        rows.append((miss["entry"], miss["cause"], *counts, money(miss["cost"]), places))
    notes = ["A miss's cost is what its tokens cost beyond the price of reading them from the cache."] if rows else []
    headings = ("Entry", "Cause", "Misses", "Tokens", "Cost", "First difference")
    return FigureTable("misses", "Prompt cache misses", headings, rows, notes=notes)


def _refresh_table(refreshes: list[Json], not_refreshed: list[Json]) -> FigureTable:
    rows = []
    for row in refreshes:
        counts = [f"{row[name]:,}" for name in ("count", "missed", "resumed")]
        rows.append((row["entry"], row["waiting_for"], *counts, money(row["cost"]), money(row["net_saved"])))
    notes = []
    if rows:
        notes.append("Resumed counts the conversations that came back to a cache which would have expired.")
        notes.append("The net saving is an estimate, after the cost of every refresh.")
    notes += [f"{row['entry']}: {row['count']:,} not refreshed, because {row['reason']}." for row in not_refreshed]
    headings = ("Entry", "Waiting for", "Refreshes", "Missed", "Resumed", "Cost", "Net saving")
    return FigureTable("refreshes", "Caches kept warm", headings, rows, notes=notes)
