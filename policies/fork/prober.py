"""Decides when to probe one reply, and which of the probes' calls to pass on to the client."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from agentspec.config import ForkSettings
from agentspec.core.backend import Backend
from agentspec.core.errors import ApiError
from agentspec.core.estimate import estimate_text
from agentspec.core.events import Event, Finish, GuessedCall, Logprobs, PartDelta, PartEnd, PartStart, TokenLogprob
from agentspec.core.messages import Reasoning, ReplyPart, Text, ToolCall
from agentspec.core.outcomes import ProbeOutcome
from agentspec.core.request import ForkProbePrefix, Request, SamplingSettings
from agentspec.core.spans import Span
from agentspec.policies.call import ModelCalls
from agentspec.policies.fork.slowdown import ProbeSlowdownEstimator
from agentspec.policies.governor import Governor, GovernorAdvice
from agentspec.policies.record import ProbeRecord
from agentspec.policies.situation import situation_of
from agentspec.policies.validation import calls_fit, meaning_of

log = logging.getLogger(__name__)

_SENTENCE_END = re.compile(r"[.!?:]\s*$|[。！？\n]")  # noqa: RUF001
_NAME = re.compile(r'\s*"([^"]*)"')


@dataclass(slots=True)
class RunningForkProbe:
    """What one probe has found and cost so far."""

    kind: str
    span: Span
    ended: float | None = None
    name: str | None = None
    call: ToolCall | None = None
    """Its guess, if that was passed on."""
    guessed_at: float = 0
    delay: float = 0
    """The seconds by which it held up the reply."""


class ForkProber:
    def __init__(
        self,
        settings: ForkSettings,
        model: Backend,
        request: Request,
        calls: ModelCalls,
        governor: Governor,
        slowdown: ProbeSlowdownEstimator,
        pass_on: Callable[[GuessedCall], None],
    ) -> None:
        self.probes: list[RunningForkProbe] = []
        self.real_calls: list[ToolCall] = []
        """The tool calls of the reply itself."""
        self._settings = settings
        self._model = model
        self._request = request
        self._calls = calls
        self._governor = governor
        self._slowdown = slowdown
        self._pass_on = pass_on
        self._task: asyncio.Task[None] | None = None
        self._part: ReplyPart | None = None
        self._reasoning = ""
        self._text = ""
        self._last_event_at = 0.0
        self._chances = 0
        self._due_at_tokens = 0
        self._is_stopped = False
        self._was_probing = False

    def see(self, event: Event) -> None:
        """Follow one event of the reply, and start a probe if one is due."""
        match event:
            case PartStart(part):
                self._part = part
                if isinstance(part, ToolCall):
                    self._stop()
            case PartEnd(ToolCall() as call):
                self.real_calls.append(call)
            case PartDelta(text) if isinstance(self._part, Reasoning | Text):
                self._time_step()
                if isinstance(self._part, Reasoning):
                    self._reasoning += text
                else:
                    self._text += text
                self._consider_probing(text)
                self._was_probing = self._is_probing
            case Finish():
                self._last_event_at = time.monotonic()
                self._stop()

    def record_of(self, probe: RunningForkProbe) -> ProbeRecord:
        """Compare a probe with the finished reply."""
        if probe.call is None:
            return ProbeRecord(ProbeOutcome.WITHHELD, 0, None, probe.delay)
        is_hit = meaning_of(probe.call) in [meaning_of(call) for call in self.real_calls]
        return ProbeRecord(
            outcome=ProbeOutcome.HIT if is_hit else ProbeOutcome.MISSED,
            head_start=self._last_event_at - probe.guessed_at,
            tool_seconds=self._request.client_reads.get(probe.call.qualified_name),
            delay=probe.delay,
        )

    def _stop(self) -> None:
        self._is_stopped = True
        if self._task:
            self._task.cancel()

    @property
    def _is_probing(self) -> bool:
        return self._task is not None and not self._task.done()

    def _time_step(self) -> None:
        previous = self._last_event_at
        self._last_event_at = time.monotonic()
        if not previous:
            return
        gap = self._last_event_at - previous
        if self._was_probing:
            self.probes[-1].delay += self._slowdown.excess(gap)
        elif not self._is_stopped:
            self._slowdown.note_usual(gap)

    def _consider_probing(self, latest: str) -> None:
        """Probe at the first token, and then at the end of a sentence once enough more is written."""
        if self._is_stopped or self._is_probing or self._chances >= self._settings.max_probes:
            return
        if self._chances and not _SENTENCE_END.search(latest):
            return
        tokens = estimate_text(self._reasoning + self._text)
        if tokens < self._due_at_tokens:
            return
        self._chances += 1
        self._due_at_tokens = tokens + self._settings.probe_every
        kind = f"probe {self._chances} {situation_of(self._request.messages)}"
        if self._are_tools_too_quick() or self._governor.outlook(kind) == GovernorAdvice.LOSING:
            return
        probe = RunningForkProbe(kind, self._request.span.child("probe", self._settings.model))
        self.probes.append(probe)
        self._task = self._calls.in_background(self._run(probe, ForkProbePrefix(self._reasoning, self._text)))

    def _are_tools_too_quick(self) -> bool:
        """Say whether no probe can pay: a hit saves at most its tool's time, and a probe costs about one step."""
        if not self._settings.governor:
            return False
        reads = self._request.client_reads.values()
        too_quick = all(seconds is not None and seconds < self._slowdown.usual_step for seconds in reads)
        if too_quick:
            self._governor.note_ruled_out("turns with quick tools", "Each read takes less than one step of the model.")
        return too_quick

    async def _run(self, probe: RunningForkProbe, prefix: ForkProbePrefix) -> None:
        request = replace(
            self._request,
            sampling=SamplingSettings(temperature=0),
            max_tokens=self._settings.probe_tokens,
            stop=(),
            probe=prefix,
            logprobs=0,
            retry=False,
            span=probe.span,
        )
        try:
            await self._read_call(probe, request)
        except ApiError as error:
            probe.delay += self._slowdown.FAILURE_SECONDS
            level = logging.DEBUG
            if error.status != 500:  # llama.cpp answers 500 if the model makes a name up, which is only a miss
                self._is_stopped = True
                level = logging.WARNING
            message = "A probe of %r failed, and the reply goes on without: %r"
            log.log(level, message, self._settings.model, error.message)
        finally:
            probe.ended = time.time()

    async def _read_call(self, probe: RunningForkProbe, request: Request) -> None:
        """Offer the probe's call. Give up at its name, if that is unsure or is not one of the client's reads."""
        tokens: list[TokenLogprob] = []
        async with aclosing(self._model.stream(request)) as events:
            async for event in events:
                match event:
                    case Logprobs():
                        tokens += event.tokens
                    case PartStart(ToolCall() as call):
                        probe.name = call.name
                        is_sure = _name_confidence(tokens) >= self._settings.min_confidence
                        if not (is_sure and call.qualified_name in request.client_reads):
                            return
                    case PartEnd(ToolCall() as call):
                        self._offer(probe, call)
                        return

    def _offer(self, probe: RunningForkProbe, call: ToolCall) -> None:
        if any(earlier.call and meaning_of(earlier.call) == meaning_of(call) for earlier in self.probes):
            self._is_stopped = True  # the model has made up its mind
        elif calls_fit([call], self._request):
            probe.call = call
            probe.guessed_at = time.monotonic()
            self._pass_on(GuessedCall(call))


def _name_confidence(tokens: list[TokenLogprob]) -> float:
    """Give the probability of the least likely token of the quoted name with which a probe's text begins."""
    name = _NAME.match("".join(token.token for token in tokens))
    if name is None:
        return 0
    position = 0
    lowest = 0.0
    for token in tokens:
        # The closing quote counts too, since it decides between a name and a longer one.
        if position < name.end() and position + len(token.token) > name.start(1):
            lowest = min(lowest, token.logprob)
        position += len(token.token)
    return math.exp(lowest)
