"""`agentspec bench router`: the cascade's router beside random routing, on two models' recorded answers."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pvariance

from rich.console import Console
from rich.table import Table

from agentspec.adapters.wire.fields import JsonFieldReader
from agentspec.bench.lines import read_lines
from agentspec.bench.simulation import PROFILES
from agentspec.config import CascadeSettings
from agentspec.core.estimate import estimate_text
from agentspec.core.events import Usage
from agentspec.core.messages import Message, Text
from agentspec.policies.cascade.router import CascadeRouter
from agentspec.telemetry.prices import cost_at

_SKIP_CHARS = (0, 100, 150, 200, 250, 300, 400, 1500)


@dataclass(frozen=True, slots=True)
class RecordedAnswer:
    correct: bool
    cost: float


@dataclass(frozen=True, slots=True)
class WeakStrongAnswerPair:
    prompt: str
    weak: RecordedAnswer
    strong: RecordedAnswer


def measure_router(path: Path) -> None:
    pairs = read_lines(path, _read_pair)
    table = Table(
        *("skip_chars", "skipped", "cost", "accuracy", "random, at that cost"),
        title=f"Recorded answers to {len(pairs)} prompts",
    )
    for chars in _SKIP_CHARS:
        router = CascadeRouter(CascadeSettings(weak="weak", strong="strong", skip=True, skip_chars=chars))
        skips = [router.route([Message("user", (Text(pair.prompt),))]) == "skip" for pair in pairs]
        table.add_row(str(chars), *_compare_with_random(pairs, skips))
    table.add_row("weak alone", *_compare_with_random(pairs, [True] * len(pairs)))
    console = Console(highlight=False)
    console.print(table)
    console.print(
        "No verdicts were recorded, so a prompt that is not skipped gets the strong model's answer at its price. "
        "Cost is a share of the strong model's alone, with a weak model 10 times cheaper. 95% of random "
        "routings fall within the margin."
    )


def _read_pair(line: JsonFieldReader) -> WeakStrongAnswerPair:
    prompt = line.text("prompt")

    def answer(model: str) -> RecordedAnswer:
        usage = Usage(estimate_text(prompt) + 1, estimate_text(line.text(model, "")))
        return RecordedAnswer(line.need(f"{model}_correct", bool), cost_at(PROFILES[model].price, usage))

    return WeakStrongAnswerPair(prompt, answer("weak"), answer("strong"))


def _compare_with_random(pairs: list[WeakStrongAnswerPair], skips: list[bool]) -> list[str]:
    """Return a row's figures, with those of random routing.

    Random routing is given the same cost, not the same share: short prompts are also the cheap ones.
    """
    chosen = [pair.weak if skip else pair.strong for pair, skip in zip(pairs, skips, strict=True)]
    cost = fmean(answer.cost for answer in chosen)
    full_cost = fmean(pair.strong.cost for pair in pairs)
    share = min(1, max(0, (full_cost - cost) / (full_cost - fmean(pair.weak.cost for pair in pairs))))
    changes = [pair.weak.correct - pair.strong.correct for pair in pairs]
    by_chance = fmean(pair.strong.correct for pair in pairs) + share * fmean(changes)
    margin = 1.96 * math.sqrt(share * (1 - share) * pvariance(changes) / max(1, len(pairs) - 1))
    accuracy = fmean(answer.correct for answer in chosen)
    return [
        f"{fmean(skips):.0%}",
        f"{cost / full_cost:.0%}",
        f"{accuracy:.1%}",
        f"{by_chance:.1%} ± {margin * 100:.1f}",
    ]
