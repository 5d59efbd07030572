"""Sends each recorded turn to both sides, after the recorded history."""

import asyncio
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from agentspec.adapters.wire import chat
from agentspec.assembly import build_catalog, open_store, read_key
from agentspec.bench.episodes import EpisodeStep, read_episodes
from agentspec.bench.lines import evenly_spaced
from agentspec.bench.traffic.results import ReplayedTurn, ReplayOutputFiles, report
from agentspec.bench.traffic.sides import ReplayComparison, SpendEstimate, config_for_replay, likely_spend, matched
from agentspec.config import Config, RemoteModelSettings
from agentspec.core.catalog import ModelCatalog
from agentspec.core.errors import ApiError, SetupError
from agentspec.core.jsontext import Json
from agentspec.core.reply import collect
from agentspec.core.spans import Span
from agentspec.telemetry.report import dollars

_FAILURES_IN_A_ROW = 5
_CHECK_SECONDS = 30
_LOCAL_ROOM = 512
_REMOTE_ROOM = 8192
"""Tokens beyond the recorded reply's length: enough to reason in, while a runaway reply cannot multiply the spend."""


@dataclass(frozen=True, slots=True)
class ReplayOptions:
    model: str | None
    against: str | None
    episodes: int | None
    turns: int | None
    output: Path | None
    agreed: Callable[[str], bool]
    """Asks whether to spend."""


@dataclass(slots=True)
class _TurnCostObserver:
    """Adds up what one turn cost, with the sampled check that may follow it."""

    cost: float | None = 0
    checks: set[Span] = field(default_factory=set)

    def opened(self, span: Span) -> None:
        if span.kind == "audit":
            self.checks.add(span)

    def closed(self, spans: list[Span]) -> None:
        for span in spans:
            span.settle()
            self.checks.discard(span)
            unpriced = span.kind == "chat" and "cost" not in span.facts and "finish" in span.facts
            self.cost = None if unpriced or self.cost is None else self.cost + span.paid


def replay_traffic(path: Path, config: Config, options: ReplayOptions) -> None:
    episodes = read_episodes(path)
    episodes = [
        replace(one, steps=one.steps[: options.turns])
        for one in evenly_spaced(episodes, options.episodes or len(episodes))
    ]
    matches = matched(config, episodes, options.model, options.against)
    config = config_for_replay(config, matches)
    output = ReplayOutputFiles(options.output, path)
    for name, entry in config.models.items():
        if isinstance(entry, RemoteModelSettings):
            read_key(name, entry)  # before asking for consent
            if entry.api_key_from_caller:
                raise SetupError(f"[models.{name}] uses its callers' keys, and a replay has none. Give it api_key_env.")
    turns = sum(len(episode.steps) for episode in episodes)
    print(f"Episodes: {len(episodes):,}. Turns: {turns:,}. No tool is run.", file=sys.stderr)
    _agree_to(likely_spend(config, matches), options.agreed)

    played: list[dict[str, ReplayedTurn]] = []
    usual = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        asyncio.run(_replay(config, matches, turns, played))
    finally:  # what has been paid for is kept
        signal.signal(signal.SIGTERM, usual)
        if played:
            report(played, matches, output, whole=len(played) == turns)
    if all(any(one.error for one in turn.values()) for turn in played):
        raise SetupError("No turn was answered.")


def _agree_to(spend: SpendEstimate, agreed: Callable[[str], bool]) -> None:
    if not spend.hosts:
        return
    known = f"about {dollars(spend.likely)}, or {dollars(spend.uncached)} if nothing is cached"
    unknown = f"{', '.join(map(repr, sorted(spend.unpriced)))}, whose price is not known"
    cost = known if not spend.unpriced else f"{known}, besides {unknown}" if spend.likely else f"unknown, for {unknown}"
    print(
        f"This calls {', '.join(sorted(spend.hosts))}. The likely spend is {cost}. Reasoning is extra.", file=sys.stderr
    )
    if not agreed("Go on?"):
        raise SetupError("Nothing was called. Answer y, or pass --yes; --episodes and --turns make it smaller.")


async def _replay(
    config: Config, matches: list[ReplayComparison], turns: int, played: list[dict[str, ReplayedTurn]]
) -> None:
    console = Console(stderr=True)
    with tempfile.TemporaryDirectory() as folder:
        # A store of its own, so that the proxy's ledger and estimates are neither used nor changed.
        store = open_store(config.model_copy(update={"state_dir": folder}))
        async with aclosing(store), aclosing(build_catalog(config, store)) as catalog:
            with Progress(
                *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True
            ) as bar:
                task = bar.add_task("Replaying", total=turns)
                run = secrets.token_hex(3)
                for number, match in enumerate(matches, 1):
                    players = [_TurnReplayer(catalog, config, match, side, run) for side in match.entries]
                    for step in match.episode.steps:
                        # The sides take turns to go first, so that a slow spell falls on both.
                        order = players[::-1] if len(played) % 2 else players
                        played.append({player.side: await player.play(number, step) for player in order})
                        _stop_if_failing(played)
                        bar.advance(task)
                    if not console.is_terminal:
                        console.print(f"Replayed {len(played)} of {turns} turns", highlight=False)


def _stop_if_failing(played: list[dict[str, ReplayedTurn]]) -> None:
    errors = [next((one.error for one in turn.values() if one.error), None) for turn in played[-_FAILURES_IN_A_ROW:]]
    if len(errors) == _FAILURES_IN_A_ROW and all(errors):
        raise SetupError(f"Stopped after {_FAILURES_IN_A_ROW} failures in a row. The last: {errors[-1]!r}")


class _TurnReplayer:
    def __init__(self, catalog: ModelCatalog, config: Config, match: ReplayComparison, side: str, run: str) -> None:
        self.side = side
        self._match = match
        self._backend = catalog.find(match.entries[side])
        self._history = list(match.episode.opening)
        remote = isinstance(config.model_behind(match.entries[side]), RemoteModelSettings)
        self._room = _REMOTE_ROOM if remote else _LOCAL_ROOM
        self._settings: Json = {} if remote else {"temperature": 0}  # so that both sides write the same
        if remote and len(match.entries) > 1:
            # Or else whichever side went second would find the other's prompt in the provider's cache.
            self._history.insert(0, {"role": "system", "content": f"Run {run}{side[0]}."})

    async def play(self, episode: int, step: EpisodeStep) -> ReplayedTurn:
        till = _TurnCostObserver()
        reply = None
        path = None
        error = None
        cut_off = False
        request = self._match.request(self._history, **self._settings, **step.settings)
        request = replace(request, native=None, caller=self.side, max_tokens=self._room + len(str(step.reply)) // 2)
        reads = dict.fromkeys(self._match.episode.read_only)
        request = replace(request, span=Span(watcher=till), client_reads=reads)
        try:
            answer = await collect(self._backend.stream(request))
            path = answer.finish.path or "direct"
            cut_off = answer.finish.reason == "length"
            reply = _bare(chat.CODEC.reply_writer(request).whole(answer)["choices"][0]["message"])
        except ApiError as failure:
            error = failure.message
        request.span.end()
        deadline = time.monotonic() + _CHECK_SECONDS
        await asyncio.sleep(0.01)  # a sampled check begins once the reply is out
        while till.checks and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        same = reply is not None and EpisodeStep(reply, []).action == step.action
        # Its own copy of the step, which review will know as one that it has seen.
        self._history += [reply, *step.following(reply)] if reply and same else [step.reply, *step.then]
        agrees = same if step.calls else reply is not None and not reply.get("tool_calls")
        return ReplayedTurn(episode, request.span.seconds, till.cost, path, agrees and not cut_off, cut_off, error)


def _bare(message: Json) -> Json:
    return {name: message[name] for name in ("role", "content", "tool_calls") if name in message}
