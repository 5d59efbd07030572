"""Follows one request to the model and its reply, for the prefetcher."""

import logging
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import replace

from agentspec.core.events import Event, Finish, GuessedCall, PartDelta, PartEnd, PartStart, PassthroughEvent
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import OpaquePart, ToolCall, ToolResult
from agentspec.core.request import Request
from agentspec.core.streamed_text import StreamedJsonBuffer
from agentspec.policies.prefetch.pending_call import ToolCallContext
from agentspec.policies.prefetch.run import PrefetchOrigin, PrefetchRun
from agentspec.policies.prefetch.tools import AgentTools, same
from agentspec.policies.situation import last_calls, situation_of
from agentspec.policies.validation import calls_fit

log = logging.getLogger(__name__)


class PrefetchTurn:
    """Starts the reads that are guessed or streamed during one turn, and announces its writes."""

    def __init__(
        self,
        run: PrefetchRun,
        request: Request,
        agent_tools: AgentTools,
        call_context: ToolCallContext,
        requester: Hashable,
    ) -> None:
        self.request = request
        self.agent_tools = agent_tools
        self.situation = situation_of(request.messages)
        self.streaming = request.stream
        self.sources: set[str] = set()
        """The sources of guesses that are accepted in this turn."""
        self.outcome: Future[list[ToolCall] | None] = Future()
        """The calls of the reply, or None if it did not finish."""
        self.outcome.set_running_or_notify_cancel()
        self._run = run
        self._call_context = call_context
        self._requester = requester
        self._lock = threading.RLock()
        self._calls: dict[str, ToolCall] = {}
        self._started: list[tuple[str, Json]] = []
        self._streaming_call: ToolCall | None = None
        self._arguments = StreamedJsonBuffer()

        results = (
            part.call_id for message in request.messages for part in message.parts if isinstance(part, ToolResult)
        )
        run.note_request(results, requester)
        # The previous reply may have come by a route that is not observed.
        if not all(map(agent_tools.is_read, last_calls(request.messages))):
            run.void()

    def offer(self, source: str, call: ToolCall) -> bool:
        """Start a guess, and return whether it started.

        It must be a valid call of a read that may start early, and the run's rules must allow it.
        """
        with self._lock:
            return not self.outcome.done() and self._start(source, call)

    def see(self, event: Event) -> None:
        """Follow one event of the reply. This must happen before the agent sees the event."""
        match event:
            case GuessedCall(call):
                self.offer("fork", call)
            case PartStart(part):
                self._streaming_call = part if isinstance(part, ToolCall) and not part.freeform else None
                self._arguments = StreamedJsonBuffer()
            case PartDelta(text) if self._streaming_call:
                # Chat Completions does not say when a call is complete.
                self._arguments.add(text)
                if self._arguments.is_object:
                    self.called(replace(self._streaming_call, arguments=self._arguments.text))
                    self._streaming_call = None
            case PartEnd(ToolCall() as call):
                self.called(call)
            case PartEnd(OpaquePart(dispensable=False)) | PassthroughEvent(content=str()):
                self.note_unknown_part()
            case Finish():
                self.end(finished=True)

    def called(self, call: ToolCall) -> None:
        """Record a complete tool call in the reply."""
        with self._lock:
            self._calls[call.id] = call
            if not self.agent_tools.is_read(call):
                self._run.announce_write(call.id, self._requester)
            elif self.streaming:
                self.offer("stream", call)

    def note_unknown_part(self) -> None:
        """Record that the reply holds something that is not understood, and so may be a write."""
        self._run.announce_write(None, self._requester)

    def end(self, *, finished: bool) -> None:
        with self._lock:
            if self.outcome.done():
                return
            calls = list(self._calls.values())
            if finished and len(calls) > 1:
                # Many loops run a batch one call after another.
                for call in calls:
                    self._start("stream", call)
            self.outcome.set_result(calls if finished else None)

    def _start(self, source: str, call: ToolCall) -> bool:
        starter = self.agent_tools.starters.get(call.qualified_name)
        arguments = object_or_none(call.arguments)
        if source not in self.sources or starter is None or arguments is None:
            return False
        if any(same(earlier, (call.qualified_name, arguments)) for earlier in self._started):  # even if it failed
            return False
        try:
            if not (self.agent_tools.is_read(call) and calls_fit([call], self.request)):
                return False
            on_event_loop = self._call_context.loop is not None
            prepared = self._call_context.context.copy().run(starter, arguments, on_event_loop)
        except Exception:  # from the tool's own validators
            log.debug("A guess at %s was not valid", call.name, exc_info=True)
            return False
        origin = PrefetchOrigin(source, call.name, self.situation, self.request.span)
        started = prepared is not None and self._run.start(prepared, origin, self._call_context)
        if started:
            self._started.append((call.qualified_name, arguments))
        return started
