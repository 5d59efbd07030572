"""Turns one sequence's tokens into reply events."""

import codecs
from bisect import bisect_left
from dataclasses import replace

from agentspec.adapters.backends.local.logprobs import logprobs_of
from agentspec.adapters.backends.local.parser import ReplyParser
from agentspec.adapters.backends.local.prompt import PromptBuilder, TokenizedPrompt
from agentspec.core.events import Event, FinishReason, Usage
from agentspec.core.request import Request, Tool
from agentspec.engine.engine import StepOutput


class ReplyDetokenizer:
    def __init__(self, request: Request, prompt: TokenizedPrompt, prompt_builder: PromptBuilder) -> None:
        choice = request.tool_choice
        tools = {tool.name: tool.parameters for tool in request.tools if isinstance(tool, Tool)}
        stops = list(request.stop)
        if tools and choice.mode == "none":
            tools = {}
            if not request.output:
                stops += prompt_builder.form.openings
        self.reason: FinishReason | None = None
        """Set once the reply is over."""
        self.usage = Usage(input_tokens=len(prompt.tokens))
        self._vocabulary = prompt_builder.vocabulary
        self._parser = ReplyParser(
            prompt_builder.form,
            tools,
            thinking=prompt.thinking,
            single_call=choice.name is not None or not choice.parallel,
            json_answer=request.output is not None,
            stops=stops,
            begun=prompt.begun,
        )
        self._request_stops = request.stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = not prompt.begun
        self._offsets = [0]
        """Where each token begins in the text, and where the last ends."""

    def read(self, step: StepOutput) -> list[Event]:
        """Return the events for one step's tokens.

        They are read one at a time, so that a stop inside an accepted draft cuts where it would without one.
        """
        events: list[Event] = []
        picks = step.picks[:-1] if step.ending == "end_token" else step.picks
        used = len(step.picks)
        for count, pick in enumerate(picks, 1):
            events += logprobs_of(pick, self._vocabulary)
            text = self._text(pick.token)
            self._offsets.append(self._offsets[-1] + len(text))
            events += self._parser.feed(text)
            if self._parser.done:
                used = count
                break
        if self._parser.done or step.ending:
            events += self._close(out_of_tokens=not self._parser.done and step.ending == "length")
        self.usage = replace(
            self.usage,
            output_tokens=self.usage.output_tokens + used,
            cached_tokens=step.sequence.reused or 0,
            reasoning_tokens=bisect_left(self._offsets, self._parser.reasoning_end, hi=len(self._offsets) - 1),
            drafted_tokens=self.usage.drafted_tokens + step.drafted,
            accepted_tokens=self.usage.accepted_tokens + min(used, step.accepted),
        )
        return events

    @property
    def stop_sequence(self) -> str | None:
        """The request's stop string that ended the reply."""
        stop = self._parser.stop
        return stop if stop in self._request_stops else None

    @property
    def calling(self) -> bool:
        return self._parser.calling or self.called

    @property
    def called(self) -> bool:
        return self._parser.calls > 0

    def _close(self, out_of_tokens: bool) -> list[Event]:
        events = self._parser.feed(self._utf8.decode(b"", final=True))
        events += self._parser.close(finished=not out_of_tokens)
        if self._parser.cut_off or (out_of_tokens and self._parser.stop is None):
            self.reason = "length"
        elif self.called:
            self.reason = "tool_calls"
        else:
            self.reason = "stop"
        return events

    def _text(self, token: int) -> str:
        spelling = self._vocabulary.visible_spelling(token)
        if self._at_start and self._vocabulary.spaced_start:
            spelling = spelling.removeprefix(b" ")
        self._at_start = False
        return self._utf8.decode(spelling)
