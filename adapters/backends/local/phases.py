"""Records a sequence's prefill and decoding as spans, with the cost model's estimate of what reuse and drafts saved."""

from agentspec.core.spans import Span
from agentspec.engine.costs import ForwardPassCostModel, ForwardPassShape
from agentspec.engine.engine import StepOutput
from agentspec.engine.sequence import Sequence

_ENGINE = {"policy": "(engine)", "mode": "engine"}


class PrefillDecodeTracer:
    def __init__(self, call: Span, sequence: Sequence, curve: ForwardPassCostModel) -> None:
        self._call = call
        self._sequence = sequence
        self._curve = curve
        self._span = call.child("prefill", call.label)
        self._steps = 0
        self._written = 0
        self._drafted = 0
        self._saved = 0.0

    def record_step(self, step: StepOutput) -> None:
        if self._span.kind == "prefill":
            self.end()
            self._span = self._call.child("decode", self._call.label)
            return
        context = self._sequence.prompt_length + self._written
        rows = 1 + step.drafted
        plain_seconds = self._curve.seconds([ForwardPassShape(1, context, 1)])
        pass_seconds = self._curve.seconds([ForwardPassShape(rows, context, rows)])
        self._saved += plain_seconds * len(step.picks) - pass_seconds
        self._steps += 1
        self._written += len(step.picks)
        self._drafted += step.drafted

    def end(self) -> None:
        sequence = self._sequence
        if self._span.kind == "prefill":
            reused = sequence.reused or 0
            # A prompt's tokens have half of it before them, on average.
            saved = self._curve.seconds([ForwardPassShape(reused, reused // 2, 0)]) if reused else 0
            self._span.end(input_tokens=sequence.prompt_length, cached_tokens=reused, saved_seconds=saved, **_ENGINE)
        else:
            self._span.note(steps=self._steps, output_tokens=self._written, drafted_tokens=self._drafted)
            self._span.end(saved_seconds=self._saved - sequence.drafting_seconds, **_ENGINE)
