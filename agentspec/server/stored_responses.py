"""Stores the history behind Responses' `previous_response_id` and `item_reference`, whichever model wrote it."""

import logging
from itertools import accumulate
from typing import Any

from agentspec.adapters.wire.fields import JsonFieldReader
from agentspec.adapters.wire.responses.request import input_items
from agentspec.core.errors import ApiError
from agentspec.core.jsontext import Json, dumps
from agentspec.server.connection_history import SocketLane
from agentspec.server.request_limits import check_counts, check_size
from agentspec.state.store import Store, StoreUnavailableError

log = logging.getLogger(__name__)

_KIND = "response"


class StoredResponses:
    """Loads and saves the history of one request.

    A response stores only its own turn, and the ids of those before it. One that came over a WebSocket and is
    not to be stored is kept by its connection instead.
    """

    def __init__(self, store: Store, caller: str, lane: SocketLane | None = None) -> None:
        self._lane = lane
        self._store = store
        self._caller = caller
        self._ancestors: list[str] = []
        self._input: list[Json] = []
        self._earlier_items: list[Json] = []
        self._should_store = False
        self._has_references = False

    async def expanded(self, raw: Any) -> Any:
        """Return the request body with its whole history in `input`."""
        body = JsonFieldReader(raw)
        self._should_store = body.get("store", bool) is not False
        try:
            self._input = await self._resolve_references([item.raw for item in input_items(body)])
            previous = body.get("previous_response_id", str)
            history = await self._history(previous) if previous else []
        except StoreUnavailableError as error:
            raise ApiError(
                f"Stored responses cannot be read just now. {error}", 503, headers={"retry-after": "2"}
            ) from None
        self._earlier_items = history
        expanded = raw | {"input": history + self._input}
        if history or self._has_references:  # a short id can stand for a long item, any number of times
            check_counts(expanded)
            for size in accumulate(len(dumps(item)) for item in expanded["input"]):
                check_size(size)
        return expanded

    async def save(self, response_id: str, output: list[Json]) -> None:
        if not (self._should_store or self._lane):
            return
        # Half a call cannot be answered, so it is no part of the history.
        items = [item for item in output if not (item.get("status") == "incomplete" and "call_id" in item)]
        while items and items[-1].get("type") == "reasoning":  # OpenAI refuses reasoning that leads to nothing
            items.pop()
        if self._lane and not self._should_store:
            self._lane.history.keep(self._lane.stream_id, response_id, self._earlier_items + self._input + items)
            return
        # Earlier items that only a connection had are stored with this turn.
        own_input = self._input if self._ancestors else self._earlier_items + self._input
        entries = {item["id"]: {"response": response_id} for item in items if isinstance(item.get("id"), str)}
        try:
            record = {"ancestors": self._ancestors, "input": own_input, "output": items}
            await self._store.put(self._caller, _KIND, entries | {response_id: record})
        except StoreUnavailableError as error:
            log.warning("This response was not stored, so it cannot be continued by its id. %s", error)

    async def _history(self, previous: str) -> list[Json]:
        unstored = self._lane.history.find(previous) if self._lane else None
        if unstored is not None:
            return unstored
        (last,) = await self._store.get(self._caller, _KIND, [previous])
        ancestors = last.get("ancestors", []) if last else []
        records = [*await self._store.get(self._caller, _KIND, ancestors), last]
        if not all(record and "output" in record for record in records):
            raise ApiError(
                f"Previous response with id {previous!r} not found: it was not stored here under this API key, "
                "or it has expired. Send the whole conversation in input.",
                400,
                code="previous_response_not_found",
                param="previous_response_id",
            )
        self._ancestors = [*ancestors, previous]
        return [item for record in filter(None, records) for item in record["input"] + record["output"]]

    async def _resolve_references(self, items: list[Json]) -> list[Json]:
        references = [item for item in items if _is_reference(item)]
        if not references:
            return items
        self._has_references = True
        pointers = await self._store.get(self._caller, _KIND, [item["id"] for item in references])
        responses = list({pointer["response"] for pointer in pointers if pointer and "response" in pointer})
        records = await self._store.get(self._caller, _KIND, responses)
        known = {item.get("id"): item for record in records if record for item in record["output"]}
        # An unknown id is not passed on: upstream, all callers share one account.
        missing = [item["id"] for item in references if item["id"] not in known]
        if missing:
            raise ApiError(f"Item with id {missing[0]!r} not found. Send the item itself.", 404, param="input")
        found = {id(item): known[item["id"]] for item in references}
        return [found.get(id(item), item) for item in items]


def _is_reference(item: Json) -> bool:
    default_kind = "message" if item.get("role") else "item_reference"
    kind = item.get("type") or default_kind
    return kind == "item_reference" and isinstance(item.get("id"), str)
