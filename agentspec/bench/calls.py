"""`agentspec bench calls`: whether review keeps the strong model's accuracy on tool calls, with two real models."""

import asyncio
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from agentspec.adapters.wire import chat
from agentspec.adapters.wire.fields import JsonFieldReader
from agentspec.assembly import build_catalog
from agentspec.bench.lines import evenly_spaced, read_lines
from agentspec.config import Config, LocalModelSettings, ReviewSettings
from agentspec.config.store import open_store
from agentspec.core.errors import ApiError, SetupError
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import ToolCall
from agentspec.core.outcomes import CallOutcome
from agentspec.core.reply import Reply, collect
from agentspec.core.request import Request

_MAX_TOKENS = 400
_MAX_CALLS = 8
_LABELS = {"weak": "weak alone", "strong": "strong alone", "verdict": "review by verdict", "score": "review by score"}


@dataclass(frozen=True, slots=True)
class ToolCallBenchCase:
    request: Request
    accepted: list[Json]
    """For each wanted call: its name, and for each argument the right values. "" means that it may be left out."""

    def is_met_by(self, reply: Reply) -> bool:
        calls = [part for part in reply.parts if isinstance(part, ToolCall)]
        if reply.cut_off or len(calls) != len(self.accepted):
            return False
        return any(all(map(_call_matches, order, self.accepted)) for order in permutations(calls))


def read_cases(path: Path, count: int) -> list[ToolCallBenchCase]:
    return evenly_spaced(read_lines(path, _read_case), count)


def measure_calls(path: Path, weak: str, strong: str, count: int) -> None:
    chosen = read_cases(path, count)
    # No tool is read-only, so every draft is reviewed.
    shared: Json = {"weak": "weak", "strong": "strong", "governor": False, "sample": 0, "draft_timeout": 600}
    models: Json = {"weak": LocalModelSettings(model=weak), "strong": LocalModelSettings(model=strong)}
    models |= {"verdict": ReviewSettings(judge="verdict", **shared), "score": ReviewSettings(judge="score", **shared)}
    with tempfile.TemporaryDirectory() as folder:
        tallies = asyncio.run(_tally(Config(state_dir=folder, models=models), chosen))
    columns = ("drafts judged", "accepted", "wrong and accepted", "replaced", "unusable verdicts")
    table = Table("", "right", *columns, title=f"Live: {len(chosen)} cases at temperature 0, governor off")
    for name, tally in tallies.items():
        reviewed = [""] * len(columns)
        if name in ("verdict", "score"):
            reviewed = [str(tally[column]) for column in columns]
        table.add_row(_LABELS[name], f"{tally['right'] / len(chosen):.0%}", *reviewed)
    Console().print(table)


async def _tally(config: Config, cases: list[ToolCallBenchCase]) -> dict[str, Counter[str]]:
    store = open_store(config)
    catalog = build_catalog(config, store)
    tallies = {name: Counter[str]() for name in config.models}
    try:
        for number, case in enumerate(cases, 1):
            for name, tally in tallies.items():
                reply = await collect(catalog.find(name).stream(replace(case.request, model=name)))
                _count_reply(tally, case, reply)
            so_far = ", ".join(f"{name} {tally['right']}" for name, tally in tallies.items())
            print(f"Case {number} of {len(cases)}. Right so far: {so_far}", file=sys.stderr)
    except ApiError as error:
        raise SetupError(f"A case failed: {error.message}") from None
    finally:
        await catalog.aclose()
        await store.aclose()
    return tallies


def _count_reply(tally: Counter[str], case: ToolCallBenchCase, reply: Reply) -> None:
    verdict = next((attempt.outcome for attempt in reply.finish.attempts if attempt.role == "review"), None)
    right = case.is_met_by(reply)
    if right:
        tally["right"] += 1
    if verdict is not None:
        tally["drafts judged"] += 1
    if verdict == CallOutcome.ACCEPTED:
        tally["accepted"] += 1
        if not right:
            tally["wrong and accepted"] += 1
    elif verdict in (CallOutcome.REPLACED, CallOutcome.REJECTED):
        tally["replaced"] += 1
    elif verdict == CallOutcome.UNUSABLE:
        tally["unusable verdicts"] += 1


def _read_case(line: JsonFieldReader) -> ToolCallBenchCase:
    body = {name: line.need(name, list) for name in ("messages", "tools")}
    line.need("accepted", list)
    wanted = line.children("accepted")
    if len(wanted) > _MAX_CALLS or any(len(call.raw) != 1 for call in wanted):
        raise line.error("accepted", f"must list up to {_MAX_CALLS} calls, each as one name with its arguments")
    for arguments in (call.child(name) for call in wanted for name in call.raw):
        for name in arguments.raw:
            arguments.need(name, list)
    request = chat.CODEC.read_request(body | {"model": "any", "temperature": 0, "max_tokens": _MAX_TOKENS})
    return ToolCallBenchCase(request, [call.raw for call in wanted])


def _call_matches(call: ToolCall, accepted: Json) -> bool:
    return call.name in accepted and _matches(object_or_none(call.arguments), accepted[call.name] or {})


def _matches(value: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        if not isinstance(value, dict) or value.keys() - expected.keys():
            return False
        for name, allowed in expected.items():
            choices = allowed if isinstance(allowed, list) else [allowed]
            if not any(_matches(value.get(name, ""), choice) for choice in choices):
                return False
        return True
    if isinstance(expected, list):
        return isinstance(value, list) and len(value) == len(expected) and all(map(_matches, value, expected))
    if isinstance(value, str) and isinstance(expected, str):
        return _normalized(value) == _normalized(expected)
    return bool(value == expected)


def _normalized(text: str) -> str:
    return re.sub(r"[\s,./\-_*^]", "", text).lower()
