"""What all runs share: the sources of guesses, the estimates of what each is worth, and the books."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Hashable, Iterable
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from typing import Any

from agentspec.config import PrefetchSettings
from agentspec.core.bare import as_if_translated
from agentspec.core.errors import ApiError
from agentspec.core.events import PartEnd
from agentspec.core.messages import ToolCall
from agentspec.core.request import Request
from agentspec.policies.payoff import FEWEST, Governor
from agentspec.policies.prefetch.flight import CallContext
from agentspec.policies.prefetch.patterns import PatternLearner
from agentspec.policies.prefetch.run import PrefetchRun, StartedGuess
from agentspec.policies.prefetch.toolbox import AgentTools
from agentspec.policies.prefetch.turn import PrefetchTurn
from agentspec.policies.prefetch.writes import WriteTracker
from agentspec.policies.work import ModelCall, PricedBackend
from agentspec.state.shared import SharedRecord
from agentspec.state.store import Store
from agentspec.telemetry.ledger import PREFETCH, LedgerKey, SavingsLedger, saving_counts

log = logging.getLogger(__name__)

_WASTE = 0.25
"""What a second of work that nobody uses counts for, against a second of waiting that is saved."""
_LONGEST_WASTE = 5
"""Seconds. A hit saves no more than a model's turn, however slow the tool, so a miss is capped likewise."""
_WEAK_TOKENS = 512
_MAX_TIMED_TOOLS = 1000


class Prefetcher:
    """It lives on one event loop. `new_run` and `begin` may be called from any thread."""

    def __init__(
        self,
        settings: PrefetchSettings,
        store: Store,
        loop: asyncio.AbstractEventLoop,
        weak: PricedBackend | None = None,
    ) -> None:
        self.settings = settings
        self._loop = loop
        self._weak = weak
        self._tool_seconds: dict[str, float] = {}
        self._record = SharedRecord(store, "patterns", "all")
        self._patterns = PatternLearner(self._record)
        self._ledger = SavingsLedger(store)
        measure = "seconds" if settings.governor else None
        self._payoffs: dict[str, Governor] = {}
        for source in (source for source in settings.sources if weak or source != "weak"):
            record = SharedRecord(store, "estimates", f"guesses {source}")
            # Patterns make several guesses a turn, so it takes that many more to have seen a few turns.
            fewest = FEWEST * (max(1, settings.max_in_flight) if source == "patterns" else 1)
            self._payoffs[source] = Governor(f"Guessing by {source}", record, measure, fewest)
        self._tasks: set[asyncio.Task[None]] = set()

    def new_run(self, writes: WriteTracker, *others: WriteTracker) -> PrefetchRun:
        return PrefetchRun(self.settings, writes, lambda *settled: self._post(self._enter, *settled), *others)

    def begin(
        self, run: PrefetchRun, request: Request, toolbox: AgentTools, surroundings: CallContext, asker: Hashable = None
    ) -> PrefetchTurn:
        """The turn must be ended. `asker` stands for the thread or task that will run the reply's calls."""
        turn = PrefetchTurn(run, request, toolbox, surroundings, asker)
        if toolbox.starters and request.tool_choice.mode != "none":
            turn.sources = {name for name, one in self._payoffs.items() if one.outlook(turn.situation) != "losing"}
            self._post(lambda: self._spawn(self._guess(run, turn)))
        return turn

    def seconds_of(self, tools: Iterable[str]) -> dict[str, float | None]:
        """How long each has lately taken. A tool that has not run is taken to be like the others."""
        known = dict(self._tool_seconds)
        usual = sum(known.values()) / len(known) if known else None
        return {tool: known.get(tool, usual) for tool in tools}

    async def flush(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=0.2)
        for close in (self._record.aclose, self._ledger.aclose, *(one.aclose for one in self._payoffs.values())):
            await close()

    def _post(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *arguments, context=Context())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _guess(self, run: PrefetchRun, turn: PrefetchTurn) -> None:
        for refresh in (self._record.refresh, *(one.refresh for one in self._payoffs.values())):
            await refresh()
        asking = None
        forecast = None
        if self._weak and "weak" in turn.sources and not (run.write_outstanding or turn.outcome.done()):
            asking = self._spawn(self._ask_weak(self._weak, turn))
        if "patterns" in self._payoffs:
            forecast = self._patterns.forecast(turn.request, list(turn.toolbox.starters))
            for call in self._patterns.likely_calls(forecast):
                turn.offer("patterns", call)

        def conclude() -> None:
            if asking:
                asking.cancel()
            if forecast and (calls := turn.outcome.result()) is not None:
                self._patterns.learn(forecast, calls)
            self._loop.call_later(self.settings.fresh_seconds, run.sweep)

        # With no further wait, so that the lesson comes before the next turn's forecast.
        if turn.outcome.done():
            conclude()
        else:
            turn.outcome.add_done_callback(lambda _: self._post(conclude))

    async def _ask_weak(self, weak: PricedBackend, turn: PrefetchTurn) -> None:
        began = time.monotonic()
        started = False
        request = replace(as_if_translated(turn.request), stream=True, max_tokens=_WEAK_TOKENS)
        work = ModelCall(weak, "draft", request, turn.request.span, 0)
        try:
            async with work.streamed() as events:
                async for event in events:
                    if isinstance(event, PartEnd) and isinstance(event.part, ToolCall):
                        started |= turn.offer("weak", event.part)
        except ApiError as error:
            log.debug("The weak model made no guess: %r", error.message)
        finally:
            work.outcome = "used" if started else "unused"
            if work.cost:
                self._ledger.add(LedgerKey(PREFETCH, "live", "weak"), saving_counts("cost", -work.cost, 0))
                work.request.span.note(policy=PREFETCH, mode="live", saved_cost=-work.cost)
            work.end_span()
            if not started:
                self._payoffs["weak"].note_turn(turn.situation, {"seconds": _wasted(time.monotonic() - began)})

    def _enter(self, guess: StartedGuess, outcome: str) -> None:
        flight = guess.flight
        origin = guess.origin
        used = outcome == "used"
        ahead = (guess.asked_at or flight.began) - flight.began
        saved = min(flight.seconds, ahead) if used else 0
        self._payoffs[origin.source].note_turn(
            origin.situation, {"seconds": saved if used else _wasted(flight.seconds)}
        )
        if flight.ended and not flight.failed and len(self._tool_seconds) < _MAX_TIMED_TOOLS:
            self._tool_seconds[origin.tool] = (self._tool_seconds.get(origin.tool, flight.seconds) + flight.seconds) / 2
        counts: dict[str, float] = {"turns": 1, "judged": 1, "agreed": int(used)}
        if not used:
            counts["unused_seconds"] = flight.seconds
        if guess.asked_at:  # joining a guess that then fails loses time
            saved = saved if used else min(0, ahead - flight.seconds)
            counts |= saving_counts("seconds", saved, flight.seconds)
        self._ledger.add(LedgerKey(PREFETCH, "live", origin.source, origin.tool), counts)
        span = origin.span.child("guess", origin.tool, began=time.time() - (time.monotonic() - flight.began))
        span.note(policy=PREFETCH, mode="live", source=origin.source, outcome=outcome, saved_seconds=saved)
        span.end(span.began + flight.seconds)


def _wasted(seconds: float) -> float:
    return -_WASTE * min(seconds, _LONGEST_WASTE)
