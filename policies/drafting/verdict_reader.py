"""Reads a verdict as it is written, and lets nothing through but a replacement.

A verdict is OK-CODE and no more, or NO-CODE on a line of its own with the replacement after it. All else is unusable:
a model that ignores the form may be chatting about the draft, or only copying it.
"""

import re
from dataclasses import replace

from agentspec.core.errors import UpstreamError
from agentspec.core.events import Event, Finish, PartDelta, PartEnd, PartStart
from agentspec.core.messages import OpaquePart, Reasoning, Refusal, ReplyPart, Text, ToolCall
from agentspec.core.outcomes import CallOutcome
from agentspec.core.reply import whole_part
from agentspec.core.request import Request
from agentspec.policies.drafting.draft import Draft
from agentspec.policies.validation import calls_fit

_TRIMMINGS = " \t\r\n*`\"'.:!"
_LONGEST_INDENTATION = 200
_COMMENTARY = (
    *(f"{whose} draft" for whose in ("the", "this", "that", "your")),
    *(f"the proposed {what}" for what in ("turn", "call", "tool call", "answer", "reply", "response")),
    "the faster model",
)


class VerdictReader:
    def __init__(self, code: str, draft: Draft, request: Request) -> None:
        self.verdict: CallOutcome | None = None
        self._yes = f"OK-{code}"
        self._no = f"NO-{code}"
        self._markers = re.compile(f"(OK|NO)-{code}")
        self._draft = draft
        self._request = request
        self._part: ReplyPart | None = None
        self._held = ""
        self._calls: list[ToolCall] = []
        self._shown: list[str] = []
        """Of the text that is being passed on."""

    def read(self, event: Event) -> list[Event]:
        """The events for the client, without a Finish. Reasoning is not among them: it is about the draft."""
        if isinstance(event, PartStart):
            self._part = event.part
        if isinstance(self._part, Reasoning) and not isinstance(event, Finish):
            return []
        return self._passed_on(event) if self.verdict == CallOutcome.REPLACED else self._before_verdict(event)

    def _before_verdict(self, event: Event) -> list[Event]:
        match event:
            case PartStart(OpaquePart() | Refusal()):
                self.verdict = CallOutcome.UNUSABLE
            case PartStart(ToolCall()) if self._first_line not in (self._yes, self._no):
                self.verdict = CallOutcome.UNUSABLE
            case PartDelta(text) if isinstance(self._part, Text):
                self._held += text
                return self._weigh_text(more=True)
            case PartEnd(Text()):
                events = self._weigh_text(more=False)
                if self.verdict == CallOutcome.REPLACED:
                    return events + self._passed_on(event)
                self._held += "\n"
            case PartEnd(ToolCall() as call):
                self._calls.append(replace(call, native=None))
            case Finish():
                return self._weigh_ending(event)
        return []

    @property
    def _first_line(self) -> str:
        return self._held.lstrip().partition("\n")[0].strip(_TRIMMINGS)

    def _weigh_text(self, *, more: bool) -> list[Event]:
        line = self._first_line
        (_, ended, rest) = self._held.lstrip().partition("\n")
        opening = rest.strip().lower()
        words = opening.lstrip("*_#> ")
        if not ended:
            usable = self._yes.startswith(line) or self._no.startswith(line)
        else:
            usable = not opening if line == self._yes else line == self._no
        if not usable or words.startswith(_COMMENTARY) or (opening and self._calls):
            self.verdict = CallOutcome.UNUSABLE
        elif opening and not (more and any(start.startswith(words) for start in _COMMENTARY)):
            self._held = rest.lstrip("\r\n")
            if self._ready(more=more)[0].strip():
                self.verdict = CallOutcome.REPLACED
                return self._text(more=True)
            self._held = f"{line}\n{rest}"
        elif not opening:
            # Blank lines mean nothing here, and would be scanned again with each piece.
            indentation = rest.rpartition("\n")[2][-_LONGEST_INDENTATION:]
            self._held = f"{line}\n{indentation}" if ended else self._held.lstrip()
        return []

    def _weigh_ending(self, finish: Finish) -> list[Event]:
        line = self._first_line
        calls = self._calls
        if finish.reason not in ("stop", "tool_calls") or line not in (self._yes, self._no):
            self.verdict = CallOutcome.UNUSABLE
        elif line == self._yes:
            # Some models accept a call and then make it.
            self.verdict = CallOutcome.ACCEPTED if not calls or self._draft.makes(calls) else CallOutcome.UNUSABLE
        elif calls and calls_fit(calls, self._request) and not any(self._markers.search(c.arguments) for c in calls):
            self.verdict = CallOutcome.REPLACED
            return [event for call in calls for event in whole_part(call)]
        else:
            self.verdict = CallOutcome.REJECTED
        return []

    def _passed_on(self, event: Event) -> list[Event]:
        """Without what ties a part to the reasoning that was left out, and without the traces of a provider's tools."""
        if isinstance(self._part, Text):
            self._held += event.text if isinstance(event, PartDelta) else ""
            return self._text(more=isinstance(event, PartDelta)) if isinstance(event, PartDelta | PartEnd) else []
        if not (isinstance(event, PartEnd) and isinstance(call := event.part, ToolCall)):
            return []
        if self._markers.search(call.arguments):
            raise UpstreamError("The strong model wrote its verdict into a tool call. Send the request again.")
        return whole_part(replace(call, native=None))

    def _text(self, *, more: bool) -> list[Event]:
        ready, self._held = self._ready(more=more)
        events: list[Event] = []
        if ready:
            events += [PartDelta(ready)] if self._shown else [PartStart(Text("")), PartDelta(ready)]
            self._shown.append(ready)
        if not more and self._shown:
            events.append(PartEnd(Text("".join(self._shown))))
            self._shown = []
        return events

    def _ready(self, *, more: bool) -> tuple[str, str]:
        """The held text without any marker, and its end if that may be the beginning of one."""
        text = self._markers.sub("", self._held)
        starts = range(max(0, len(text) - len(self._yes)), len(text)) if more else ()
        cut = next(
            (at for at in starts if self._yes.startswith(text[at:]) or self._no.startswith(text[at:])), len(text)
        )
        return text[:cut], text[cut:]
