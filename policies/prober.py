"""Decides when to fork one reply, and which of the forks' calls to pass on."""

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
from agentspec.core.request import ProbePrefix, Request, SamplingSettings
from agentspec.core.spans import Span
from agentspec.policies.draft import calls_fit, meaning_of
from agentspec.policies.drag import ProbeSlowdown
from agentspec.policies.payoff import Governor
from agentspec.policies.situation import situation_of

log = logging.getLogger(__name__)

_SENTENCE_END = re.compile(r"[.!?:]\s*$|[。！？\n]")  # noqa: RUF001
_NAME = re.compile(r'\s*"([^"]*)"')


@dataclass(slots=True)
class Sounding:
    """What one probe found, and what it cost."""

    kind: str
    span: Span
    ended: float | None = None
    name: str | None = None
    call: ToolCall | None = None
    """If it was passed on."""
    at: float = 0
    delay: float = 0
    """The seconds by which it held up the reply."""


class Prober:
    def __init__(
        self,
        settings: ForkSettings,
        model: Backend,
        request: Request,
        payoff: Governor,
        drag: ProbeSlowdown,
        pass_on: Callable[[GuessedCall], None],
    ) -> None:
        self.probes: list[Sounding] = []
        self.calls: list[ToolCall] = []
        self.tasks: list[asyncio.Task[None]] = []
        self.last_event_at = 0.0
        self._settings = settings
        self._model = model
        self._request = request
        self._payoff = payoff
        self._drag = drag
        self._pass_on = pass_on
        self._part: ReplyPart | None = None
        self._reasoning = self._text = ""
        self._chances = 0
        self._due_at_tokens = 0
        self._stopped = False
        self._was_probing = False

    def see(self, event: Event) -> None:
        match event:
            case PartStart(part):
                self._part = part
                if isinstance(part, ToolCall):
                    self.stop()
            case PartEnd(ToolCall() as call):
                self.calls.append(call)
            case PartDelta(text) if isinstance(self._part, Reasoning | Text):
                self._time_step()
                if isinstance(self._part, Reasoning):
                    self._reasoning += text
                else:
                    self._text += text
                self._consider_probing(text)
                self._was_probing = self._probing
            case Finish():
                self.last_event_at = time.monotonic()
                self.stop()

    def stop(self) -> None:
        self._stopped = True
        for task in self.tasks:
            task.cancel()

    @property
    def _probing(self) -> bool:
        return bool(self.tasks) and not self.tasks[-1].done()

    def _time_step(self) -> None:
        before = self.last_event_at
        self.last_event_at = time.monotonic()
        if before and self._was_probing:
            self.probes[-1].delay += self._drag.excess(self.last_event_at - before)
        elif before and not self._stopped:
            self._drag.note_usual(self.last_event_at - before)

    def _consider_probing(self, latest: str) -> None:
        """At the first token, and then at the end of a sentence once enough more is written."""
        if self._stopped or self._probing or self._chances >= self._settings.max_probes:
            return
        if self._chances and not _SENTENCE_END.search(latest):
            return
        if (tokens := estimate_text(self._reasoning + self._text)) < self._due_at_tokens:
            return
        self._chances = self._chances + 1
        self._due_at_tokens = tokens + self._settings.probe_every
        kind = f"probe {self._chances} {situation_of(self._request.messages)}"
        if not self._are_tools_too_quick() and self._payoff.outlook(kind) != "losing":
            self.probes.append(sounding := Sounding(kind, self._request.span.child("probe", self._settings.model)))
            self.tasks.append(asyncio.create_task(self._probe(sounding, ProbePrefix(self._reasoning, self._text))))

    def _are_tools_too_quick(self) -> bool:
        """A hit saves no more than its tool takes, and reading a probe's opening holds the reply up by about a step."""
        if not self._settings.governor:
            return False
        reads = self._request.client_reads.values()
        too_quick = all(seconds is not None and seconds < self._drag.usual_step for seconds in reads)
        if too_quick:
            self._payoff.note_ruled_out("turns with quick tools", "Each read takes less than one step of the model.")
        return too_quick

    async def _probe(self, sounding: Sounding, probe: ProbePrefix) -> None:
        settings = self._settings
        request = replace(
            self._request, sampling=SamplingSettings(temperature=0), max_tokens=settings.probe_tokens, stop=()
        )
        request = replace(request, probe=probe, logprobs=0, retry=False, span=sounding.span)
        tokens: list[TokenLogprob] = []
        try:
            async with aclosing(self._model.stream(request)) as events:
                async for event in events:
                    match event:
                        case Logprobs():
                            tokens += event.tokens
                        case PartStart(ToolCall() as call):
                            sounding.name = call.name
                            sure = _confidence(tokens) >= settings.min_confidence
                            if not (sure and call.qualified_name in request.client_reads):
                                return None
                        case PartEnd(ToolCall() as call):
                            return self._found(sounding, call)
        except ApiError as error:
            sounding.delay += self._drag.FAILURE_SECONDS
            # llama.cpp answers 500 if the model makes a name up, which is only a miss.
            self._stopped |= (refused := error.status != 500)
            level = logging.WARNING if refused else logging.DEBUG
            log.log(level, "A probe of %r failed, and the reply goes on without: %r", settings.model, error.message)
        finally:
            sounding.ended = time.time()

    def _found(self, sounding: Sounding, call: ToolCall) -> None:
        if any(one.call and meaning_of(one.call) == meaning_of(call) for one in self.probes):
            self._stopped = True  # the model has made up its mind
        elif calls_fit([call], self._request):
            sounding.call = call
            sounding.at = time.monotonic()
            self._pass_on(GuessedCall(call))


def _confidence(tokens: list[TokenLogprob]) -> float:
    """The lowest probability among the tokens of the name, with which a probe's text begins."""
    if (name := _NAME.match("".join(token.token for token in tokens))) is None:
        return 0
    at = 0
    lowest = 0.0
    for token in tokens:
        # With the closing quote, which decides between a name and a longer one.
        if at < name.end() and at + len(token.token) > name.start(1):
            lowest = min(lowest, token.logprob)
        at += len(token.token)
    return math.exp(lowest)
