"""Records a sequence's wait, prefill and decoding as spans, with an estimate of what reuse and drafts saved."""

import time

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
        self._added_at = time.time()
        self._decode: Span | None = None
        self._steps = 0
        self._written = 0
        self._drafted = 0
        self._saved = 0.0

    def record_step(self, step: StepOutput) -> None:
        if self._decode is None:
            self._record_prefill()
            self._decode = self._call.child("decode", self._call.label)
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
        if self._decode is None:
            self._record_prefill()
            return
        self._decode.note(steps=self._steps, output_tokens=self._written, drafted_tokens=self._drafted)
        self._decode.end(saved_seconds=self._saved - self._sequence.drafting_seconds, **_ENGINE)

    def _record_prefill(self) -> None:
        sequence = self._sequence
        started_at = sequence.started_at
        self._call.add_wait("queue", self._call.label, self._added_at, started_at)
        if started_at is None:  # it was cancelled while it waited
            return
        reused = sequence.reused or 0
        # A prompt's tokens have half of it before them, on average.
        saved = self._curve.seconds([ForwardPassShape(reused, reused // 2, 0)]) if reused else 0
        span = self._call.child("prefill", self._call.label, began=started_at)
        span.end(input_tokens=sequence.prompt_length, cached_tokens=reused, saved_seconds=saved, **_ENGINE)
