"""One request to the model and its reply, as the prefetcher follows them."""

import logging
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import replace

from agentspec.core.events import Event, Finish, GuessedCall, PartDelta, PartEnd, PartStart, PassthroughEvent
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import OpaquePart, ToolCall, ToolResult
from agentspec.core.request import Request
from agentspec.core.streamed_text import StreamedText
from agentspec.policies.prefetch.pending_call import CallContext
from agentspec.policies.prefetch.run import GuessOrigin, PrefetchRun
from agentspec.policies.prefetch.tools import AgentTools, same
from agentspec.policies.situation import last_calls, situation_of
from agentspec.policies.validation import calls_fit

log = logging.getLogger(__name__)


class PrefetchTurn:
    def __init__(
        self, run: PrefetchRun, request: Request, toolbox: AgentTools, surroundings: CallContext, asker: Hashable
    ) -> None:
        self.request = request
        self.toolbox = toolbox
        self.situation = situation_of(request.messages)
        self.streaming = request.stream
        self.sources: set[str] = set()
        """Those that are listened to."""
        self.outcome: Future[list[ToolCall] | None] = Future()
        """The calls of the reply, or None if it did not finish."""
        self.outcome.set_running_or_notify_cancel()
        self._run = run
        self._surroundings = surroundings
        self._asker = asker
        self._lock = threading.RLock()
        self._calls: dict[str, ToolCall] = {}
        self._started: list[tuple[str, Json]] = []
        self._open: ToolCall | None = None
        self._arguments = StreamedText()

        results = (part.call_id for one in request.messages for part in one.parts if isinstance(part, ToolResult))
        run.note_request(results, asker)
        # The reply before may have come by a way that is not watched.
        if not all(map(toolbox.is_read, last_calls(request.messages))):
            run.void()

    def offer(self, source: str, call: ToolCall) -> bool:
        """Starts a guess, if it is a valid call of a read that may start early and the rules allow."""
        with self._lock:
            return not self.outcome.done() and self._start(source, call)

    def see(self, event: Event) -> None:
        """Before the agent does."""
        match event:
            case GuessedCall(call):
                self.offer("fork", call)
            case PartStart(part):
                self._open = part if isinstance(part, ToolCall) and not part.freeform else None
                self._arguments = StreamedText()
            case PartDelta(text) if self._open:
                # Chat Completions does not say when a call is complete.
                self._arguments.add(text)
                if self._arguments.is_object:
                    self.called(replace(self._open, arguments=self._arguments.text))
                    self._open = None
            case PartEnd(ToolCall() as call):
                self.called(call)
            case PartEnd(OpaquePart(dispensable=False)) | PassthroughEvent(content=str()):
                self.lose_track()
            case Finish():
                self.end(finished=True)

    def called(self, call: ToolCall) -> None:
        with self._lock:
            self._calls[call.id] = call
            if not self.toolbox.is_read(call):
                self._run.announce_write(call.id, self._asker)
            elif self.streaming:
                self.offer("stream", call)

    def lose_track(self) -> None:
        """The reply holds something that is not understood, and so may be a write."""
        self._run.announce_write(None, self._asker)

    def end(self, *, finished: bool) -> None:
        with self._lock:
            if self.outcome.done():
                return
            calls = list(self._calls.values())
            # Many loops run a batch one call after another.
            for call in calls if finished and len(calls) > 1 else ():
                self._start("stream", call)
            self.outcome.set_result(calls if finished else None)

    def _start(self, source: str, call: ToolCall) -> bool:
        starter = self.toolbox.starters.get(call.qualified_name)
        arguments = object_or_none(call.arguments)
        if source not in self.sources or starter is None or arguments is None:
            return False
        if any(same(one, (call.qualified_name, arguments)) for one in self._started):  # even if it failed
            return False
        try:
            valid = self.toolbox.is_read(call) and calls_fit([call], self.request)
            where = self._surroundings
            prepared = where.context.copy().run(starter, arguments, where.loop is not None) if valid else None
        except Exception:  # from the tool's own validators
            log.debug("A guess at %s was not valid", call.name, exc_info=True)
            return False
        origin = GuessOrigin(source, call.name, self.situation, self.request.span)
        if started := prepared is not None and self._run.start(prepared, origin, self._surroundings):
            self._started.append((call.qualified_name, arguments))
        return started
