"""Computes the dashboard's figures as numbers, for programs. An unknown one is None, never zero."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from agentspec.core.jsontext import Json
from agentspec.state.store import Store
from agentspec.telemetry.intervals import proportion
from agentspec.telemetry.ledger import AHEAD, PREFETCH, Counts, LedgerKey, summed
from agentspec.telemetry.net_savings import net_in
from agentspec.telemetry.period import Rows, read_period, start_of_period
from agentspec.telemetry.reasons import DIRECT_ADVICE, without_reasons
from agentspec.telemetry.shadow_verdict import verdict_sentence
from agentspec.telemetry.summaries import summaries_of
from agentspec.telemetry.timelines.log import read_recent
from agentspec.telemetry.traffic import MODELS
from agentspec.telemetry.traffic_figures import latencies

Key = TypeVar("Key", bound=Hashable)


async def overview(store: Store, days: int) -> Json:
    period = await read_period(store, days)
    summaries = summaries_of(period.ledger)
    ledger = without_reasons(period.ledger)
    drafting = {row: counts for row, counts in ledger.items() if row.policy != PREFETCH}
    guesses = {row: counts for row, counts in ledger.items() if row.policy == PREFETCH and row.route != AHEAD}
    return {
        "live": net_in(period, "live"),
        "shadow": net_in(period, "shadow"),
        "paths": latencies(period),
        "models": [_model(row.tool, counts) for row, counts in period.traffic_under(MODELS).items()],
        "drafts": list(_drafts(drafting)),
        "undrafted": [
            {"reason": reason, "turns": counts["turns"]}
            for (route, reason), counts in _grouped(drafting, lambda row: row[2:]).items()
            if route == "strong" and counts["turns"]
        ],
        "guesses": [_guesses(tool, counts) for tool, counts in _grouped(guesses, lambda row: row.tool).items() if tool],
        "not_faster": [
            {"policy": summary["policy"], "mode": summary["mode"], "reasons": summary["not_faster"]}
            for summary in summaries
            if "not_faster" in summary
        ],
        "verdicts": [
            {"policy": summary["policy"], "text": verdict_sentence(summary["policy"], summary["verdict"])}
            for summary in summaries
            if "verdict" in summary
        ],
        "direct_advice": DIRECT_ADVICE,
        "stops": period.stops,
        "recent": await read_recent(store, start_of_period(days)),
    }


def _grouped(rows: Rows, key: Callable[[LedgerKey], Key]) -> dict[Key, Counts]:
    groups = defaultdict(list)
    for row, counts in rows.items():
        groups[key(row)].append(counts)
    return {name: summed(group) for name, group in groups.items()}


def _model(name: str, counts: Counts) -> Json:
    sums = (
        "calls",
        "input_tokens",
        "cached_tokens",
        "output_tokens",
        "steps",
        "decoded",
        "prefill_saved",
        "decode_saved",
    )
    cost = None if counts["unpriced"] else counts["cost"]
    return {"model": name, "cost": cost} | {key: counts[key] for key in sums}


def _drafts(rows: Rows) -> Iterator[Json]:
    for (route, tool), counts in _grouped(rows, lambda row: row[2:]).items():
        if route != "strong" and counts["turns"]:
            accepted = None
            if counts["judged"]:
                accepted = proportion(counts["agreed"], counts["judged"])._asdict()
            savings = {name: counts[f"{name}_saved"] if counts[f"{name}_n"] else None for name in ("seconds", "cost")}
            known = {"route": route, "tool": tool, "turns": counts["turns"], "judged": counts["judged"]}
            yield known | {"accepted": accepted} | savings


def _guesses(tool: str, counts: Counts) -> Json:
    seconds = {"saved": counts["seconds_saved"], "wasted": counts["unused_seconds"]}
    return {"tool": tool, "started": counts["turns"], "used": counts["agreed"]} | seconds
