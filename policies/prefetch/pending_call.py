"""One call that was started on a guess."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any

from agentspec.policies.prefetch.context import ContextSnapshot
from agentspec.policies.prefetch.tools import PreparedCall

_current: ContextVar["PendingCall | None"] = ContextVar("agentspec_flight", default=None)
_threads = threading.Semaphore(128)
"""Guesses that hang outlive their runs."""


class WriteDuringGuessError(Exception):
    """A guess came to something that only a real call may do."""


@dataclass(frozen=True, slots=True)
class CallContext:
    """Where the agent was when it asked the model, and so where a guess runs."""

    context: Context
    loop: asyncio.AbstractEventLoop | None
    snapshot: ContextSnapshot = field(init=False)
    """The context holds the very objects that the agent does, so only this shows what they were."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "snapshot", ContextSnapshot(self.context))

    @property
    def is_unchanged(self) -> bool:
        return self.snapshot.matches(ContextSnapshot(self.context))

    @classmethod
    def here(cls) -> "CallContext":
        return cls(copy_context(), _running_loop())


class PendingCall:
    def __init__(self, call: PreparedCall, surroundings: CallContext, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` is asked once more at the last moment."""
        self.call = call
        self.result = None
        self.began = time.monotonic()
        self.ended: float | None = None
        self.failed = False
        self._surroundings = surroundings
        self._is_wanted = is_wanted
        self._context = surroundings.context.copy()
        self._landed: Future[None] = Future()
        self._landed.set_running_or_notify_cancel()  # so that a waiter who is cancelled cannot cancel it
        self._task: asyncio.Task[None] | None = None
        self._cancelled = False

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.began

    def launch(self) -> None:
        try:
            if self.call.is_async and self._surroundings.loop:
                self._surroundings.loop.call_soon_threadsafe(self._create_task)
            elif _threads.acquire(blocking=False):
                self._landed.add_done_callback(lambda _: _threads.release())
                # A thread of its own: in a pool it could hold up a real call, or the interpreter's exit.
                threading.Thread(None, self._context.run, "agentspec-guess", [self._run], daemon=True).start()
            else:
                self._land(failed=True)
        except RuntimeError:  # no thread is to be had, or the loop has closed
            self._land(failed=True)

    def cancel(self) -> None:
        """A thread cannot be stopped, and finishes unseen."""
        self._cancelled = True
        if self._task is not None:
            with suppress(RuntimeError):
                here = _running_loop() is self._task.get_loop()
                _ = self._task.cancel() if here else self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def suits(self, caller: CallContext) -> bool:
        """Not if the agent has since moved to another loop, or changed what a context variable holds."""
        if self.call.is_async and caller.loop is not self._surroundings.loop:
            return False
        return self._surroundings.snapshot.matches(caller.snapshot)

    def wait(self, seconds: float) -> bool:
        """Whether it landed. If not, it has failed."""
        try:
            self._landed.result(seconds)
        except TimeoutError:
            self.failed = True
            return False
        return True

    async def await_landing(self) -> None:
        if not self._landed.done():
            await asyncio.wrap_future(self._landed)

    def hand_over(self) -> Any:
        """The result, and whatever the tool has set in context variables."""
        before = self._surroundings.context
        for variable, value in self._context.items():
            if variable is not _current and (variable not in before or before[variable] is not value):
                variable.set(value)
        return self.result

    def _run(self) -> None:
        try:
            self._enter()
            self.result = self.call.invoke()
        except BaseException:
            self.failed = True
        self._land()

    def _create_task(self) -> None:
        self._task = asyncio.get_running_loop().create_task(self._arun(), name="agentspec-guess", context=self._context)
        self._task.add_done_callback(lambda task: self._land(failed=task.cancelled()))

    async def _arun(self) -> None:
        try:
            self._enter()
            self.result = await self.call.invoke()
        except (Exception, SystemExit):
            self.failed = True

    def _enter(self) -> None:
        if self._cancelled or not self._is_wanted() or not self._surroundings.is_unchanged:
            raise WriteDuringGuessError
        _current.set(self)

    def _land(self, *, failed: bool = False) -> None:
        self.failed |= failed or self._cancelled or not self._surroundings.is_unchanged
        self.ended = time.monotonic()
        self._landed.set_result(None)


def on_a_guess() -> bool:
    flight = _current.get()
    return flight is not None and (flight.ended is None or flight.failed)


def refuse_if_guessing(name: str) -> None:
    """The guess fails even if its tool catches the error."""
    if on_a_guess() and (flight := _current.get()):
        flight.failed = True
        raise WriteDuringGuessError(f"{name} is not read-only, so it does not run on a guess.")


def _running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None
