"""Measures `agentspec serve` over HTTP."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import median

from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.bench.engine.client import TimedRequestTotals, timed_request, timed_requests
from agentspec.bench.engine.context import EngineBenchContext
from agentspec.bench.engine.harness import EngineHarness
from agentspec.bench.engine.recordings import RecordedEpisode, tokens_of
from agentspec.bench.engine.rows import BenchResultRow, duration, faster
from agentspec.bench.processes import ServerProcess, started
from agentspec.core.jsontext import Json

_AGENTS = 8
_AGENT_TURNS = 3
_COLD_TOKENS = 4000
_LATE_TURN = 35
_LATE_TRIES = 9
_RESTART_TOKENS = 4000
_SETTLE_SECONDS = 2
"""Time for a server to finish its background work before another is timed."""
_MEMORY_ALLOWANCE = 10**9


def race(context: EngineBenchContext) -> Iterator[BenchResultRow]:
    """Time the episodes on agentspec and on each peer. The servers take each episode in turn."""
    with context.server() as server:
        urls = {"": server.url, **context.peers}
        tallies = {file: dict.fromkeys(urls, TimedRequestTotals()) for file in context.files}
        for file, recordings in context.files.items():
            for recording in recordings[: context.episodes]:
                turns = _turns(context, recording, context.turns)
                for name, url in urls.items():
                    tallies[file][name] += timed_requests(url, context.model, turns)
                    if context.peers:
                        time.sleep(_SETTLE_SECONDS)
    if len(tallies) > 1:
        tallies["all files"] = {
            name: sum((by_server[name] for by_server in tallies.values()), TimedRequestTotals()) for name in urls
        }
    for file, by_server in tallies.items():
        ours = by_server.pop("")
        measure = f"Episodes, {file} ({len(ours.texts)} turns)"
        note = f", {ours.written:,} tokens"
        if not (by_server and ours.texts):
            yield BenchResultRow(measure, duration(ours.seconds) + note, "", "", "")
            continue
        for name, peer in by_server.items():
            yield faster(measure, ours.seconds, name, peer.seconds, (note, f", {peer.written:,} tokens"))


def cold_prompt(context: EngineBenchContext) -> Iterator[BenchResultRow]:
    """Time the first token of a long prompt that no server has seen the beginning of."""
    length = min(context.scaled(_COLD_TOKENS), context.plan.window // 2)
    text = f"{secrets.token_hex(4)}\n{context.decode(context.sample_tokens(length))}"
    body = _one_token([{"role": "user", "content": text}])
    measure = f"Cold prompt of {len(tokens_of(body, context.prompt_builder)):,} tokens"
    with context.server() as server:
        ours = timed_request(server.url, context.model, body).seconds
    if not context.peers:
        yield BenchResultRow(measure, duration(ours), "", "", "")
    for name, url in context.peers.items():
        time.sleep(_SETTLE_SECONDS)
        yield faster(measure, ours, name, timed_request(url, context.model, body).seconds)


def late_turn(context: EngineBenchContext, loader: LocalModelLoader) -> Iterator[BenchResultRow]:
    """Time the first token of a late turn in a long conversation.

    The last turn is tried with several texts, each beside bare passes over as many tokens at the same context.
    """
    size = min(context.scaled(160), context.plan.window // _LATE_TURN - 30)
    text = context.sample_tokens(size * (_LATE_TURN + _LATE_TRIES))
    pieces = [
        f"{index} {context.decode(text[index * size : (index + 1) * size])}"
        for index in range(_LATE_TURN + _LATE_TRIES)
    ]
    harness = EngineHarness(loader.runner(context.plan), context.plan.window)
    harness.fake_prefill(context.sample_tokens(context.plan.window - 2))
    history: list[Json] = []
    served = []
    bare = []
    with context.server() as server:
        for turn, piece in enumerate(pieces[:-1], 1):
            body = _one_token([*history, {"role": "user", "content": piece}])
            reply = timed_request(server.url, context.model, body)
            if turn < _LATE_TURN:
                history = [*body["messages"], {"role": "assistant", "content": "Noted."}]
                continue
            time.sleep(0.1)
            new = len(tokens_of(body, context.prompt_builder)) - reply.cached
            served.append(reply.seconds)
            bare.append(harness.forward_seconds(reply.cached, new))
    ratio = median(ours / peer for ours, peer in zip(served, bare, strict=True))
    measure = f"First token of turn {_LATE_TURN}, after {reply.cached:,} tokens"
    peer = f"its {new} new tokens alone"
    yield BenchResultRow(measure, duration(median(served)), peer, duration(median(bare)), f"{ratio:.2f} as long")


def agents(context: EngineBenchContext) -> Iterator[BenchResultRow]:
    """Time several agents at once, and then one after another. Each way has a fresh server."""
    mixed = [recording for recording in chain(*zip_longest(*context.files.values())) if recording]
    turn_limit = 1 if context.quick else _AGENT_TURNS
    scripts = [_turns(context, recording, turn_limit) for recording in mixed[:_AGENTS]]
    if len(scripts) < 2:
        yield BenchResultRow("Agents at once", "needs 2 episodes or more", "", "", "")
        return
    results = []
    for at_once in (_AGENTS, 1):
        with context.server() as server, ThreadPoolExecutor(at_once) as pool:
            began = time.perf_counter()
            tally = sum(
                pool.map(lambda turns: timed_requests(server.url, context.model, turns), scripts), TimedRequestTotals()
            )
            results.append((time.perf_counter() - began, tally))
    (together, ours), (in_turn, peer) = results
    same = "the same text" if ours.texts == peer.texts else "another text"
    notes = f", {ours.written:,} tokens, {ours.cached:,} reused", f", {same}, {peer.cached:,} reused"
    yield faster(f"{len(scripts)} agents at once", together, "one after another", in_turn, notes)


def restart(context: EngineBenchContext) -> Iterator[BenchResultRow]:
    length = min(context.scaled(_RESTART_TOKENS), context.plan.window // 2)
    body = _one_token([{"role": "user", "content": context.decode(context.sample_tokens(length))}])
    measure = f"First token after {len(tokens_of(body, context.prompt_builder)):,} tokens"

    def twice(folder: Path, source: str, top: str = "") -> Iterator[BenchResultRow]:
        with context.server(folder, top) as first:
            cold = timed_request(first.url, context.model, body)
            first.stop()
        _drop_from_page_cache(folder / "state" / "kv")
        with context.server(folder, top) as second:
            warm = timed_request(second.url, context.model, body)
        if not top:
            yield faster("Ready to serve, on a second start", second.ready_seconds, "the first", first.ready_seconds)
        yield faster(f"{measure}, from {source}", warm.seconds, "cold", cold.seconds, (f", {warm.cached:,} reused", ""))

    folder = context.new_folder()
    yield from twice(folder, "disk")
    if shutil.which("redis-server") is None:
        yield BenchResultRow(f"{measure}, from Redis", "needs redis-server on PATH", "", "", "")
        return
    with started("redis", ["redis-server", "--bind", "127.0.0.1", "--save", "", "--port", "{port}"], folder) as redis:
        yield from twice(folder, "Redis", f'redis_url = "redis://127.0.0.1:{redis.port}"\nkv_disk_size = 0')


def memory(context: EngineBenchContext) -> Iterator[BenchResultRow]:
    """Measure the server's peak memory.

    The run goes from a first start, which packs the weights, through prompts that overflow a small KV budget.
    """
    plan = context.plan
    slots = min(max(512, context.scaled(2048)), context.plan.window)
    budget = slots * plan.slot_bytes
    text = context.sample_tokens(3 * slots // 2)
    with context.server(entry=f"kv_memory = {budget}") as server, ThreadPoolExecutor(3) as pool:
        prompts = [context.decode(text[index : index + slots // 2]) for index in range(0, len(text), slots // 2)]
        bodies = [_one_token([{"role": "user", "content": prompt}]) | {"max_tokens": 20} for prompt in prompts]
        list(pool.map(lambda body: timed_request(server.url, context.model, body), bodies))
        peak = _peak_bytes(server)
    limit = plan.weight_bytes + budget + _MEMORY_ALLOWANCE
    if context.planned.draft:
        limit += context.planned.draft.weight_bytes
    if peak:
        yield BenchResultRow(
            "Peak memory",
            f"{peak / 1e9:.2f} GB",
            "weights + KV budget + 1 GB",
            f"{limit / 1e9:.2f} GB",
            f"{peak / limit:.2f} as much",
        )


def _turns(context: EngineBenchContext, recording: RecordedEpisode, limit: int | None) -> list[Json]:
    return list(islice(recording.flat_turns(context.prompt_builder, context.plan.window), limit))


def _one_token(messages: list[Json]) -> Json:
    return {"messages": messages, "temperature": 0, "max_tokens": 1}


def _drop_from_page_cache(folder: Path) -> None:
    if not hasattr(os, "posix_fadvise"):
        return
    for path in folder.glob("*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _peak_bytes(server: ServerProcess) -> int | None:
    """Return the server's peak resident memory, or None if this is not Linux."""
    status = Path(f"/proc/{server.process.pid}/status")
    if not status.exists():
        return None
    kilobytes = status.read_text().split("VmHWM:")[1].split()[0]
    return int(kilobytes) * 1024
