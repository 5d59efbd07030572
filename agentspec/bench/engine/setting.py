"""What the measures share."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agentspec.adapters.backends.local.prompt import Prompter
from agentspec.bench.engine.recordings import Recording
from agentspec.bench.processes import Server, started
from agentspec.engine.plan import Plan


class Row(NamedTuple):
    measure: str
    ours: str
    peer_name: str
    peer: str
    ratio: str


def faster(measure: str, ours: float, peer_name: str, peer: float, notes: tuple[str, str] = ("", "")) -> Row:
    return Row(measure, duration(ours) + notes[0], peer_name, duration(peer) + notes[1], f"{peer / ours:.2f} as fast")


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"


@dataclass(frozen=True, slots=True)
class Setting:
    plan: Plan
    prompter: Prompter
    files: dict[str, list[Recording]]
    """One trial of each task."""
    episodes: int
    turns: int | None
    peers: dict[str, str]
    draft_model: str | None
    quick: bool
    scratch: Path

    @property
    def model(self) -> str:
        return _from_anywhere(self.plan.checkpoint.name)

    def sized(self, full: int) -> int:
        return full // 4 if self.quick else full

    def text(self, tokens: int) -> list[int]:
        """This many tokens of the recordings, from the last backward, since the other measures take the first."""
        found: list[int] = []
        while len(found) < tokens:
            for recording in (one for recordings in self.files.values() for one in reversed(recordings)):
                if len(found) < tokens:
                    found += self.prompter.vocabulary.encode_within("\n".join(one["content"] for one in recording.flat))
        return found[:tokens]

    def spelled(self, tokens: list[int]) -> str:
        return b"".join(map(self.prompter.vocabulary.visible_spelling, tokens)).decode(errors="ignore")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @contextmanager
    def server(self, folder: Path | None = None, top: str = "", entry: str = "") -> Iterator[Server]:
        """`agentspec serve`, with empty state unless the folder has some. `top` and `entry` are lines of its config."""
        if folder is None:
            with tempfile.TemporaryDirectory(dir=self.scratch) as own, self.server(Path(own), top, entry) as server:
                yield server
            return
        model = _quoted(self.model)
        config = f'state_dir = "state"\ndefault = "m"\n{top}\n[models.m]\nkind = "local"\nmodel = {model}\n{entry}\n'
        if self.draft_model:
            config += f"draft_model = {_quoted(self.draft_model)}\n"
        (folder / "agentspec.toml").write_text(config, encoding="utf-8")
        with started("agentspec", [sys.executable, "-m", "agentspec", "serve", "--port"], folder) as server:
            yield server


def _from_anywhere(model: str) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def _quoted(model: str) -> str:
    return json.dumps(_from_anywhere(model), ensure_ascii=False)
