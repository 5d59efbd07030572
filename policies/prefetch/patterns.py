"""Learns which read follows what, and where in the conversation its arguments come from.

A pattern gives a source for each argument. Every known pattern is tried on every turn, which costs no tool call, so
its record says how often it would have been right. Only those that usually are get to start anything.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from agentspec.core.jsontext import Json, dumps, loads, object_or_none
from agentspec.core.messages import ToolCall, new_call_id
from agentspec.core.request import Request, Tool
from agentspec.policies.prefetch.candidates import ArgumentCandidates, CandidateValue
from agentspec.policies.prefetch.tools import same
from agentspec.policies.situation import situation_of
from agentspec.state.shared import SharedRecord

_LIKELY = 1 / 3
_KEEP = 0.98
_ANYWHERE = "anywhere"
_DEPTH = 4
"""How many of a pattern's calls are tried in one turn: models also make them in batches."""
_SOURCES_AN_ARGUMENT = 3
_NEW_PATTERNS_A_CALL = 4
_MAX_PATTERNS_A_TOOL = 24
_MAX_TOOLS = 100
_MAX_REMEMBERED = 1000
_CONSTANT = "constant: "
_REMEMBERED = "remembered: "


@dataclass(frozen=True, slots=True)
class PatternPrediction:
    """A call that a pattern would make now."""

    tool: Tool
    pattern: str
    arguments: Json
    standing: str
    """Which of the pattern's calls this is, and whether its values are new."""


@dataclass(frozen=True, slots=True)
class TurnPredictions:
    caller: str
    situation: str
    tools: Mapping[str, Tool]
    facts: ArgumentCandidates
    trials: list[PatternPrediction]


class PatternLearner:
    """The record maps a tool, a pattern and a circumstance to fading counts: [tried, right]."""

    def __init__(self, record: SharedRecord) -> None:
        self._record = record
        self._remembered: dict[str, Any] = {}
        """Values that a caller keeps using and no conversation shows. The store gets only a hash."""

    def forecast(self, request: Request, names: Sequence[str]) -> TurnPredictions:
        tools = {tool.qualified_name: tool for tool in request.tools if isinstance(tool, Tool)}
        tools = {name: tool for name, tool in tools.items() if name in names}
        forecast = TurnPredictions(
            request.caller, situation_of(request.messages), tools, ArgumentCandidates(request.messages), []
        )
        for name, tool in tools.items():
            for pattern in self._record.value.get(name, ()):
                forecast.trials.extend(self._trials(forecast, tool, pattern))
        return forecast

    def likely_calls(self, forecast: TurnPredictions) -> list[ToolCall]:
        """The likeliest first."""
        chances = [(self._chance(trial, forecast.situation), trial) for trial in forecast.trials]
        return [
            ToolCall(new_call_id(), trial.tool.name, dumps(trial.arguments).decode(), namespace=trial.tool.namespace)
            for chance, trial in sorted(chances, key=lambda pair: -pair[0])
            if chance >= _LIKELY
        ]

    def learn(self, forecast: TurnPredictions, calls: Sequence[ToolCall]) -> None:
        made = [(call.qualified_name, object_or_none(call.arguments)) for call in calls]
        trials = list(forecast.trials)
        for name, arguments in made:
            if name in forecast.tools and arguments is not None:
                known = {trial.pattern for trial in trials if trial.tool is forecast.tools[name]}
                for found in islice(self._explanations(forecast, name, arguments, known), _NEW_PATTERNS_A_CALL):
                    trials += found
                self._remember(forecast.caller, arguments)
        lessons = [
            (
                name,
                trial.pattern,
                trial.standing,
                any(name == one and same(trial.arguments, given) for one, given in made),
            )
            for trial in trials
            for name in [trial.tool.qualified_name]
        ]
        if lessons:
            situation = forecast.situation  # the edit may be kept a while, and should not keep the conversation
            self._record.edit(lambda record: _count(record, situation, lessons))

    def _chance(self, trial: PatternPrediction, situation: str) -> float:
        counts = self._record.value[trial.tool.qualified_name][trial.pattern]
        tried_anywhere, right_anywhere = counts.get(f"{_ANYWHERE}, {trial.standing}", (0, 0))
        tried, right = counts.get(f"{situation}, {trial.standing}", (0, 0))
        return float((right + right_anywhere / (tried_anywhere + 1)) / (tried + 1))

    def _trials(self, forecast: TurnPredictions, tool: Tool, pattern: str) -> list[PatternPrediction]:
        """The values of the sources are taken in step, so that the fields of one record stay together."""
        columns = {name: self._values(forecast, source) for name, source in loads(pattern).items()}
        if not all(columns.values()):
            return []
        earlier = [object_or_none(call.arguments) for call in forecast.facts.calls if call.name == tool.name]
        fresh: list[PatternPrediction] = []
        repeated: list[PatternPrediction] = []
        for at in range(max(map(len, columns.values()), default=1)):
            row = {name: column[at if at < len(column) else 0] for name, column in columns.items()}
            arguments = {name: found.value for name, found in row.items()}
            age = "new" if any(found.is_new for found in row.values()) else "old"
            if arguments in earlier:
                repeated = repeated or [PatternPrediction(tool, pattern, arguments, f"again, {age}")]
            elif len(fresh) < _DEPTH and all(trial.arguments != arguments for trial in fresh):
                fresh.append(PatternPrediction(tool, pattern, arguments, f"choice {len(fresh) + 1}, {age}"))
        return fresh + repeated

    def _values(self, forecast: TurnPredictions, source: str) -> list[CandidateValue]:
        if source.startswith(_CONSTANT):
            return [CandidateValue(loads(source.removeprefix(_CONSTANT)), is_new=False)]
        if source in self._remembered:
            value = self._remembered[source]
            return [CandidateValue(value, is_new=False)] if source == _remembered_as(forecast.caller, value) else []
        return forecast.facts.places.get(source, [])

    def _explanations(
        self, forecast: TurnPredictions, name: str, arguments: Json, known: set[str]
    ) -> Iterator[list[PatternPrediction]]:
        """The trials of each new pattern that would have made this call."""
        tool = forecast.tools[name]
        names = sorted(arguments)
        choices = [self._sources_of(forecast, tool, arguments[name]) for name in names]
        for sources in islice(product(*choices), _SOURCES_AN_ARGUMENT**3):
            if (pattern := dumps(dict(zip(names, sources, strict=True))).decode()) not in known:
                trials = self._trials(forecast, tool, pattern)
                if any(same(trial.arguments, arguments) for trial in trials):
                    yield trials

    def _sources_of(self, forecast: TurnPredictions, tool: Tool, value: Any) -> list[str]:
        ranked = sorted(
            (at, not found[at].is_new, source)
            for source, found in forecast.facts.places.items()
            for at in [next((at for at, one in enumerate(found) if same(one.value, value)), None)]
            if at is not None
        )
        sources = [source for *_, source in ranked]
        if _is_impersonal(value, tool):
            sources.insert(0, _CONSTANT + dumps(value).decode())
        elif not sources and (remembered := _remembered_as(forecast.caller, value)) in self._remembered:
            sources.append(remembered)
        return sources[:_SOURCES_AN_ARGUMENT]

    def _remember(self, caller: str, arguments: Json) -> None:
        for value in (value for value in arguments.values() if len(dumps(value)) < 200):
            self._remembered.pop(source := _remembered_as(caller, value), None)
            self._remembered[source] = value
        _keep_last(self._remembered, _MAX_REMEMBERED)


def _remembered_as(caller: str, value: Any) -> str:
    return _REMEMBERED + hashlib.sha256(dumps([caller, value])).hexdigest()[:16]


def _is_impersonal(value: Any, tool: Tool) -> bool:
    """Whether it can be stored and tried for every caller: a small number, or a word from the tool's own schema."""
    if isinstance(value, str) and value:
        return dumps(value) in dumps(tool.parameters)
    with suppress(TypeError):
        return bool(abs(value) <= 100)
    return not value


def _count(record: Json, situation: str, lessons: list[tuple[str, str, str, bool]]) -> None:
    for tool, pattern, standing, was_right in lessons:
        counts = record.setdefault(tool, {}).setdefault(pattern, {})
        for circumstance in (f"{_ANYWHERE}, {standing}", f"{situation}, {standing}"):
            tried, right = counts.get(circumstance, (0, 0))
            counts[circumstance] = [round(tried * _KEEP + 1, 3), round(right * _KEEP + was_right, 3)]
    for tool in {lesson[0] for lesson in lessons}:
        record[tool] = dict(sorted(record.pop(tool).items(), key=lambda item: _merit(item[1])))
        _keep_last(record[tool], _MAX_PATTERNS_A_TOOL)
    _keep_last(record, _MAX_TOOLS)


def _merit(counts: Json) -> float:
    return float(max(right / (tried + 1) for tried, right in counts.values()))


def _keep_last(entries: Json, count: int) -> None:
    for key in list(entries)[:-count]:
        del entries[key]
