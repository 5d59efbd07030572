"""Handles plain completions, whose prompt has no chat template and whose reply is text, whatever it looks like."""

import codecs
from dataclasses import replace

from agentspec.adapters.backends.local.logprobs import logprobs_of
from agentspec.adapters.backends.local.stops import StopStringScanner
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.core.errors import InvalidRequestError
from agentspec.core.events import Event, FinishReason, PartDelta, PartEnd, PartStart, Usage
from agentspec.core.messages import Text
from agentspec.core.request import Request
from agentspec.engine.engine import StepOutput


def prompt_tokens(prompt: str | tuple[int, ...], vocabulary: Vocabulary, size: int) -> list[int]:
    """Tokenize a prompt, or check one that is tokens already. `size` is the number of tokens that the model has."""
    tokens = vocabulary.encode_document(prompt) if isinstance(prompt, str) else list(prompt)
    if not tokens:
        raise InvalidRequestError("prompt is empty, and this model has no token that begins a text.", "prompt")
    for token in tokens:
        if not 0 <= token < size:
            raise InvalidRequestError(f"prompt names token {token}, and this model has {size}.", "prompt")
    return tokens


class CompletionDetokenizer:
    """Turns a plain completion's tokens into text events, and counts its usage."""

    def __init__(self, request: Request, prompt_length: int, vocabulary: Vocabulary) -> None:
        self.reason: FinishReason | None = None
        """Set once the reply is over."""
        self.usage = Usage(input_tokens=prompt_length)
        self._vocabulary = vocabulary
        self._stops = StopStringScanner(request.stop)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._written: list[str] = []

    def echo(self, prompt: str | tuple[int, ...]) -> list[Event]:
        if isinstance(prompt, str):
            return self._write(prompt)
        return self._write(self._utf8.decode(b"".join(map(self._vocabulary.spelling, prompt))))

    def read(self, step: StepOutput) -> list[Event]:
        """Read a token at a time, so that a stop inside an accepted draft cuts where it would without one."""
        events: list[Event] = []
        picks = step.picks[:-1] if step.ending == "end_token" else step.picks
        used = len(step.picks)
        for count, pick in enumerate(picks, 1):
            events += logprobs_of(pick, self._vocabulary)
            text = self._utf8.decode(self._vocabulary.visible_spelling(pick.token))
            events += self._write(self._stops.feed(text))
            if self._stops.found is not None:
                used = count
                break
        self.usage = replace(
            self.usage,
            output_tokens=self.usage.output_tokens + used,
            cached_tokens=step.sequence.reused or 0,
            drafted_tokens=self.usage.drafted_tokens + step.drafted,
            accepted_tokens=self.usage.accepted_tokens + min(used, step.accepted),
        )
        if self._stops.found is not None or step.ending:
            events += self._close(step)
        return events

    def _close(self, step: StepOutput) -> list[Event]:
        events = self._write(self._stops.feed(self._utf8.decode(b"", final=True)) + self._stops.flush())
        if self._stops.found is None and step.ending == "length":
            self.reason = "length"
        else:
            self.reason = "stop"
        if self._written:
            events.append(PartEnd(Text("".join(self._written))))
        return events

    def _write(self, text: str) -> list[Event]:
        if not text:
            return []
        events: list[Event] = []
        if not self._written:
            events.append(PartStart(Text("")))
        self._written.append(text)
        events.append(PartDelta(text))
        return events
