"""Turns one sequence's tokens into reply events."""

import codecs
from dataclasses import replace

from agentspec.adapters.backends.local.parser import ReplyParser
from agentspec.adapters.backends.local.prompt import Prompt, Prompter
from agentspec.adapters.backends.local.stops import StopScanner
from agentspec.core.events import Event, FinishReason, Logprobs, TokenLogprob, Usage
from agentspec.core.request import Request, Tool
from agentspec.engine.engine import Progress
from agentspec.engine.sampler import Pick


class Transcriber:
    def __init__(self, request: Request, prompt: Prompt, prompter: Prompter) -> None:
        choice = request.tool_choice
        tools = [tool.name for tool in request.tools if isinstance(tool, Tool) and choice.mode != "none"]
        single_call = choice.name is not None or not choice.parallel
        self.reason: FinishReason | None = None
        """Set once the reply is over."""
        self.usage = Usage(input_tokens=len(prompt.tokens))
        self._vocabulary = prompter.vocabulary
        self._parser = ReplyParser(
            prompter.form,
            tools,
            thinking=prompt.thinking,
            single_call=single_call,
            json_answer=request.output is not None,
        )
        self._stops = StopScanner(
            [*request.stop, prompter.form.opening if request.tools and not (tools or request.output) else ""]
        )
        self._asked_stops = request.stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = prompt.begun
        self._at_start = not prompt.begun

    def read(self, progress: Progress) -> list[Event]:
        """A token at a time, so that a stop inside an accepted draft cuts where it would without one."""
        events = [] if self.usage.output_tokens else self._parser.feed(self._begun)
        picks = progress.picks[:-1] if progress.ending == "end_token" else progress.picks
        used = len(progress.picks)
        for count, pick in enumerate(picks, 1):
            if pick.logprob is not None:
                events.append(self._logprobs(pick, pick.logprob))
            events += self._parse(self._text(pick.token))
            if self._stopped:
                used = count
                break
        self.usage = replace(
            self.usage,
            output_tokens=self.usage.output_tokens + used,
            cached_tokens=progress.sequence.reused or 0,
            drafted_tokens=self.usage.drafted_tokens + progress.drafted,
            accepted_tokens=self.usage.accepted_tokens + min(used, progress.accepted),
        )
        if self._stopped or progress.ending:
            events += self._close(out_of_tokens=not self._stopped and progress.ending == "length")
        return events

    @property
    def stop_sequence(self) -> str | None:
        """The request's stop string that ended the reply."""
        return self._stops.found if self._stops.found in self._asked_stops else None

    @property
    def calling(self) -> bool:
        return self._parser.calling or self.called

    @property
    def called(self) -> bool:
        return self._parser.calls > 0

    @property
    def _stopped(self) -> bool:
        return self._stops.found is not None or self._parser.done

    def _parse(self, text: str) -> list[Event]:
        """Stop strings are for prose: inside a call they would leave half of it."""
        if self._parser.calling or (self._begun and not self.called):
            return self._parser.feed(self._stops.flush() + text)
        return self._parser.feed(self._stops.feed(text))

    def _close(self, out_of_tokens: bool) -> list[Event]:
        events = self._parse(self._utf8.decode(b"", final=True))
        events += self._parser.feed(self._stops.flush()) + self._parser.close()
        self.reason = "length" if out_of_tokens or self._parser.cut_off else "tool_calls" if self.called else "stop"
        return events

    def _text(self, token: int) -> str:
        spelling = self._vocabulary.visible_spelling(token)
        if self._at_start and self._vocabulary.spaced_start:
            spelling = spelling.removeprefix(b" ")
        self._at_start = False
        return self._utf8.decode(spelling)

    def _logprobs(self, pick: Pick, logprob: float) -> Logprobs:
        alternatives = tuple(self._described(*alternative) for alternative in pick.alternatives)
        return Logprobs((replace(self._described(pick.token, logprob), alternatives=alternatives),))

    def _described(self, token: int, logprob: float) -> TokenLogprob:
        spelling = self._vocabulary.spelling(token)
        return TokenLogprob(spelling.decode(errors="backslashreplace"), logprob, spelling)
