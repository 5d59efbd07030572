"""The model, the recordings and the options that all engine measures share."""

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
from agentspec.config.models import model_path
from agentspec.engine.plan import ModelLoadPlan


@dataclass(frozen=True, slots=True)
class EngineBenchContext:
    planned: LocalModelPlan
    files: dict[str, list[RecordedEpisode]]
    """The episodes of each file, with one trial of each task."""
    episodes: int
    turns: int | None
    peers: dict[str, str]
    quick: bool
    scratch: Path

    @property
    def plan(self) -> ModelLoadPlan:
        return self.planned.plan

    @property
    def prompt_builder(self) -> PromptBuilder:
        return self.planned.prompt_builder

    @property
    def model(self) -> str:
        return model_path(self.plan.checkpoint.name)

    def scaled(self, full: int) -> int:
        return full // 4 if self.quick else full

    def sample_tokens(self, tokens: int) -> list[int]:
        """Return this many tokens of the recordings.

        They are taken from the last recording backward, since the other measures use the first.
        """
        found: list[int] = []
        recordings = [recording for in_file in self.files.values() for recording in reversed(in_file)]
        while len(found) < tokens:
            for recording in recordings:
                if len(found) < tokens:
                    text = "\n".join(message["content"] for message in recording.flat)
                    found += self.prompt_builder.vocabulary.encode_within(text)
        return found[:tokens]

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.prompt_builder.vocabulary.visible_spelling, tokens)).decode(errors="ignore")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @contextmanager
    def server(self, folder: Path | None = None, top: str = "", entry: str = "") -> Iterator[ServerProcess]:
        """Run `agentspec serve`, with empty state unless the folder has some.

        `top` and `entry` are extra lines for its config.
        """
        if folder is None:
            with tempfile.TemporaryDirectory(dir=self.scratch) as own, self.server(Path(own), top, entry) as server:
                yield server
            return
        model = _quoted(self.model)
        config = f'state_dir = "state"\ndefault = "m"\n{top}\n[models.m]\nkind = "local"\nmodel = {model}\n{entry}\n'
        draft = self.planned.draft
        if draft:
            config += f"draft_model = {_quoted(draft.checkpoint.name)}\n"
        (folder / "agentspec.toml").write_text(config, encoding="utf-8")
        with started("agentspec", [sys.executable, "-m", "agentspec", "serve", "--port", "{port}"], folder) as server:
            yield server


def _quoted(model: str) -> str:
    return json.dumps(model_path(model), ensure_ascii=False)
