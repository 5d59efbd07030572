"""Runs the chosen measures and prints their table."""

import signal
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentspec.adapters.backends.local.loading import LocalLoader
from agentspec.adapters.backends.local.prompt import Prompter
from agentspec.assembly import open_store
from agentspec.bench.engine import serving
from agentspec.bench.engine.client import ask
from agentspec.bench.engine.decoding import Decoder
from agentspec.bench.engine.recordings import read_recordings
from agentspec.bench.engine.setting import Row, Setting
from agentspec.config import Config
from agentspec.engine.hub import fetch_weights, find_checkpoint
from agentspec.engine.plan import make_plan

_QUICK_TURNS = 3


@dataclass(frozen=True, slots=True)
class Options:
    model: str
    draft_model: str | None
    peers: dict[str, str]
    measures: list[str]
    episodes: int | None
    turns: int | None
    quick: bool


def measure_engine(paths: list[Path], options: Options) -> None:
    stems = [path.stem for path in paths]
    files = {path.stem if stems.count(path.stem) == 1 else str(path): read_recordings(path) for path in paths}
    checkpoint = find_checkpoint(options.model)
    if options.draft_model:
        find_checkpoint(options.draft_model)
    plan, rows = make_plan(checkpoint), list[Row]()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that gigabytes of scratch files are deleted
    with tempfile.TemporaryDirectory() as scratch:
        episodes = options.episodes or (1 if options.quick else 2)
        turns = options.turns or (_QUICK_TURNS if options.quick else None)
        setting = Setting(
            plan,
            Prompter(checkpoint),
            files,
            episodes,
            turns,
            options.peers,
            options.draft_model,
            options.quick,
            Path(scratch),
        )
        for url in options.peers.values():
            # Shows a wrong URL at once, and has a peer that loads on demand do so untimed.
            ask(url, setting.model, {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2})
        fetch_weights(checkpoint)
        try:
            for row in _measured(setting, options.measures):
                Console(stderr=True).print(Text(" | ".join(row), "dim"), soft_wrap=True)
                rows.append(row)
        finally:
            if rows:
                drafts = f", with {options.draft_model} drafting" if options.draft_model else ""
                _print(f"{checkpoint.name}, {plan.precision} on {plan.device}{drafts}", rows)


def _measured(setting: Setting, names: list[str]) -> Iterator[Row]:
    config = Config(state_dir=str(setting.new_folder()))
    store = open_store(config)
    measures: dict[str, Callable[[], Iterator[Row]]] = {
        "episodes": lambda: serving.race(setting),
        "late-turn": lambda: serving.late_turn(setting, loader),
        "follow": lambda: Decoder(setting, loader).following(),
        "prose": lambda: Decoder(setting, loader).prose(),
        "hostile": lambda: Decoder(setting, loader).hostile(),
        "agents": lambda: serving.agents(setting),
        "restart": lambda: serving.restart(setting),
        "step": lambda: Decoder(setting, loader).one_step(),
        "memory": lambda: serving.memory(setting),
    }
    for name in names:
        # A loader counts the memory of all that it has loaded as taken.
        loader = LocalLoader(config, store)
        yield from measures[name]()


def _print(title: str, rows: list[Row]) -> None:
    table = Table("Measure", "agentspec", "Against", "Which took", "Ratio", title=Text(title))
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)
