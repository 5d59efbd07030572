"""Reads all the stored figures of the last few days, from which both the report and the dashboard are made."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from agentspec.core.jsontext import Json
from agentspec.state.store import Store
from agentspec.telemetry.ledger import CACHING, Counts, LedgerKey, read_ledger
from agentspec.telemetry.stops import read_stops
from agentspec.telemetry.traffic import TRAFFIC

Rows = Mapping[LedgerKey, Counts]

_DAY = 86_400


@dataclass(frozen=True, slots=True)
class Period:
    ledger: Rows
    caching: Rows
    traffic: Rows
    stops: list[Json]

    def traffic_under(self, heading: str) -> Rows:
        return {row: counts for row, counts in self.traffic.items() if row.policy == heading}


async def read_period(store: Store, days: int) -> Period:
    return Period(
        ledger=await read_ledger(store, days),
        caching=await read_ledger(store, days, CACHING),
        traffic=await read_ledger(store, days, TRAFFIC),
        stops=await read_stops(store),
    )


def start_of_period(days: int) -> float:
    """Return the midnight, in UTC, at which a period begins. Today is one of its days."""
    return (time.time() // _DAY - days + 1) * _DAY
