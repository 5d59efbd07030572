"""What the measures share."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from agentspec.adapters.backends.local.planning import LocalModelPlan
from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.bench.engine.recordings import RecordedEpisode
from agentspec.bench.processes import ServerProcess, started
from agentspec.engine.plan import LoadPlan


@dataclass(frozen=True, slots=True)
class EngineBenchContext:
    planned: LocalModelPlan
    files: dict[str, list[RecordedEpisode]]
    """One trial of each task."""
    episodes: int
    turns: int | None
    peers: dict[str, str]
    quick: bool
    scratch: Path

    @property
    def plan(self) -> LoadPlan:
        return self.planned.plan

    @property
    def prompter(self) -> PromptBuilder:
        return self.planned.prompter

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
    def server(self, folder: Path | None = None, top: str = "", entry: str = "") -> Iterator[ServerProcess]:
        """`agentspec serve`, with empty state unless the folder has some. `top` and `entry` are lines of its config."""
        if folder is None:
            with tempfile.TemporaryDirectory(dir=self.scratch) as own, self.server(Path(own), top, entry) as server:
                yield server
            return
        model = _quoted(self.model)
        config = f'state_dir = "state"\ndefault = "m"\n{top}\n[models.m]\nkind = "local"\nmodel = {model}\n{entry}\n'
        if draft := self.planned.draft:
            config += f"draft_model = {_quoted(draft.checkpoint.name)}\n"
        (folder / "agentspec.toml").write_text(config, encoding="utf-8")
        with started("agentspec", [sys.executable, "-m", "agentspec", "serve", "--port", "{port}"], folder) as server:
            yield server


def _from_anywhere(model: str) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def _quoted(model: str) -> str:
    return json.dumps(_from_anywhere(model), ensure_ascii=False)
