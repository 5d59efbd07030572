"""Gathers the data for each of the dashboard's views."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Self

from agentspec.core.errors import ApiError, InvalidRequestError
from agentspec.core.jsontext import Json
from agentspec.state.store import Store
from agentspec.telemetry.cache_report import cache_tables
from agentspec.telemetry.disagreements import read_disagreements
from agentspec.telemetry.display import FigureTable
from agentspec.telemetry.net_savings import net_headlines, saving_table
from agentspec.telemetry.overview import overview
from agentspec.telemetry.period import read_period, start_of_period
from agentspec.telemetry.policy_figures import LEGEND, projections, reason_table, route_table, stop_table
from agentspec.telemetry.shadow_verdict import config_table, verdict_sentence
from agentspec.telemetry.summaries import summaries_of
from agentspec.telemetry.timelines.index import RequestQuery, TimelineIndex
from agentspec.telemetry.timelines.log import read_recent
from agentspec.telemetry.timelines.search import TimelineSearch
from agentspec.telemetry.timelines.table import FILTERS, ORDERS
from agentspec.telemetry.traffic_figures import direct_requests, model_tables, path_table, pool_tables, rates

_DAYS = ("7", "1", "30")
_LATEST_SHOWN = 6
_NOT_STORED = "is not stored. One appears a second or two after its reply, and the oldest are dropped in time."


@dataclass(frozen=True, slots=True)
class ViewQuery:
    parameters: Mapping[str, str]
    days: int
    page: int
    viewer: str | None
    """The caller whose content may be shown, or None where only this machine's user can ask."""

    @classmethod
    def of(cls, parameters: Mapping[str, str], viewer: str | None) -> Self:
        page = parameters.get("page", "1")
        if not re.fullmatch(r"[1-9][0-9]{0,8}", page):
            raise InvalidRequestError("page must be a whole number, from 1.", "page")
        return cls(parameters, int(_choice(parameters, "days", _DAYS)), int(page), viewer)

    @property
    def since(self) -> float:
        return start_of_period(self.days)


class DashboardViews:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._search = TimelineSearch(store)
        self._views = {
            "numbers": self._numbers,
            "overview": self._overview,
            "requests": self._requests,
            "request": self._request,
            "conversations": self._conversations,
            "conversation": self._conversation,
            "speculation": self._speculation,
            "caches": self._caches,
            "disagreements": self._disagreements,
            "models": self._models,
        }

    async def data(self, query: ViewQuery) -> Json:
        return await self._views[_choice(query.parameters, "view", self._views)](query)

    async def aclose(self) -> None:
        await self._search.aclose()

    async def _numbers(self, query: ViewQuery) -> Json:
        return await overview(self._store, query.days)

    async def _overview(self, query: ViewQuery) -> Json:
        period = await read_period(self._store, query.days)
        self._search.catch_up_soon()  # so that the other views are ready when they are opened
        recent = await read_recent(self._store, query.since)
        return {
            "is_empty": not (recent or period.traffic or period.ledger or period.caching),
            "headlines": list(map(asdict, net_headlines(period))),
            "shadows": [_shadow(summary) for summary in summaries_of(period.ledger) if "verdict" in summary],
            "rates": list(map(asdict, rates(period))),
            "latest": recent[:_LATEST_SHOWN],
            "tables": _shown(saving_table(period), path_table(period)),
        }

    async def _requests(self, query: ViewQuery) -> Json:
        parameters = query.parameters
        shown = _choice(parameters, "show", FILTERS)
        order = _choice(parameters, "sort", ORDERS)
        index = await self._search.quick_index()
        return await index.requests(RequestQuery(query.since, parameters.get("q", ""), shown, order, query.page))

    async def _request(self, query: ViewQuery) -> Json:
        timeline = await self._found(lambda index: index.timeline(query.parameters.get("id", "")))
        if timeline is None:
            raise ApiError(f"This request {_NOT_STORED}", 404)
        kept = await read_disagreements(self._store, query.viewer)
        return {"timeline": timeline, "disagreements": [one for one in kept if one["id"] == timeline["id"]]}

    async def _conversations(self, query: ViewQuery) -> Json:
        index = await self._search.quick_index()
        return await index.conversations(query.since, query.page)

    async def _conversation(self, query: ViewQuery) -> Json:
        conversation = await self._found(lambda index: index.conversation(query.parameters.get("id", ""), query.page))
        if conversation is None:
            raise ApiError(f"This conversation {_NOT_STORED}", 404)
        return conversation

    async def _speculation(self, query: ViewQuery) -> Json:
        period = await read_period(self._store, query.days)
        summaries = summaries_of(period.ledger)
        tables = [*map(reason_table, summaries), stop_table(period.stops), *map(route_table, summaries)]
        return {"tables": _shown(*tables), "direct": direct_requests(period), "legend": LEGEND if summaries else None}

    async def _caches(self, query: ViewQuery) -> Json:
        period = await read_period(self._store, query.days)
        return {"tables": _shown(*cache_tables(period.caching))}

    async def _disagreements(self, query: ViewQuery) -> Json:
        kept = await read_disagreements(self._store, query.viewer)
        return {"rows": [one for one in kept if one["at"] >= query.since], "is_scoped": query.viewer is not None}

    async def _models(self, query: ViewQuery) -> Json:
        period = await read_period(self._store, query.days)
        return {"tables": _shown(*model_tables(period), *pool_tables(period))}

    async def _found(self, find: Callable[[TimelineIndex], Awaitable[Json | None]]) -> Json | None:
        """Look among the latest requests, and only if that fails wait for all to be indexed."""
        index = await self._search.quick_index()
        found = await find(index)
        if found is None and index.is_partial:
            return await find(await self._search.whole_index())
        return found


def _shadow(summary: Json) -> Json:
    entry = summary["policy"]
    return {
        "entry": entry,
        "projections": list(map(asdict, projections(summary))),
        "decision": summary["verdict"]["decision"],
        "verdict": verdict_sentence(entry, summary["verdict"]),
        "change": f'{config_table(entry)}\nmode = "live"',
    }


def _shown(*tables: FigureTable) -> list[Json]:
    return [asdict(table) for table in tables if table.rows or table.notes]


def _choice(parameters: Mapping[str, str], name: str, choices: Collection[str]) -> str:
    """Return a parameter that must be one of the choices, and by default is the first."""
    value = parameters.get(name, next(iter(choices)))
    if value not in choices:
        raise InvalidRequestError(f"{name} must be one of {', '.join(choices)}.", name)
    return value
