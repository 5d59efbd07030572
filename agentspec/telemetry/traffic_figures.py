"""Lays out the figures about all traffic: latency by path, models, pools, and the rates of hits."""

from collections import defaultdict
from itertools import accumulate

from agentspec.core.jsontext import Json
from agentspec.core.outcomes import ReplyPath
from agentspec.telemetry.display import UNKNOWN, FigureTable, Headline, counted, duration, percent
from agentspec.telemetry.dollars import dollars
from agentspec.telemetry.ledger import AHEAD, PREFETCH, PROBE, Counts, summed
from agentspec.telemetry.period import Period
from agentspec.telemetry.reasons import DIRECT_ADVICE
from agentspec.telemetry.traffic import BUCKETS_PER_DOUBLING, MODELS, POOLS, REQUESTS


def latencies(period: Period) -> list[Json]:
    """Return the count and the quantiles of the requests on each path."""
    return [_latency(row.route, counts) for row, counts in period.traffic_under(REQUESTS).items()]


def path_table(period: Period) -> FigureTable:
    rows = [
        (row["path"], f"{row['requests']:,}", duration(row["median"]), duration(row["p95"]))
        for row in sorted(latencies(period), key=lambda row: row["median"])
    ]
    return FigureTable("paths", "Latency by path", ("Path", "Requests", "Median", "95%"), rows, searched_as="path")


def direct_requests(period: Period) -> str | None:
    """Say how many requests no policy saw, if there were any."""
    requests = {row["path"]: row["requests"] for row in latencies(period)}
    direct = requests.get(ReplyPath.DIRECT)
    if not direct:
        return None
    return f"{direct:,} of {sum(requests.values()):,} requests went straight to a model. {DIRECT_ADVICE}"


def model_tables(period: Period) -> list[FigureTable]:
    """Return what each model was asked and cost, and what the local engine saved on those that it runs."""
    models = {row.tool: counts for row, counts in period.traffic_under(MODELS).items()}
    headings = ("Model", "Calls", "Tokens in", "Cached", "Tokens out", "Spent")
    rows = [(name, *_model_cells(counts)) for name, counts in models.items()]
    total = ("all", *_model_cells(summed(models.values())))
    engine_headings = ("Model", "Tokens a step", "Saved by reuse", "Saved by drafts")
    engine_rows = [
        (name, _tokens_a_step(counts), duration(counts["prefill_saved"]), duration(counts["decode_saved"]))
        for name, counts in models.items()
        if counts["steps"]
    ]
    return [
        FigureTable("models", "Models", headings, rows, total, searched_as="model"),
        FigureTable("engine", "The local engine", engine_headings, engine_rows, searched_as="model"),
    ]


def pool_tables(period: Period) -> list[FigureTable]:
    rows_by_pool = defaultdict(list)
    for row, counts in sorted(period.traffic_under(POOLS).items(), key=lambda item: item[0].route == "fallback"):
        cached = percent(counts["cached_tokens"], counts["input_tokens"])
        mean = duration(counts["seconds"] / counts["finished"]) if counts["finished"] else UNKNOWN
        calls = [f"{counts[name]:,.0f}" for name in ("calls", "failed")]
        rows_by_pool[row.mode].append((row.tool, row.route, *calls, cached, mean))
    headings = ("Entry", "Role", "Calls", "Failed", "Cached", "Mean time")
    return [
        FigureTable("pool", f"The pool {pool}", headings, rows, searched_as="member")
        for pool, rows in sorted(rows_by_pool.items())
    ]


def rates(period: Period) -> list[Headline]:
    """Return how often each kind of speculation was right, for those that have run live."""
    live = {row: counts for row, counts in period.ledger.items() if row.mode == "live"}
    drafts = summed(counts for row, counts in live.items() if row.policy != PREFETCH and row.route != PROBE)
    guesses = summed(counts for row, counts in live.items() if row.policy == PREFETCH and row.route != AHEAD)
    ahead = summed(counts for row, counts in live.items() if row.policy == PREFETCH and row.route == AHEAD)
    models = summed(period.traffic_under(MODELS).values())
    shares = [
        ("drafts", "Drafts accepted", drafts["agreed"], drafts["judged"], "judged draft"),
        ("guesses", "Early tools used", guesses["agreed"], guesses["turns"], "early start"),
        ("ahead", "Calls ahead used", ahead["agreed"], ahead["turns"], "call"),
        ("cache", "Cache reuse", models["cached_tokens"], models["input_tokens"], "prompt token"),
    ]
    headlines = [
        Headline(name, title, percent(part, whole), notes=[f"Of {counted(whole, noun)}."])
        for name, title, part, whole, noun in shares
        if whole
    ]
    if models["steps"]:
        note = f"Over {counted(models['steps'], 'step')}."
        headlines.append(Headline("steps", "Tokens a step", _tokens_a_step(models), notes=[note]))
    return headlines


def _latency(path: str, histogram: Counts) -> Json:
    buckets = sorted(map(int, histogram))
    cumulative = list(accumulate(histogram[str(bucket)] for bucket in buckets))

    def quantile(share: float) -> float:
        bucket = next(
            bucket for bucket, so_far in zip(buckets, cumulative, strict=True) if so_far >= share * cumulative[-1]
        )
        return float(2 ** (bucket / BUCKETS_PER_DOUBLING))

    return {"path": path, "requests": cumulative[-1], "median": quantile(0.5), "p95": quantile(0.95)}


def _model_cells(counts: Counts) -> list[str]:
    return [
        f"{counts['calls']:,.0f}",
        f"{counts['input_tokens']:,.0f}",
        percent(counts["cached_tokens"], counts["input_tokens"]),
        f"{counts['output_tokens']:,.0f}",
        _spent(counts),
    ]


def _spent(counts: Counts) -> str:
    if not counts["unpriced"]:
        return dollars(counts["cost"])
    return f"at least {dollars(counts['cost'])}" if counts["cost"] else "price unknown"


def _tokens_a_step(counts: Counts) -> str:
    return f"{counts['decoded'] / counts['steps']:.2f}"
