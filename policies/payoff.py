"""Stops a speculation on the kinds of turn where it loses, and tries it again now and then."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from agentspec.core.jsontext import Json
from agentspec.policies.sampling import TurnSampler
from agentspec.state.shared import SharedRecord
from agentspec.telemetry.stops import GovernorStops

log = logging.getLogger(__name__)

ALL = "all turns"
FEWEST = 8
"""Tries before any is refused, and before a kind is judged on its own record alone."""
PRIOR_WEIGHT = 3

_OTHERS = "other turns"
_MAX_KINDS = 200
_KEEP = 0.98
"""An estimate fades by this for each turn of its kind, tried or not."""
_BENEFIT_OF_DOUBT = 0.75
"""In standard errors."""
_RETRY_SHARE = 0.025
_LEAST_RETRY_SHARE = 0.005
_RETRY_BUDGET = 0.01
"""The share of all time or cost that retries may lose."""
_FEWEST_IF_COSTLY = 3
_EARLY_DOUBT = 2
"""In standard errors, for a stop before the usual number of tries."""


def baseline_of(measure: str) -> str:
    """The name under which to observe what a turn would have taken with no speculation."""
    return f"{measure} alone"


class Governor:
    """Its record holds fading sums, by kind of turn, of whatever is observed."""

    def __init__(self, activity: str, record: SharedRecord, measure: str | None, fewest: int = FEWEST) -> None:
        """`measure` is what to save. With None the estimates are kept, and every turn is tried."""
        self._activity = activity
        self._record = record
        self._measure = measure
        self._fewest = fewest
        self._retries = TurnSampler(_RETRY_SHARE)
        self._refused = Counter[str]()
        self._stopped: set[str] = set()
        self._stops = GovernorStops(record.store, activity)

    async def refresh(self) -> None:
        await self._record.refresh()
        await self._stops.publish()

    async def aclose(self) -> None:
        await self._record.aclose()
        await self._stops.aclose()

    def outlook(self, kind: str) -> Literal["pays", "retry", "losing"]:
        if self._measure is None or (loss := self._loss(kind := self._bounded(kind), self._measure)) is None:
            self._stopped.discard(kind)
            self._stops.note(kind, None)
            return "pays"
        tries = self._sums(kind, self._measure).get("count", 0)
        self._stops.note(kind, {"measure": self._measure, "loss": loss, "tries": tries})
        if kind not in self._stopped:
            log.info("%s stops where it loses: %r", self._activity, kind)
            self._stopped.add(kind)
        affordable = _RETRY_BUDGET * self._baseline(self._measure) / loss
        if self._retries.picks(at_most=max(affordable, _LEAST_RETRY_SHARE)):
            return "retry"
        self._refused.update([kind, ALL])
        return "losing"

    def note_ruled_out(self, kind: str, why: str) -> None:
        """Publishes why a kind of turn cannot win, and so is not even tried."""
        self._stops.note(kind, {"measure": self._measure, "loss": 0, "tries": 0, "why": why})

    def note_turn(self, kind: str, observed: Mapping[str, float]) -> None:
        keeps = {one: _KEEP ** (1 + self._refused.pop(one, 0)) for one in (self._bounded(kind), ALL)}

        def edit(value: Json) -> None:
            for one, keep in keeps.items():
                for name, amount in observed.items():
                    add_to(value.setdefault("kinds", {}).setdefault(one, {}).setdefault(name, {}), amount, keep)

        self._record.edit(edit)

    def _loss(self, kind: str, measure: str) -> float | None:
        """What a try loses on average, if it is clear that it does."""
        own = self._sums(kind, measure)
        overall = self._sums(ALL, measure)
        if overall.get("count", 0) < self._fewest and not self._is_too_costly_to_test(measure):
            return None
        borrowed = 0 if own.get("count", 0) >= self._fewest else PRIOR_WEIGHT / overall["weight"]
        weight, total, squares = (own.get(name, 0) + borrowed * overall[name] for name in ("weight", "sum", "squares"))
        mean = total / weight
        doubt = _BENEFIT_OF_DOUBT * _standard_error(weight, total, squares)
        return float(-mean) if mean + doubt < 0 else None

    def _is_too_costly_to_test(self, measure: str) -> bool:
        """Whether the first few tries have lost more than a whole turn, and not through one unlucky try."""
        sums = self._sums(ALL, measure)
        if sums.get("count", 0) < _FEWEST_IF_COSTLY or -sums["sum"] < self._baseline(measure):
            return False
        doubt = _EARLY_DOUBT * _standard_error(sums["weight"], sums["sum"], sums["squares"])
        return bool(sums["sum"] / sums["weight"] + doubt < 0)

    def _baseline(self, measure: str) -> float:
        """What a turn takes with no speculation. Where that is not observed, no loss is large beside it."""
        sums = self._sums(ALL, baseline_of(measure))
        return float(sums["sum"] / sums["weight"]) if sums else math.inf

    def _sums(self, kind: str, name: str) -> Json:
        sums: Json = self._record.value.get("kinds", {}).get(kind, {}).get(name, {})
        return sums

    def _bounded(self, kind: str) -> str:
        """Kinds are named after tools, and clients name the tools."""
        kinds = self._record.value.get("kinds", {})
        return kind if kind in kinds or len(kinds) < _MAX_KINDS else _OTHERS


def _standard_error(weight: float, total: float, squares: float) -> float:
    variance = max(0, squares / weight - (total / weight) ** 2)
    return math.sqrt(variance / weight)


def add_to(sums: Json, amount: float, keep: float) -> None:
    sums["count"] = sums.get("count", 0) + 1
    for name, value in (("weight", 1), ("sum", amount), ("squares", amount**2)):
        sums[name] = sums.get(name, 0) * keep + value
