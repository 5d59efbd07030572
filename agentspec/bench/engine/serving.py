"""Measures of `agentspec serve`, over HTTP."""

import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import median

from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.bench.engine.client import RequestTotals, ask, ask_in_turn
from agentspec.bench.engine.context import EngineBenchContext
from agentspec.bench.engine.harness import EngineHarness
from agentspec.bench.engine.recordings import RecordedEpisode, tokens_of
from agentspec.bench.engine.rows import ResultRow, duration, faster
from agentspec.bench.processes import ServerProcess, started
from agentspec.core.jsontext import Json

_AGENTS = 8
_AGENT_TURNS = 3
_LATE_TURN = 35
_LATE_TRIES = 9
_RESTART_TOKENS = 4000
_SETTLE_SECONDS = 2
"""For a server to finish its background work before another is timed."""
_ALLOWANCE = 10**9


def race(setting: EngineBenchContext) -> Iterator[ResultRow]:
    """The servers take each episode in turn."""
    with setting.server() as server:
        urls = {"": server.url, **setting.peers}
        tallies = {file: dict.fromkeys(urls, RequestTotals()) for file in setting.files}
        for file, recordings in setting.files.items():
            for recording in recordings[: setting.episodes]:
                turns = _turns(setting, recording, setting.turns)
                for name, url in urls.items():
                    tallies[file][name] += ask_in_turn(url, setting.model, turns)
                    time.sleep(_SETTLE_SECONDS * bool(setting.peers))
    if len(tallies) > 1:
        tallies["all files"] = {name: sum((one[name] for one in tallies.values()), RequestTotals()) for name in urls}
    for file, by_server in tallies.items():
        ours = by_server.pop("")
        measure = f"Episodes, {file} ({len(ours.texts)} turns)"
        note = f", {ours.written:,} tokens"
        if not (by_server and ours.texts):
            yield ResultRow(measure, duration(ours.seconds) + note, "", "", "")
            continue
        for name, peer in by_server.items():
            yield faster(measure, ours.seconds, name, peer.seconds, (note, f", {peer.written:,} tokens"))


def late_turn(setting: EngineBenchContext, loader: LocalModelLoader) -> Iterator[ResultRow]:
    """The last turn is tried with several texts, each beside bare passes over as many tokens at the same context."""
    size = min(setting.sized(160), setting.plan.window // _LATE_TURN - 30)
    text = setting.text(size * (_LATE_TURN + _LATE_TRIES))
    pieces = [f"{at} {setting.spelled(text[at * size : (at + 1) * size])}" for at in range(_LATE_TURN + _LATE_TRIES)]
    rig = EngineHarness(loader.runner(setting.plan), setting.plan.window)
    rig.pretend_to_read(setting.text(setting.plan.window - 2))
    history: list[Json] = []
    served = []
    bare = []
    with setting.server() as server:
        for turn, piece in enumerate(pieces[:-1], 1):
            body = _one_token([*history, {"role": "user", "content": piece}])
            reply = ask(server.url, setting.model, body)
            if turn < _LATE_TURN:
                history = [*body["messages"], {"role": "assistant", "content": "Noted."}]
                continue
            time.sleep(0.1)
            new = len(tokens_of(body, setting.prompter)) - reply.cached
            served.append(reply.seconds)
            bare.append(rig.computing_seconds(reply.cached, new))
    ratio = median(ours / peer for ours, peer in zip(served, bare, strict=True))
    measure = f"First token of turn {_LATE_TURN}, after {reply.cached:,} tokens"
    peer = f"its {new} new tokens alone"
    yield ResultRow(measure, duration(median(served)), peer, duration(median(bare)), f"{ratio:.2f} as long")


def agents(setting: EngineBenchContext) -> Iterator[ResultRow]:
    """Each way has a fresh server."""
    mixed = [one for one in chain(*zip_longest(*setting.files.values())) if one]
    scripts = [_turns(setting, one, 1 if setting.quick else _AGENT_TURNS) for one in mixed[:_AGENTS]]
    if len(scripts) < 2:
        yield ResultRow("Agents at once", "needs 2 episodes or more", "", "", "")
        return
    results = []
    for at_once in (_AGENTS, 1):
        with setting.server() as server, ThreadPoolExecutor(at_once) as pool:
            began = time.perf_counter()
            tally = sum(pool.map(lambda turns: ask_in_turn(server.url, setting.model, turns), scripts), RequestTotals())
            results.append((time.perf_counter() - began, tally))
    (together, ours), (in_turn, peer) = results
    same = "the same text" if ours.texts == peer.texts else "another text"
    notes = f", {ours.written:,} tokens, {ours.cached:,} reused", f", {same}, {peer.cached:,} reused"
    yield faster(f"{len(scripts)} agents at once", together, "one after another", in_turn, notes)


def restart(setting: EngineBenchContext) -> Iterator[ResultRow]:
    length = min(setting.sized(_RESTART_TOKENS), setting.plan.window // 2)
    body = _one_token([{"role": "user", "content": setting.spelled(setting.text(length))}])
    measure = f"First token after {len(tokens_of(body, setting.prompter)):,} tokens"

    def twice(folder: Path, source: str, top: str = "") -> Iterator[ResultRow]:
        with setting.server(folder, top) as first:
            cold = ask(first.url, setting.model, body)
            first.stop()
        _drop_from_page_cache(folder / "state" / "kv")
        with setting.server(folder, top) as second:
            warm = ask(second.url, setting.model, body)
        if not top:
            yield faster("Ready to serve, on a second start", second.ready_seconds, "the first", first.ready_seconds)
        yield faster(f"{measure}, from {source}", warm.seconds, "cold", cold.seconds, (f", {warm.cached:,} reused", ""))

    yield from twice(folder := setting.new_folder(), "disk")
    if shutil.which("redis-server") is None:
        yield ResultRow(f"{measure}, from Redis", "needs redis-server on PATH", "", "", "")
        return
    with started("redis", ["redis-server", "--bind", "127.0.0.1", "--save", "", "--port", "{port}"], folder) as redis:
        yield from twice(folder, "Redis", f'redis_url = "redis://127.0.0.1:{redis.port}"\nkv_disk_size = 0')


def memory(setting: EngineBenchContext) -> Iterator[ResultRow]:
    """From a first start, which packs the weights, through prompts that overflow a small KV budget."""
    plan = setting.plan
    slots = min(max(512, setting.sized(2048)), setting.plan.window)
    budget = slots * plan.slot_bytes
    text = setting.text(3 * slots // 2)
    with setting.server(entry=f"kv_memory = {budget}") as server, ThreadPoolExecutor(3) as pool:
        prompts = [setting.spelled(text[at : at + slots // 2]) for at in range(0, len(text), slots // 2)]
        bodies = [_one_token([{"role": "user", "content": one}]) | {"max_tokens": 20} for one in prompts]
        list(pool.map(lambda body: ask(server.url, setting.model, body), bodies))
        peak = _peak_bytes(server)
    limit = plan.weight_bytes + budget + _ALLOWANCE
    if draft := setting.planned.draft:
        limit += draft.weight_bytes
    if peak:
        yield ResultRow(
            "Peak memory",
            f"{peak / 1e9:.2f} GB",
            "weights + KV budget + 1 GB",
            f"{limit / 1e9:.2f} GB",
            f"{peak / limit:.2f} as much",
        )


def _turns(setting: EngineBenchContext, recording: RecordedEpisode, limit: int | None) -> list[Json]:
    return list(islice(recording.flat_turns(setting.prompter, setting.plan.window), limit))


def _one_token(messages: list[Json]) -> Json:
    return {"messages": messages, "temperature": 0, "max_tokens": 1}


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _peak_bytes(server: ServerProcess) -> int | None:
    """None except on Linux."""
    status = Path(f"/proc/{server.process.pid}/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 if status.exists() else None
