"""Merges the saved rows into tables, and checks that the lossless levels changed no transcript."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from agentspec.core.errors import SetupError
from agentspec.telemetry.ledger import PREFETCH, PROBE
from tests.tasks.results import LEVELS, Json, Results, Variant

_COLUMNS = (
    *("Row", "Solved", "Maths", "Files", "Seconds", "Of them, tools", "Speed", "Against the row above"),
    *("Turns", "Tokens read", "Tokens reused", "Tokens written", "Same transcripts"),
)


def load_rows(folder: Path) -> list[Results]:
    """In the order of the report: by variant, and then by level."""
    rows = [Results.load(path) for path in folder.glob("*.json")]
    if not rows:
        raise SetupError(f"{folder} holds no results. Run some rows first.")
    return sorted(rows, key=lambda results: (results.row.variant, results.row.rank))


def report(rows: list[Results]) -> str:
    lines = []
    for variant, group in groupby(rows, lambda results: results.row.variant):
        variant_rows = list(group)
        lines += [_heading(variant), ""]
        # A row starts from nothing and takes the tasks in order, so its first tasks are the same as a shorter run.
        for digests in sorted({results.digests for results in variant_rows}, key=lambda one: (-len(one), one)):
            compared = [results for results in variant_rows if results.digests[: len(digests)] == digests]
            lines += [*_table(compared, len(digests)), ""]
        lines += [*filter(None, map(_what_the_levels_did, variant_rows)), ""]
    return "\n".join(lines)


def changed_transcripts(rows: list[Results]) -> tuple[int, list[str]]:
    """Compares each lossless run of a task with its first run. Returns how many were compared, and those that differ.

    A tool's delay must change nothing either, so rows are compared across delays.
    """
    first_runs: dict[tuple[str, int, str], tuple[Results, Json]] = {}
    compared = 0
    changes = []
    for results in (results for results in rows if results.row.is_lossless):
        variant = results.row.variant
        for task in results.tasks:
            key = (variant.model, variant.thinking_tokens, task["digest"])
            first_row, first_run = first_runs.setdefault(key, (results, task))
            compared += first_run is not task
            if _transcript(task) != _transcript(first_run):
                changes.append(f"{task['id']} differs between {first_row.row.file_name} and {results.row.file_name}.")
    return compared, changes


def _transcript(task: Json) -> list[Any]:
    return [(turn["reasoning"], turn["text"], turn["calls"], turn["results"]) for turn in task["turns"]]


def _heading(variant: Variant) -> str:
    thinking = f"thinking for up to {variant.thinking_tokens} tokens" if variant.thinking_tokens else "thinking off"
    return f"## {variant.model}, {thinking}, {variant.tool_seconds:g} s added to each tool call"


def _table(rows: list[Results], count: int) -> Iterator[str]:
    yield f"On the first {count} tasks. Speed and transcripts are against the first row."
    yield ""
    yield f"| {' | '.join(_COLUMNS)} |"
    yield "|---" * len(_COLUMNS) + "|"
    for above, results in zip([rows[0], *rows], rows, strict=False):
        cells = _cells(results.tasks[:count], rows[0].tasks[:count], above.tasks[:count])
        yield f"| {' | '.join([LEVELS[results.row.name], *cells])} |"


def _cells(tasks: list[Json], first: list[Json], above: list[Json]) -> list[str]:
    turns = _turns(tasks)
    seconds = _total(tasks, "seconds")
    same = sum(_transcript(task) == _transcript(other) for task, other in zip(tasks, first, strict=True))
    return [
        _solved(tasks),
        _solved([task for task in tasks if task["kind"] == "maths"]),
        _solved([task for task in tasks if task["kind"] == "files"]),
        f"{seconds:.1f}",
        f"{_total(turns, 'tool_seconds'):.1f}",
        f"{_total(first, 'seconds') / seconds:.2f}\N{MULTIPLICATION SIGN}",
        f"{_total(above, 'seconds') / seconds:.2f}\N{MULTIPLICATION SIGN}",
        str(len(turns)),
        f"{_total(turns, 'prompt_tokens') - _total(turns, 'cached_tokens'):,}",
        f"{_total(turns, 'cached_tokens'):,}",
        f"{_total(turns, 'output_tokens'):,}",
        f"{same} of {len(tasks)}",
    ]


def _turns(tasks: list[Json]) -> list[Json]:
    return [turn for task in tasks for turn in task["turns"]]


def _solved(tasks: list[Json]) -> str:
    return f"{_total(tasks, 'solved')} of {len(tasks)}"


def _total(records: list[Json], name: str) -> Any:
    return sum(record.get(name, 0) for record in records)


def _what_the_levels_did(results: Results) -> str | None:
    row = results.row
    ledger = [entry for start in results.starts for entry in start["ledger"]]
    sentences = []
    if len(results.starts) > 1:
        sentences.append(f"It ran in {len(results.starts)} parts, each with nothing learned.")
    if row.has("drafting"):
        sentences.append(_drafting(_turns(results.tasks)))
    if row.has("prefetch"):
        sentences.append(_prefetch([entry for entry in ledger if entry["policy"] == PREFETCH]))
    if row.has("fork"):
        sentences.append(_fork([entry for entry in ledger if entry["route"] == PROBE]))
    if row.has("review"):
        sentences.append(_review(row.weak, [entry for entry in ledger if entry["policy"] == "reviewed"]))
    sentences += _turned_off(results.starts[-1]["stops"])
    if not sentences:
        return None
    return f"- `{row.name}`, over {len(results.tasks)} tasks. {' '.join(sentences)}"


def _drafting(turns: list[Json]) -> str:
    accepted = _total(turns, "accepted_draft_tokens")
    drafted = accepted + _total(turns, "rejected_draft_tokens")
    return f"Of {drafted:,} drafted tokens, {accepted:,} were accepted."


def _prefetch(entries: list[Json]) -> str:
    used = Counter[str]()
    for entry in entries:
        used[entry["route"]] += entry.get("agreed", 0)
    sources = ", ".join(f"{count} by {source}" for source, count in used.items() if count) or "none"
    return f"Tools started early {_total(entries, 'turns')} times. Results used: {sources}."


def _fork(entries: list[Json]) -> str:
    return (
        f"The fork made {_total(entries, 'turns')} probes, of which {_total(entries, 'agreed')} were right; "
        f"it estimates that they won {_total(entries, 'overlap'):.1f} s and cost {_total(entries, 'delay'):.1f} s."
    )


def _review(weak: str | None, entries: list[Json]) -> str:
    reasons = Counter[str]()
    for entry in entries:
        if entry["route"] == "strong":
            reasons[entry["tool"]] += entry.get("turns", 0)
    drafts = [entry for entry in entries if entry["route"] != "strong"]
    undrafted = ", ".join(f"{count} ({reason})" for reason, count in reasons.items()) or "none"
    return (
        f"{weak} drafted {_total(drafts, 'turns')} turns; {_total(drafts, 'judged')} were judged, and "
        f"{_total(drafts, 'agreed')} accepted. Review estimates that it saved "
        f"{_total(entries, 'seconds_saved'):.1f} s. Turns with no usable draft: {undrafted}."
    )


def _turned_off(stops: list[Json]) -> list[str]:
    kinds = defaultdict(list)
    for stop in stops:
        kinds[stop["activity"]].append(stop["kind"])
    return [f"{activity} turned itself off for: {', '.join(names)}." for activity, names in kinds.items()]
