"""Runs an engine on a thread of its own."""

import logging
import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from agentspec.engine.engine import Engine, StepFailure, StepOutput
from agentspec.engine.idle import GRACE_SECONDS
from agentspec.engine.sequence import Sequence

log = logging.getLogger(__name__)

Listener = Callable[[StepOutput | StepFailure], object]

_SWITCH_SECONDS = 0.0001
"""The longest wait for the interpreter lock while another thread runs Python.

A step gives the lock up dozens of times, in numpy and the kernels. Python's default would let each cost it 5 ms.
"""


class EngineThread:
    """Steps an engine, and reports each sequence's results to its listener.

    Its methods may be called from any thread. Listeners are called on the engine's.
    """

    def __init__(self, engine: Engine) -> None:
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        self.engine = engine
        self._listeners: dict[Sequence, Listener] = {}
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="agentspec-engine", daemon=True)
        self._thread.start()

    def add(self, sequence: Sequence, listener: Listener) -> None:
        self._commands.put(lambda: self._add(sequence, listener))

    def expect(self, sequence: Sequence) -> None:
        """Have an expected prompt computed in idle time, until it is cancelled."""
        self._commands.put(lambda: self.engine.idle_work.add(sequence))

    def cancel(self, sequence: Sequence) -> None:
        self._commands.put(lambda: self._cancel(sequence))

    def stop(self) -> None:
        """Wait for the step in progress, and close the engine."""
        self._commands.put(None)
        self._thread.join()
        self.engine.close()

    def _run(self) -> None:
        while True:
            try:
                if not self.engine.idle and self._commands.empty():
                    for result in self.engine.step():
                        self._report(result)
                    continue
                command = self._next_command()
                if command is None:
                    return
                command()
            except Exception as error:
                # The bookkeeping itself failed, so none of it can be trusted.
                log.exception("The local engine failed, and starts afresh")
                self.engine.reset()
                for sequence in list(self._listeners):
                    self._report(StepFailure(sequence, error))

    def _next_command(self) -> Callable[[], None] | None:
        """Wait for a command, and do idle work meanwhile."""
        pause = GRACE_SECONDS
        while self.engine.idle and self.engine.idle_work.has_work:
            try:
                return self._commands.get(timeout=pause)
            except Empty:
                pause = 0
            self.engine.idle_work.step()
        return self._commands.get()

    def _add(self, sequence: Sequence, listener: Listener) -> None:
        self._listeners[sequence] = listener
        try:
            self.engine.add(sequence)
        except ValueError as error:
            self._report(StepFailure(sequence, error))

    def _cancel(self, sequence: Sequence) -> None:
        self._listeners.pop(sequence, None)
        self.engine.cancel(sequence)

    def _report(self, result: StepOutput | StepFailure) -> None:
        try:
            self._listeners[result.sequence](result)
            finished = isinstance(result, StepFailure) or result.ending is not None
        except RuntimeError:  # the listener's event loop has closed
            finished = True
        if finished:
            self._cancel(result.sequence)
