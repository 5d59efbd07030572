"""The stored timelines: many writers, a bounded size, an outage, a clearing, and what the first release stored."""

import asyncio
import random
import time

import pytest

from agentspec.assembly import open_store
from agentspec.bench.virtual_time import MemoryStore
from agentspec.config import Config
from agentspec.state.shared import EVERYONE
from agentspec.state.store import StoreUnavailableError
from agentspec.telemetry.timelines.index import RequestQuery, TimelineIndex
from agentspec.telemetry.timelines.log import TimelineWriter, read_recent
from agentspec.telemetry.timelines.search import TimelineSearch


def piece(name, **facts):
    return {
        "id": name,
        "request": {"kind": "request", "label": "", "began": time.time(), "seconds": 1, "status": 200} | facts,
    }


async def write(store, *pieces):
    writer = TimelineWriter(store)
    for one in pieces:
        writer.add(one)
    await writer.aclose()


async def found(index, **query):
    await index.catch_up()
    return await index.requests(RequestQuery(0, **query))


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
async def test_writers_at_once_lose_nothing_and_a_reader_counts_each_piece_once(kind, tmp_path, request):
    url = request.getfixturevalue("redis_server").url if kind == "redis" else None
    stores = [open_store(Config(state_dir=str(tmp_path), redis_url=url)) for _ in range(4)]
    index = TimelineIndex(stores[0])

    async def keep_writing(number):
        for batch in range(10):
            pieces = [piece(f"{number}-{batch}-{one}") for one in range(9)]
            await write(stores[number], *pieces, {"id": "0-0-0", "spent": 1})
            await found(index)

    await asyncio.gather(*map(keep_writing, range(4)))
    dearest = await found(index, order="dearest")
    assert (dearest["count"], dearest["rows"][0]["spent"]) == (360, 40)
    assert (await index.timeline("0-0-0"))["spent"] == 40
    for part in (index, *stores):
        await part.aclose()


async def test_the_log_leaves_most_of_a_small_store_to_others():
    store = MemoryStore()
    store.max_bytes = 1_200_000
    early = TimelineIndex(store)
    for batch in range(12):
        await write(store, *(piece(f"{batch}-{one}", cause="x" * 800) for one in range(70)))
        await found(early)
    assert sum(map(len, store._entries.values())) < store.max_bytes / 4
    for index in (early, TimelineIndex(store)):
        assert (await found(index))["count"] == 240
        assert await index.timeline("0-0") is None


@pytest.mark.parametrize("failing_write", [1, 2])
async def test_pieces_wait_while_the_store_is_down(failing_write, monkeypatch):
    store = MemoryStore()
    swap = store._swap
    writes = []

    async def fail_once(*arguments):
        writes.append(arguments)
        if len(writes) == failing_write:
            raise StoreUnavailableError
        return await swap(*arguments)

    monkeypatch.setattr(store, "_swap", fail_once)
    writer = TimelineWriter(store)
    index = TimelineIndex(store)
    writer.add(piece("one") | {"spent": 1})
    await writer.aclose()
    assert (await found(index))["count"] == 0
    await writer.aclose()
    assert [row["spent"] for row in (await found(index))["rows"]] == [1]


async def test_a_cleared_store_empties_the_index():
    store = MemoryStore()
    index = TimelineIndex(store)
    await write(store, piece("before"))
    assert (await found(index))["count"] == 1
    store._entries.clear()
    await write(store, piece("after"))
    assert [row["id"] for row in (await found(index))["rows"]] == ["after"]


@pytest.mark.parametrize("together", [False, True])
async def test_a_request_that_was_sent_again_keeps_its_failure(together):
    store = MemoryStore()
    pieces = [piece("same", status=503, cause="Overloaded."), piece("same")]
    for batch in [pieces] if together else zip(pieces):
        await write(store, *batch)
    index = TimelineIndex(store)
    assert [row["status"] for row in (await found(index, filter="troubled"))["rows"]] == [200]
    assert [bar["cause"] for bar in (await index.timeline("same"))["bars"]] == ["Overloaded."]


async def test_the_first_releases_timelines_are_still_listed():
    store = MemoryStore()
    await store.put(EVERYONE, "recent", {"all": {"pieces": [piece("old") | {"bars": []}]}})
    await write(store, piece("new"))
    assert [row["id"] for row in (await found(TimelineIndex(store)))["rows"]] == ["new", "old"]
    assert [one["id"] for one in await read_recent(store, 0)] == ["new", "old"]


async def test_the_latest_requests_are_listed_while_the_rest_are_being_indexed(monkeypatch):
    store = MemoryStore()
    await write(
        store, *(piece(f"turn {number}", opening="same", length=number, began=number) for number in range(2500))
    )
    may_read_all = asyncio.Event()
    index_page = TimelineIndex._index_page

    async def slowly(index, page, **options):
        if page == 0:
            await may_read_all.wait()
        await index_page(index, page, **options)

    monkeypatch.setattr(TimelineIndex, "_index_page", slowly)
    search = TimelineSearch(store)
    latest = await search.quick_index()
    listed = await latest.requests(RequestQuery(0))
    assert (listed["count"], listed["is_partial"]) == (2000, True)
    (begun_late,) = (await latest.conversations(0, 1))["rows"]

    may_read_all.set()
    conversation = await (await search.whole_index()).conversation(begun_late["conversation"], 1)
    assert (conversation["count"], conversation["is_partial"]) == (2500, False)
    await search.aclose()


@pytest.mark.parametrize("seed", range(5))
async def test_conversations_are_the_same_in_whatever_order_workers_store_their_turns(seed):
    turns = [
        piece(f"turn {began}", opening="same", length=length, began=began)
        for began, length in enumerate([1, 3, 5, 1, 3])
    ]
    random.Random(seed).shuffle(turns)
    store = MemoryStore()
    index = TimelineIndex(store)
    for turn in turns:
        await write(store, turn)
        await index.catch_up()
    rows = (await index.conversations(0, 1))["rows"]
    assert [(row["conversation"], row["requests"]) for row in rows] == [("turn 3", 2), ("turn 0", 3)]
