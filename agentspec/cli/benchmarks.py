"""The commands under `agentspec bench`."""

import argparse
import re
from pathlib import Path
from typing import Any

from agentspec.cli.arguments import (
    add_command,
    add_weak_strong_flags,
    confirm,
    count,
    multiple,
    read_weak_strong_flags,
    share,
    speed,
)
from agentspec.core.errors import SetupError

_ENGINE_MEASURES = [
    "episodes",
    "cold",
    "late-turn",
    "follow",
    "prose",
    "hostile",
    "host",
    "agents",
    "idle",
    "restart",
    "step",
    "memory",
]
_PRECISION_MEASURES = ["int4-step", "perplexity", "calls"]
"""These load the model in further precisions, so they run only when they are asked for."""


def with_benchmark_named(words: list[str]) -> list[str]:
    """Expand the short form `agentspec bench FILE` to `agentspec bench replay FILE`."""
    commands = argparse.ArgumentParser().add_subparsers()
    add_benchmarks(commands)
    unnamed = words[:1] == ["bench"] and len(words) > 1 and words[1] not in (*commands.choices, "-h", "--help")
    is_file = unnamed and (Path(words[1]).exists() or not words[1].isalpha())
    return ["bench", "replay", *words[1:]] if is_file else words


def add_benchmarks(benchmarks: Any) -> None:
    replay = add_command(benchmarks, "replay", _bench_replay, "try a config on your own episodes (the default)")
    replay.add_argument("file", type=Path, metavar="EPISODES", help="as `serve --record` writes them")
    replay.add_argument("--config", type=Path, help="the config to try (default: agentspec.toml)")
    replay.add_argument(
        "--model", metavar="ENTRY", help="the entry to try (default: the one that each episode asks for)"
    )
    replay.add_argument(
        "--against", metavar="ENTRY", help="the entry to compare with (default: its strong model alone)"
    )
    replay.add_argument("--episodes", type=count, help="evenly spaced (default: all)")
    replay.add_argument("--turns", type=count, help="of each episode (default: all)")
    replay.add_argument(
        "--output", type=Path, metavar="NAME", help="write NAME.json and NAME.svg (default: bench-TIME)"
    )
    replay.add_argument("--yes", action="store_true", help="call paid upstreams without asking")
    add_weak_strong_flags(replay)

    engine = add_command(benchmarks, "engine", _bench_engine, "the local engine's speed, beside other servers")
    engine.add_argument("files", type=Path, nargs="+", metavar="EPISODES", help="JSON lines of messages and tools")
    engine.add_argument("--model", required=True, help="a Hugging Face id, a folder or a GGUF")
    engine.add_argument("--draft-model", metavar="MODEL", help="a smaller one, as the setting draft_model")
    engine.add_argument(
        "--peer", type=_peer, action="append", default=[], metavar="NAME=URL", help="a fresh server of the same model"
    )
    engine.add_argument(
        "--only",
        nargs="+",
        choices=[*_ENGINE_MEASURES, *_PRECISION_MEASURES],
        default=_ENGINE_MEASURES,
        metavar="MEASURE",
        help="of %(choices)s",
    )
    engine.add_argument(
        "--precision", choices=["int4", "int8", "float32", "bfloat16", "float16"], help="as the setting precision"
    )
    engine.add_argument("--calls", type=Path, metavar="CASES", help="JSON lines of cases; adds the measure calls")
    engine.add_argument("--cases", type=count, default=400, help="of those, evenly spaced (default: %(default)s)")
    engine.add_argument("--episodes", type=count, help="from each file (default: 2)")
    engine.add_argument("--turns", type=count, help="of each episode (default: all that fit the context window)")
    engine.add_argument("--quick", action="store_true", help="1 episode, 3 turns, and a quarter of the tokens")

    gpu = add_command(benchmarks, "gpu", _bench_gpu, "the engine on an NVIDIA card, beside transformers' generate")
    gpu.add_argument("files", type=Path, nargs="*", metavar="EPISODES", help="JSON lines of messages and tools")
    gpu.add_argument("--model", help="a Hugging Face id, a folder or a GGUF (default: random weights of 8B shape)")
    gpu.add_argument("--precision", choices=["auto", "int4"], default="auto", help="of the weights (default: 16 bits)")
    gpu.add_argument("--episodes", type=count, default=2, help="from each file (default: %(default)s)")
    gpu.add_argument("--turns", type=count, default=10, help="of each episode (default: %(default)s)")

    overhead = add_command(
        benchmarks, "overhead", _bench_overhead, "the latency, start-up time and memory that the proxy adds"
    )
    overhead.add_argument("--litellm", metavar="PROGRAM", help="LiteLLM's command, to measure beside it")
    overhead.add_argument("--rounds", type=count, default=200, help="requests for each figure; a quarter for streams")

    review = add_command(
        benchmarks, "review", _bench_review, "replay episodes or sessions under step review, with simulated models"
    )
    source = review.add_mutually_exclusive_group()
    source.add_argument(
        "episodes", nargs="?", type=Path, help="JSON lines (default: a made-up agent that mostly reads)"
    )
    source.add_argument(
        "--sessions", type=Path, metavar="FILE", help="JSON lines of recorded times and tokens, for a virtual clock"
    )
    review.add_argument(
        "--config", type=Path, metavar="FILE", help="its rules find the reads (default: agentspec.toml, or the presets)"
    )
    review.add_argument("--agreement", type=share, nargs="+", default=[0, 0.25, 0.5, 0.75, 0.9, 1], metavar="SHARE")
    review.add_argument("--verdict-tokens", type=count, help="a verdict's length (default: 30, or 10 for sessions)")
    review.add_argument("--optimize", choices=("latency", "cost"), default="latency")
    review.add_argument("--at-once", type=count, help="episodes in progress (default: 34)")
    review.add_argument(
        "--drafter-speed", type=speed, metavar="TIMES", help="for sessions, beside the strong model's (default: 1.8)"
    )
    review.add_argument("--drafter-price", type=multiple, metavar="SHARE", help="likewise (default: 0.2)")
    review.add_argument("--json", action="store_true", help="for sessions, print a line of JSON for each agreement")

    router = add_command(benchmarks, "router", _bench_router, "the cascade's router beside random routing")
    router.add_argument("pairs", type=Path, help="JSON lines of prompts, with two models' recorded answers")

    calls = add_command(
        benchmarks, "calls", _bench_calls, "tool-call accuracy under step review, with two local models"
    )
    calls.add_argument("cases", type=Path, help="JSON lines of tools, messages and accepted calls")
    calls.add_argument("--weak", metavar="MODEL", required=True, help="a Hugging Face id, a folder or a GGUF")
    calls.add_argument("--strong", metavar="MODEL", required=True, help="likewise")
    calls.add_argument("--count", type=count, default=100, help="cases, evenly spaced (default: %(default)s)")

    prefetch = add_command(benchmarks, "prefetch", _bench_prefetch, "replay episodes through the decorator")
    prefetch.add_argument("episodes", type=Path, help="JSON lines, each with its tools and which are read_only")
    prefetch.add_argument("--ignore", nargs="+", default=[], metavar="TOOL", help="reads that are not look-ups")
    prefetch.add_argument("--turn-ms", type=count, default=200, help="for a turn or a tool (default: %(default)s)")
    prefetch.add_argument("--at-once", type=count, default=4, help="episodes in progress (default: %(default)s)")
    ahead = prefetch.add_argument_group("run-ahead against prefetch alone")
    ahead.add_argument("--run-ahead", type=count, metavar="N", help="compare with model calls running up to N ahead")
    ahead.add_argument("--tool-ms", type=count, metavar="MS", help="for a tool (default: --turn-ms)")
    ahead.add_argument("--by-length", action="store_true", help="longer replies take longer; --turn-ms is the mean")

    fork = add_command(benchmarks, "fork", _bench_fork, "hit rates and wall time of the fork, on a local model")
    fork.add_argument("cases", type=Path, help="JSON lines of tools and messages")
    fork.add_argument("--model", required=True, help="a Hugging Face id, a folder or a GGUF")
    fork.add_argument("--count", type=count, default=20, help="cases, evenly spaced (default: %(default)s)")
    fork.add_argument("--tool-ms", type=count, default=3000, help="how long a tool takes (default: %(default)s)")
    fork.add_argument("--no-reasoning", action="store_true", help="do not prompt the model to reason first")


def _peer(text: str) -> tuple[str, str]:
    found = re.fullmatch(r"(?:([^=/]+)=)?(https?://([^/\s]+)\S*)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not like llama.cpp=http://127.0.0.1:8080/v1")
    return found[1] or found[3], found[2]


def _bench_replay(arguments: argparse.Namespace) -> None:
    from agentspec.bench.traffic.run import ReplayOptions, replay_traffic
    from agentspec.config.command_line import DEFAULT_FILE, config_for

    pair = read_weak_strong_flags(arguments)
    if not (pair or arguments.config or DEFAULT_FILE.exists()):
        raise SetupError("There is no agentspec.toml here. Pass --config FILE, or two models with --weak and --strong.")
    given = {name: getattr(arguments, name) for name in ("model", "against", "episodes", "turns", "output")}
    replay_traffic(
        arguments.file,
        config_for(None, arguments.config, pair),
        ReplayOptions(**given, confirm=lambda question: arguments.yes or confirm(question)),
    )


def _bench_engine(arguments: argparse.Namespace) -> None:
    from agentspec.assembly import check_local_extra

    check_local_extra()
    from agentspec.bench.engine.run import EngineBenchOptions, measure_engine

    peers = dict(arguments.peer)
    if len(peers) < len(arguments.peer):
        raise SetupError("Two peers have the same name.")
    measures = list(arguments.only)
    if "calls" in measures and not arguments.calls:
        raise SetupError("The measure calls needs a file of cases. Name one with --calls.")
    if arguments.calls and "calls" not in measures:
        measures.append("calls")
    options = EngineBenchOptions(
        model=arguments.model,
        draft_model=arguments.draft_model,
        peers=peers,
        measures=measures,
        episodes=arguments.episodes,
        turns=arguments.turns,
        quick=arguments.quick,
        precision=arguments.precision or "auto",
        calls=arguments.calls,
        cases=arguments.cases,
    )
    measure_engine(arguments.files, options)


def _bench_gpu(arguments: argparse.Namespace) -> None:
    from agentspec.assembly import check_local_extra

    check_local_extra()
    from agentspec.bench.engine.gpu import measure_gpu
    from agentspec.bench.engine.recordings import read_files

    files = {
        name: [recording.flat for recording in recordings[: arguments.episodes]]
        for name, recordings in read_files(arguments.files).items()
    }
    measure_gpu(files, arguments.model, arguments.turns, arguments.precision)


def _bench_overhead(arguments: argparse.Namespace) -> None:
    from agentspec.bench.overhead import measure_overhead

    measure_overhead(arguments.litellm, arguments.rounds)


def _bench_review(arguments: argparse.Namespace) -> None:
    if arguments.sessions:
        _bench_sessions(arguments)
        return
    if arguments.json or arguments.drafter_speed or arguments.drafter_price is not None:
        raise SetupError("--drafter-speed, --drafter-price and --json need --sessions FILE.")
    from agentspec.bench.reads import load_read_rules
    from agentspec.bench.review import ReviewBenchOptions, measure_review

    verdict_tokens = arguments.verdict_tokens or 30
    reads = load_read_rules(arguments.config)
    at_once = arguments.at_once or 34
    options = ReviewBenchOptions(arguments.agreement, verdict_tokens, arguments.optimize, at_once, reads)
    measure_review(arguments.episodes, options)


def _bench_sessions(arguments: argparse.Namespace) -> None:
    if arguments.at_once:
        raise SetupError("--at-once is for episodes. Sessions are replayed one after another.")
    if arguments.config:
        raise SetupError("--config is for episodes. Each turn of a session says whether it is a read.")
    from agentspec.bench.sessions.models import SimulatedDrafter
    from agentspec.bench.sessions.replay import SessionReplayOptions
    from agentspec.bench.sessions.run import measure_sessions

    price = 0.2 if arguments.drafter_price is None else arguments.drafter_price
    settings = {"optimize": arguments.optimize}
    runs = []
    for agreement in arguments.agreement:
        drafter = SimulatedDrafter(agreement, arguments.drafter_speed or 1.8, price)
        runs.append(SessionReplayOptions(drafter, settings, verdict_tokens=arguments.verdict_tokens or 10))
    measure_sessions(arguments.sessions, runs, as_json=arguments.json)


def _bench_router(arguments: argparse.Namespace) -> None:
    from agentspec.bench.routing import measure_router

    measure_router(arguments.pairs)


def _bench_calls(arguments: argparse.Namespace) -> None:
    from agentspec.bench.calls import measure_calls

    measure_calls(arguments.cases, arguments.weak, arguments.strong, arguments.count)


def _bench_prefetch(arguments: argparse.Namespace) -> None:
    from agentspec.bench.prefetch import measure_prefetch
    from agentspec.bench.run_ahead import RunAheadBenchmark, measure_run_ahead

    turn_seconds = arguments.turn_ms / 1000
    if arguments.run_ahead is None:
        if arguments.tool_ms or arguments.by_length:
            raise SetupError("--tool-ms and --by-length go with --run-ahead.")
        measure_prefetch(arguments.episodes, arguments.ignore, turn_seconds, arguments.at_once)
        return
    tool_seconds = (arguments.tool_ms or arguments.turn_ms) / 1000
    benchmark = RunAheadBenchmark(arguments.ignore, turn_seconds, tool_seconds, arguments.by_length, arguments.at_once)
    measure_run_ahead(arguments.episodes, benchmark, arguments.run_ahead)


def _bench_fork(arguments: argparse.Namespace) -> None:
    from agentspec.bench.fork import measure_fork

    seconds = arguments.tool_ms / 1000
    measure_fork(arguments.cases, arguments.model, arguments.count, seconds, reasoning=not arguments.no_reasoning)
