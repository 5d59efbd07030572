"""What a row is, and its results as they are saved: one JSON file a row."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from agentspec.core.errors import SetupError
from tests.tasks.task import Task

Json = dict[str, Any]

LEVELS = {
    "off": "Everything off",
    "cache": "+ prefix cache",
    "drafting": "+ drafting",
    "prefetch": "+ prefetch",
    "fork": "+ fork: all lossless levels",
    "review": "+ review: all levels",
}
"""The rows' names and titles. Each row has the levels of those before it."""


@dataclass(frozen=True, order=True)
class Variant:
    """What the rows of one table have in common."""

    model: str
    thinking_tokens: int
    tool_seconds: float


@dataclass(frozen=True)
class Row:
    name: str
    variant: Variant
    weak: str | None = None
    """The model that drafts, if the row has review."""
    threads: int | None = None

    @property
    def rank(self) -> int:
        return list(LEVELS).index(self.name)

    def has(self, level: str) -> bool:
        return list(LEVELS).index(level) <= self.rank

    @property
    def is_lossless(self) -> bool:
        return not self.has("review")

    @property
    def file_name(self) -> str:
        model = Path(self.variant.model).name
        return f"{model}-thinking-{self.variant.thinking_tokens}-tools-{self.variant.tool_seconds:g}s-{self.name}.json"


@dataclass
class Results:
    row: Row
    tasks: list[Json] = field(default_factory=list)
    starts: list[Json] = field(default_factory=list)
    """For each start of the proxy that finished a task: its ledger, and what its governors had turned off."""

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_text())
            row = Row(**saved["row"] | {"variant": Variant(**saved["row"]["variant"])})
            return cls(row, saved["tasks"], saved["starts"])
        except (ValueError, KeyError, TypeError) as error:
            raise SetupError(f"{path} is not a row of this benchmark ({error!r}). Move it elsewhere.") from None

    @classmethod
    def resumed(cls, folder: Path, row: Row, tasks: list[Task]) -> Self:
        """What is saved of a row so far, provided that it was run on the same settings and tasks."""
        path = folder / row.file_name
        if not path.exists():
            return cls(row)
        results = cls.load(path)
        same_tasks = all(one == digest_of(task) for one, task in zip(results.digests, tasks, strict=False))
        if results.row != row or not same_tasks:
            raise SetupError(f"{path} was run with other tasks or settings. Delete it, or give another --results.")
        return results

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(task["digest"] for task in self.tasks)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / self.row.file_name
        part = path.with_suffix(".part")
        part.write_text(json.dumps(asdict(self), indent=1))
        part.replace(path)


def digest_of(task: Task) -> str:
    """Tells a task from any other, down to its files and its right answer."""
    described = json.dumps([task.system, asdict(task)], default=sorted)
    return hashlib.sha256(described.encode()).hexdigest()[:16]
