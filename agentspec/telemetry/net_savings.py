"""Adds up what the live entries saved, and sets it against what was spent."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from agentspec.core.jsontext import Json
from agentspec.telemetry.display import UNKNOWN, Amount, FigureTable, Headline, counted, duration, money, tone_of
from agentspec.telemetry.dollars import dollars
from agentspec.telemetry.ledger import PREFETCH, PROBE, REFRESH, Counts, summed
from agentspec.telemetry.period import Period, Rows
from agentspec.telemetry.reasons import without_reasons
from agentspec.telemetry.summaries import summaries_of
from agentspec.telemetry.traffic import MODELS

_SMALLEST_SUM = 0.00005
"""Anything less would be shown as $0.0000."""


class NetSaving(NamedTuple):
    net: float
    alone: float
    """What the turns behind it would have taken on the strong model alone."""
    turns: float


@dataclass(frozen=True, slots=True)
class SavingSource:
    """An entry, the early tools or the refreshes, with what it saved. None is unknown."""

    name: str
    turns: float
    """The turns that it answered. Early tools, probes and refreshes answer none."""
    seconds: NetSaving | None
    cost: NetSaving | None


def net_in(period: Period, mode: str) -> Json | None:
    """Return the net savings in one mode, or None if nothing ran in it."""
    sources = _sources(period, mode)
    if not sources:
        return None
    total = _total_in(period.ledger, mode)
    net: Json = {"turns": sum(source.turns for source in sources)}
    for measure in ("seconds", "cost"):
        saving = _sum(sources, measure)
        net[measure] = saving._asdict() if saving else None
    return net | {"checks": None if total["audits_unpriced"] else total["audit_cost"]}


def net_headlines(period: Period) -> list[Headline]:
    """Return the time and the money that were really saved, and what a local engine saved if there is one."""
    sources = _sources(period, "live")
    models = summed(period.traffic_under(MODELS).values())
    time = _time_headline(sources)
    cost = _money_headline(sources, models, _total_in(period.ledger, "shadow")["audit_cost"])
    if not (models["prefill_saved"] or models["decode_saved"]):
        return [time, cost]
    # Someone who runs only a local model has no use for the others.
    headlines = [time] if sources else []
    if models["cost"] or models["unpriced"]:
        headlines.append(cost)
    return [*headlines, _engine_headline(models)]


def saving_table(period: Period) -> FigureTable:
    sources = _sources(period, "live")
    rows = [(source.name, *_cells(source.turns, source.seconds, source.cost)) for source in sources]
    turns = sum(source.turns for source in sources)
    total = ("all", *_cells(turns, _sum(sources, "seconds"), _sum(sources, "cost")))
    return FigureTable("savings", "Saved by live entries", ("Entry", "Turns", "Time saved", "Money saved"), rows, total)


def _cells(turns: float, seconds: NetSaving | None, cost: NetSaving | None) -> tuple[str, str, str]:
    time = duration(seconds.net) if seconds else UNKNOWN
    return f"{turns:,.0f}" if turns else UNKNOWN, time, money(cost.net if cost else None)


def _sources(period: Period, mode: str) -> list[SavingSource]:
    ledger = without_reasons(period.ledger)
    summaries = [summary for summary in summaries_of(ledger) if summary["mode"] == mode]
    sources = [_source_of(summary, ledger) for summary in summaries]
    refreshes = summed(counts for row, counts in period.caching.items() if row.mode == REFRESH)
    if mode == "live" and refreshes["count"]:
        saving = NetSaving(refreshes["saved"] - refreshes["cost"], refreshes["saved"], 0)
        sources.append(SavingSource("(caches kept warm)", 0, None, None if refreshes["unpriced"] else saving))
    return sources


def _source_of(summary: Json, ledger: Rows) -> SavingSource:
    """Work out one entry's savings. Shadow mode's checks are what is being projected, so they are not taken off."""
    rows = {row: counts for row, counts in ledger.items() if row[:2] == (summary["policy"], summary["mode"])}
    total = summed(rows.values())
    turn_rows = {row: counts for row, counts in rows.items() if row.policy != PREFETCH and row.route != PROBE}
    turns = summed(turn_rows.values())
    drafted = summed(counts for row, counts in turn_rows.items() if row.route != "strong")

    def saving(measure: str, lost: float) -> NetSaving | None:
        if not (total[f"{measure}_n"] or lost):
            return None
        # Without its drafted turns, an entry would show only its losses.
        if drafted["turns"] and not drafted[f"{measure}_n"]:
            return None
        return NetSaving(total[f"{measure}_saved"] - lost, total[f"{measure}_alone"], turns[f"{measure}_n"])

    # What a probe wins is counted where the guess is used, so only its delay is counted here.
    seconds = None if "untimed" in summary else saving("seconds", total["delay"])
    cost = saving("cost", total["audit_cost"] if summary["mode"] == "live" else 0)
    return SavingSource(summary["policy"], turns["turns"], seconds, cost)


def _sum(sources: list[SavingSource], measure: str) -> NetSaving | None:
    known = [getattr(source, measure) for source in sources if getattr(source, measure)]
    return NetSaving(*map(sum, zip(*known, strict=True))) if known else None


def _total_in(ledger: Rows, mode: str) -> Counts:
    return summed(counts for row, counts in ledger.items() if row.mode == mode)


def _time_headline(sources: list[SavingSource]) -> Headline:
    title = "Net time saved"
    notes = list(_left_out(sources, "seconds", "its strong model has been timed on three turns of its own"))
    saving = _sum(sources, "seconds")
    if saving is None:
        return Headline("time", title, notes=notes or ["No live review, cascade or early tool has run."])
    taken = saving.alone - saving.net
    remark = ""
    if saving.alone > 0 and taken > 0:
        ratio = saving.alone / taken
        remark = f"{ratio:.2f}\N{MULTIPLICATION SIGN} as fast"
    amounts = [
        Amount("Strong alone", duration(saving.alone), saving.alone),
        Amount("With agentspec", duration(taken), taken),
    ]
    if saving.turns:
        notes.insert(0, f"This is over {counted(saving.turns, 'turn')} of live entries.")
    return Headline("time", title, duration(saving.net), remark, tone_of(saving.net), amounts, notes)


def _money_headline(sources: list[SavingSource], models: Counts, shadow_checks: float) -> Headline:
    """Set the saving against all that was spent, so that this headline and the bill agree."""
    title = "Net money saved"
    spent = models["cost"]
    amounts = [Amount("With agentspec", dollars(spent), spent)] if spent else []
    notes = [f"{dollars(spent)} was spent in all."] if spent else []
    if shadow_checks:
        amounts.append(Amount("Of that, shadow checks", dollars(shadow_checks), shadow_checks))
        notes.append("Shadow mode's checks are not set against the saving, since they end when it does.")
    if models["unpriced"]:
        notes.append(f"The sums leave out {counted(models['unpriced'], 'call')} to models with no known price.")
    notes += _left_out(sources, "cost", "it answers with a price for both of its models")
    saving = _sum(sources, "cost")
    if saving is None:
        return Headline("money", title, amounts=amounts, notes=notes or ["No live entry with priced models has run."])

    compared = spent - shadow_checks
    alone = compared + saving.net
    remark = ""
    if compared > 0 and alone > 0:
        amounts.insert(0, Amount("Strong alone", dollars(alone), alone))
        remark = f"{abs(saving.net) / alone:.0%} {'cheaper' if saving.net >= 0 else 'dearer'}"
        if shadow_checks:
            remark += " without the checks"
        if alone - saving.alone >= _SMALLEST_SUM:
            others = dollars(alone - saving.alone)
            notes.append(f"Both sums include {others} for requests on which nothing is known to have been saved.")
    return Headline("money", title, dollars(saving.net), remark, tone_of(saving.net), amounts, notes)


def _engine_headline(models: Counts) -> Headline:
    by_reuse = models["prefill_saved"]
    by_drafts = models["decode_saved"]
    amounts = [Amount("By reuse", duration(by_reuse), by_reuse), Amount("By drafts", duration(by_drafts), by_drafts)]
    saved = by_reuse + by_drafts
    note = "This is against the same engine with no KV cache reuse and no speculative decoding."
    return Headline("engine", "Time saved by the local engine", duration(saved), "", tone_of(saved), amounts, [note])


def _left_out(sources: list[SavingSource], measure: str, condition: str) -> Iterator[str]:
    for source in sources:
        if source.turns and getattr(source, measure) is None:
            yield f"The entry {source.name} ({counted(source.turns, 'turn')}) will count once {condition}."
