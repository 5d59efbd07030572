"""`agentspec bench review`: episodes through a real proxy, under step review and without, on simulated models."""

import asyncio
import json
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from rich.console import Console
from rich.table import Table

from agentspec.bench.episodes import Episode, EpisodeStep, action_of, read_episodes, read_heavy_episodes
from agentspec.bench.processes import started
from agentspec.bench.simulation import PROFILES, SimulatedRequest, SimulatedUpstream, answering
from agentspec.core.errors import SetupError
from agentspec.core.jsontext import Json, dumps, loads


@dataclass(frozen=True, slots=True)
class ReviewBenchOptions:
    agreements: list[float]
    verdict_tokens: int
    optimize: str
    at_once: int


@dataclass(slots=True)
class EpisodeResult:
    """Of one episode."""

    asks: list[SimulatedRequest]
    seconds: float = 0
    drafts_used: int = 0
    wrong_reads: int = 0
    unreviewed: int = 0
    """Writes and answers that the strong model had not passed."""

    @property
    def cost(self) -> float:
        return sum(ask.cost for ask in self.asks)


def measure_review(path: Path | None, sweep: ReviewBenchOptions) -> None:
    episodes = read_episodes(path) if path else read_heavy_episodes()
    steps = [episode.is_read(step) for episode in episodes for step in episode.steps]
    print("Replaying on the strong model alone", file=sys.stderr)
    alone = asyncio.run(_run(episodes, "strong", 0, sweep))
    table = Table(
        *("agreement", "speed", "cost", "settled\nspeed", "settled\ncost"),
        *("drafts\nused", "wrong\nreads", "unreviewed\nwrites"),
        title=f"Simulated: {len(episodes)} episodes, {len(steps)} steps, {sum(steps) / len(steps):.0%} of them reads",
    )
    unreviewed = 0
    half = len(episodes) // 2
    for agreement in sweep.agreements:
        print(f"Replaying at an agreement of {agreement:g}", file=sys.stderr)
        outcomes = asyncio.run(_run(episodes, "review", agreement, sweep))
        unreviewed += (leaked := sum(one.unreviewed for one in outcomes))
        used = sum(one.drafts_used for one in outcomes) / sum(len(one.asks) for one in outcomes)
        ratios = [*_against(outcomes, alone), *_against(outcomes[half:], alone[half:])]
        table.add_row(
            f"{agreement:g}", *ratios, f"{used:.0%}", str(sum(one.wrong_reads for one in outcomes)), str(leaked)
        )
    console = Console(highlight=False)
    console.print(table)
    console.print(
        f"Against the strong model alone, which took {sum(one.seconds for one in alone):,.0f} s. A verdict is "
        f'{sweep.verdict_tokens} tokens. Cost includes sampled checks. "Settled" is the later half of the episodes.'
    )
    if unreviewed:
        raise SetupError(f"{unreviewed} writes or answers reached the agent without a review.")


def _against(outcomes: list[EpisodeResult], alone: list[EpisodeResult]) -> tuple[str, str]:
    speed = sum(one.seconds for one in alone) / sum(one.seconds for one in outcomes)
    return f"{speed:.2f}x", f"{sum(one.cost for one in outcomes) / sum(one.cost for one in alone) - 1:+.1%}"


async def _run(episodes: list[Episode], model: str, agreement: float, sweep: ReviewBenchOptions) -> list[EpisodeResult]:
    """With a new proxy, and nothing cached or learned."""
    simulation = SimulatedUpstream(episodes, agreement, sweep.verdict_tokens)
    places = asyncio.Semaphore(sweep.at_once)
    async with (
        answering(simulation.answer) as upstream,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        with tempfile.TemporaryDirectory() as name:
            _write_config(Path(name), upstream, episodes, sweep.optimize)
            with started(
                "agentspec", [sys.executable, "-m", "agentspec", "serve", "--port", "{port}"], Path(name)
            ) as proxy:
                agent = _ReviewBenchAgent(http, f"http://127.0.0.1:{proxy.port}/v1/chat/completions", model, simulation)

                async def play(number: int, episode: Episode) -> EpisodeResult:
                    # Not all in the same instant, which would measure the queue.
                    await asyncio.sleep(min(number, sweep.at_once) * 0.05)
                    async with places:
                        return await agent.play(episode, random.Random(number))

                return await asyncio.gather(*(play(*numbered) for numbered in enumerate(episodes)))


def _write_config(folder: Path, upstream: str, episodes: list[Episode], optimize: str) -> None:
    lines = ['state_dir = "state"']
    for name, profile in PROFILES.items():
        price = ", ".join(f"{kind} = {rate}" for kind, rate in profile.price.model_dump(exclude_none=True).items())
        lines += [
            f"[models.{name}]",
            'kind = "openai"',
            f'model = "{name}"',
            f'base_url = "{upstream}"',
            f"price = {{{price}}}",
        ]
    reads = json.dumps(sorted({name for episode in episodes for name in episode.read_only}), ensure_ascii=False)
    lines += ["[models.review]", 'kind = "review"', 'weak = "weak"', 'strong = "strong"', f"read_only = {reads}"]
    (folder / "agentspec.toml").write_text("\n".join([*lines, f'optimize = "{optimize}"']), encoding="utf-8")


@dataclass(frozen=True, slots=True)
class _ReviewBenchAgent:
    http: aiohttp.ClientSession
    url: str
    model: str
    simulation: SimulatedUpstream

    async def play(self, episode: Episode, dice: random.Random) -> EpisodeResult:
        outcome = EpisodeResult([])
        history = list(episode.opening)
        for right in episode.steps:
            while True:
                outcome.asks.append(ask := SimulatedRequest(episode, right, dice))
                reply, path = await self._timed(ask, history, outcome)
                outcome.drafts_used += path in ("read", "accepted")
                taken = EpisodeStep(reply, [])
                correct = action_of(reply.get("content"), taken.calls) == right.action
                if not episode.is_read(taken):
                    outcome.unreviewed += not (correct and ask.endorsed)
                if correct or not episode.is_read(taken) or ask.drafted is None:
                    history += [reply, *right.following(reply)]
                    break
                # A wrong read costs a step, and it stays in the history with its result.
                outcome.wrong_reads += 1
                history += [reply, *(one for one in ask.drafted.following(reply) if one["role"] == "tool")]
        return outcome

    async def _timed(
        self, ask: SimulatedRequest, history: list[Json], outcome: EpisodeResult
    ) -> tuple[Json, str | None]:
        body = {"model": self.model, "messages": history, "seed": len(self.simulation.asks)}
        self.simulation.asks.append(ask)
        data = dumps(body | ({"tools": ask.episode.tools} if ask.episode.tools else {}))
        began = time.perf_counter()
        async with self.http.post(self.url, data=data) as response:
            answer = await response.read()
        outcome.seconds += time.perf_counter() - began
        if response.status != 200:
            raise SetupError(f"The proxy answered {response.status}: {answer[:300].decode(errors='replace')}")
        return loads(answer)["choices"][0]["message"], response.headers.get("x-agentspec-path")
