"""Sums the ledger up by policy and mode. This is the JSON of `agentspec report`."""

from itertools import groupby

from agentspec.core.jsontext import Json
from agentspec.core.outcomes import ReplyPath
from agentspec.telemetry.intervals import as_saving, proportion, ratio_of
from agentspec.telemetry.ledger import AHEAD, PREFETCH, Counts, summed
from agentspec.telemetry.period import Rows
from agentspec.telemetry.reasons import reasons_in, without_reasons
from agentspec.telemetry.shadow_verdict import shadow_verdict


def summaries_of(rows: Rows) -> list[Json]:
    """Return a summary for each policy and mode."""
    summaries = []
    for (policy, mode), group in groupby(rows, lambda row: row[:2]):
        policy_rows = without_reasons({row: rows[row] for row in group})
        total = summed(policy_rows.values())
        shown = {row: counts for row, counts in policy_rows.items() if any(counts.values())}
        routes = [{"route": row.route, "tool": row.tool} | figures_of(counts) for row, counts in shown.items()]
        audits = {"count": total["audits"], "cost": None if total["audits_unpriced"] else total["audit_cost"]}
        summary: Json = {"policy": policy, "mode": mode, "routes": routes, "all": figures_of(total), "audits": audits}
        if total["untimed"] > total["seconds_n"] or (total["untimed"] > 0 and _has_only_timed_losses(routes)):
            summary["all"]["seconds"] = None
            summary["untimed"] = total["untimed"]
        if total["first_token_n"]:
            summary["first_token"] = _first_token(total)
        if total["shortened_judged"]:
            summary["shortened_agreement"] = _agreement(total["shortened_agreed"], total["shortened_judged"])
        ahead = [counts for row, counts in policy_rows.items() if (policy, row.route) == (PREFETCH, AHEAD)]
        if ahead:
            summary["ahead"] = _ahead_figures(summed(ahead))
        if reasons := reasons_in(rows, policy, mode):
            summary["not_faster"] = reasons
        if mode == "shadow":
            summary["verdict"] = shadow_verdict(total)
        summaries.append(summary)
    return summaries


def figures_of(counts: Counts) -> Json:
    agreement = _agreement(counts["agreed"], counts["judged"])
    savings = {measure: _saving(counts, measure) for measure in ("seconds", "cost")}
    return {"turns": counts["turns"], "agreement": agreement, "unusable": counts["unusable"]} | savings


def _has_only_timed_losses(routes: list[Json]) -> bool:
    """Say whether reads have gone out and none is timed yet. A wasted draft is timed at once, and would mislead."""
    reads = [route for route in routes if route["route"] == ReplyPath.READ]
    return bool(reads) and not any(route["seconds"] for route in reads)


def _ahead_figures(counts: Counts) -> Json:
    """Return what the model calls that ran ahead saved, and what the dropped ones used."""
    dropped = {
        "calls": counts["dropped"],
        "input_tokens": counts["dropped_input_tokens"],
        "output_tokens": counts["dropped_output_tokens"],
        "cost": None if counts["dropped_unpriced"] else counts["dropped_cost"],
    }
    return {"calls": counts["turns"], "saved_seconds": counts["seconds_saved"], "dropped": dropped}


def _agreement(agreed: float, judged: float) -> Json | None:
    if not judged:
        return None
    return {"n": judged} | proportion(agreed, judged)._asdict()


def _first_token(counts: Counts) -> Json:
    """Return the mean seconds until a streamed answer began, with the policy and without it."""
    answers = counts["first_token_n"]
    alone = counts["first_token_alone"] / answers
    return {"n": answers, "seconds": alone - counts["first_token_saved"] / answers, "alone": alone}


def _saving(counts: Counts, measure: str) -> Json | None:
    figures = {name: counts[f"{measure}_{name}"] for name in ("n", "saved", "alone")}
    if figures["alone"] > 0:
        return figures | as_saving(ratio_of(counts, measure))._asdict()
    return None
