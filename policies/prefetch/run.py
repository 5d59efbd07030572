"""One caller's guesses, and the rules by which they start and are used. For use from any thread."""

import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar, cast

from agentspec.config import PrefetchSettings
from agentspec.core.outcomes import GuessOutcome
from agentspec.core.spans import Span
from agentspec.policies.prefetch.pending_call import CallContext, PendingCall
from agentspec.policies.prefetch.tools import PreparedCall, ToolInvocation
from agentspec.policies.prefetch.wait_limit import WaitLimit
from agentspec.policies.prefetch.writes import WriteTracker

T = TypeVar("T")

_ANNOUNCED_SECONDS = 600
"""A write whose result never comes back is given up after this long."""


@dataclass(frozen=True, slots=True)
class GuessOrigin:
    source: str
    tool: str
    situation: str
    span: Span = field(default_factory=Span)


@dataclass(slots=True, eq=False)
class StartedGuess:
    flight: PendingCall
    origin: GuessOrigin
    versions: tuple[int, ...]
    asked_at: float | None = None
    """When the real call came."""


Settled = Callable[[StartedGuess, GuessOutcome], None]
"""Told what became of each guess: used, failed, voided, stale or unused."""


class PrefetchRun:
    def __init__(
        self, settings: PrefetchSettings, writes: WriteTracker, settled: Settled, *others: WriteTracker
    ) -> None:
        """`writes` is where its own writes count. Those in `others` void its guesses too."""
        self.writes = writes
        self.closed = False
        self._settings = settings
        self._watched = (writes, *others)
        self._settled = settled
        self._announcing = writes
        self._lock = threading.RLock()
        self._waiting: list[StartedGuess] = []
        self._flights: list[PendingCall] = []
        self._real: list[ToolInvocation] = []
        self._announced: dict[str | None, Hashable] = {}

    def sees_every_call(self) -> None:
        """Its writes count while they run, so one that is only asked for, or awaits approval, holds up no other run."""
        self._announcing = WriteTracker()
        self._watched += (self._announcing,)

    def start(self, call: PreparedCall, origin: GuessOrigin, surroundings: CallContext) -> bool:
        with self._lock:
            self.sweep()
            # Read before looking for running writes, so that one which begins in between is not missed.
            versions = self._versions()
            taken = [*self._real, *(guess.flight.call.invocation for guess in self._waiting)]
            if (
                self.closed
                or self.write_outstanding
                or len(self._flights) >= self._settings.max_in_flight
                or (call.is_async and surroundings.loop is None)
                or any(map(call.invocation.is_same_as, taken))
            ):
                return False
            flight = PendingCall(call, surroundings, lambda: self._versions() == versions)
            self._waiting.append(StartedGuess(flight, origin, versions))
            self._flights.append(flight)
            flight.launch()
            return True

    def read(self, invocation: ToolInvocation, call: Callable[[], T], patience: WaitLimit) -> T:
        """The result of a real call: from a guess if one will do, and otherwise from `call`."""
        with self._asking(invocation) as guess:
            if guess is None:
                return patience.timed(call)
            landed = guess.flight.wait(seconds := patience.seconds(self._settings.fresh_seconds))
            if self._is_good(guess):
                return cast(T, guess.flight.hand_over())
            return patience.timed(call, 0 if landed else seconds)

    async def aread(self, invocation: ToolInvocation, call: Callable[[], Awaitable[T]]) -> T:
        with self._asking(invocation) as guess:
            if guess:
                await guess.flight.await_landing()
                if self._is_good(guess):
                    return cast(T, guess.flight.hand_over())
            return await call()

    @property
    def write_outstanding(self) -> bool:
        return any(writes.outstanding for writes in self._watched)

    def announce_write(self, call_id: str | None, asker: Hashable) -> None:
        """The model has asked for a write, which may run unseen at any time from now. With no id: something unknown."""
        with self._lock:
            if not self.closed:
                self._announced[call_id] = asker
                self._announcing.begin((self, call_id), _ANNOUNCED_SECONDS)
            self.void()

    def note_request(self, answered: Iterable[str], asker: Hashable) -> None:
        """A write is over once its result is sent, or once whoever was to run it asks the model again."""
        with self._lock:
            over = {None, *answered} & self._announced.keys()
            self._end_writes(over | {key for key, one in self._announced.items() if asker is not None and one == asker})
            self.sweep()

    def void(self) -> None:
        self.writes.note()
        self.sweep()

    def sweep(self) -> None:
        """Drops the guesses that can no longer be used."""
        with self._lock:
            for guess in list(self._waiting):
                if (
                    flaw := self._flaw(guess)
                    or self._staleness(guess)
                    or (GuessOutcome.UNUSED if self.closed else None)
                ):
                    self._waiting.remove(guess)
                    guess.flight.cancel()
                    self._settled(guess, flaw)
            self._flights = [flight for flight in self._flights if flight.ended is None]

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._end_writes(list(self._announced))
            self.sweep()

    def _end_writes(self, call_ids: Iterable[str | None]) -> None:
        for call_id in call_ids:
            del self._announced[call_id]
            self._announcing.end((self, call_id))

    @contextmanager
    def _asking(self, invocation: ToolInvocation) -> Iterator[StartedGuess | None]:
        here = CallContext.here()
        with self._lock:
            self.sweep()
            matching = (one for one in self._waiting if one.flight.call.invocation.is_same_as(invocation))
            if guess := next((one for one in matching if one.flight.suits(here)), None):
                self._waiting.remove(guess)
                guess.asked_at = time.monotonic()
            self._real.append(invocation)
        try:
            yield guess
        finally:
            with self._lock:
                self._real.remove(invocation)
            if guess and guess.flight.ended is None:  # the real call was cancelled
                guess.flight.cancel()

    def _is_good(self, guess: StartedGuess) -> bool:
        self._settled(guess, (flaw := self._flaw(guess)) or GuessOutcome.USED)
        return flaw is None

    def _flaw(self, guess: StartedGuess) -> GuessOutcome | None:
        return (
            GuessOutcome.VOIDED
            if guess.versions != self._versions()
            else GuessOutcome.FAILED
            if guess.flight.failed
            else None
        )

    def _staleness(self, guess: StartedGuess) -> GuessOutcome | None:
        return GuessOutcome.STALE if time.monotonic() - guess.flight.began > self._settings.fresh_seconds else None

    def _versions(self) -> tuple[int, ...]:
        return tuple(writes.version for writes in self._watched)
