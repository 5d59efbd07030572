"""Runs the chosen measures and prints their table."""

import gc
import signal
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.adapters.backends.local.planning import plan_models
from agentspec.bench.calls import read_cases
from agentspec.bench.engine import precision, serving
from agentspec.bench.engine.client import timed_request
from agentspec.bench.engine.context import EngineBenchContext
from agentspec.bench.engine.decoding import DecodeBenchmark
from agentspec.bench.engine.host import measure_host
from agentspec.bench.engine.idle import idle_time
from agentspec.bench.engine.recordings import read_files
from agentspec.bench.engine.rows import BenchResultRow, report
from agentspec.config import Config, LocalModelSettings
from agentspec.config.store import open_store
from agentspec.engine import machine
from agentspec.engine.hub import fetch_weights
from agentspec.engine.plan import ModelLoadPlan, Precision

_QUICK_TURNS = 3


@dataclass(frozen=True, slots=True)
class EngineBenchOptions:
    model: str
    draft_model: str | None
    peers: dict[str, str]
    measures: list[str]
    episodes: int | None
    turns: int | None
    quick: bool
    precision: Precision = "auto"
    calls: Path | None = None
    cases: int = 0


def measure_engine(paths: list[Path], options: EngineBenchOptions) -> None:
    files = read_files(paths)
    cases = read_cases(options.calls, options.cases) if options.calls else []
    settings = LocalModelSettings(model=options.model, draft_model=options.draft_model, precision=options.precision)
    planned = plan_models({"": settings})[""]
    plan = planned.plan
    precision.check_comparable(plan, options.measures)
    if plan.device.type == "cuda":  # some measures hold two engines
        planned = replace(planned, plan=replace(plan, capacity=min(plan.capacity // 3, 4 * plan.window)))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that gigabytes of scratch files are deleted
    with tempfile.TemporaryDirectory() as scratch:
        episodes = options.episodes or (1 if options.quick else 2)
        turns = options.turns or (_QUICK_TURNS if options.quick else None)
        context = EngineBenchContext(
            planned, files, episodes, turns, options.peers, options.quick, Path(scratch), cases
        )
        for url in options.peers.values():
            # Shows a wrong URL at once, and has a peer that loads on demand do so untimed.
            timed_request(url, context.model, {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2})
        fetch_weights(plan.checkpoint)
        drafts = f", with {options.draft_model} drafting" if options.draft_model else ""
        title = f"{options.model}, {plan.precision} on {_hardware_of(plan)}{drafts}"
        report(title, _run_measures(context, options.measures))


def _hardware_of(plan: ModelLoadPlan) -> str:
    if plan.runner != "tuned":
        return str(plan.device)
    from agentspec.engine.kernels.cpu import instruction_sets  # needs the compiled kernels

    return f"{machine.cpu_name()} ({instruction_sets()[0]} kernels, threads: {machine.usable_cores()})"


def _run_measures(context: EngineBenchContext, names: list[str]) -> Iterator[BenchResultRow]:
    config = Config(state_dir=str(context.new_folder()))
    loader = LocalModelLoader(config, open_store(config))
    measures: dict[str, Callable[[], Iterator[BenchResultRow]]] = {
        "episodes": lambda: serving.race(context),
        "cold": lambda: serving.cold_prompt(context),
        "late-turn": lambda: serving.late_turn(context, loader),
        "follow": lambda: DecodeBenchmark(context, loader).following(),
        "prose": lambda: DecodeBenchmark(context, loader).prose(),
        "hostile": lambda: DecodeBenchmark(context, loader).hostile(),
        "host": lambda: measure_host(context, loader),
        "agents": lambda: serving.agents(context),
        "idle": lambda: idle_time(context, loader),
        "restart": lambda: serving.restart(context),
        "step": lambda: DecodeBenchmark(context, loader).one_step(),
        "memory": lambda: serving.memory(context),
        "int4-step": lambda: precision.int4_step(context, loader),
        "perplexity": lambda: precision.perplexity(context, loader),
        "calls": lambda: precision.right_calls(context, loader),
    }
    for name in names:
        yield from measures[name]()
        gc.collect()
