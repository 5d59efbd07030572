"""Predicts how long a forward pass takes on this machine, from the passes that it has run."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from operator import mul
from typing import NamedTuple

import numpy as np

from agentspec.core.regression import nonnegative_fit
from agentspec.engine.arrays import no_ints
from agentspec.engine.picking import SamplingRequest, picker_of
from agentspec.engine.runners.base import ModelRunner, RecurrentModelRunner, SequenceChunk

_SAMPLES_PER_KIND = 5
_KINDS_KEPT = 48
_PASSES_BETWEEN_FITS = 64
_HIDDEN_ROWS = (2, 4, 8)
_HIDDEN_OWN_ROWS = 4
_PROBE_CONTEXT = 1024
_WIDE_PROBE_CONTEXT = 4096
_WIDE_CHUNK = 1024
"""A runner that takes prompts in chunks this large has arithmetic to spare, and will be given long drafts."""


class ForwardPassShape(NamedTuple):
    """One sequence's share of a pass."""

    rows: float
    context: int
    outputs: float


class ForwardPassCostModel:
    """Predicts the seconds of a pass as a weighted sum of terms.

    No weight is negative, so a further row never costs less than the one before it.
    """

    def __init__(self) -> None:
        self._weights = [1.0] + [0.0] * (len(_terms([])) - 1)
        self._samples: dict[tuple[int, ...], deque[tuple[float, list[float]]]] = {}
        self._unfitted = 0

    def seconds(self, shapes: Iterable[ForwardPassShape]) -> float:
        return float(sum(map(mul, self._weights, _terms(shapes))))

    def row_seconds(self, pass_rows: float, shape: ForwardPassShape) -> Iterator[float]:
        """Yield what each further row of a sequence, with its logits, adds to a pass that has `pass_rows` rows."""
        _, row, *later, output, _, attended, attended_later = self._weights
        context = shape.context / 1000
        own_rows = shape.rows
        while True:
            seconds = row + output + attended * context
            seconds += sum(weight for weight, first in zip(later, _HIDDEN_ROWS, strict=True) if pass_rows >= first)
            if own_rows >= _HIDDEN_OWN_ROWS:
                seconds += attended_later * context
                if pass_rows >= _HIDDEN_ROWS[-1]:
                    yield from repeat(seconds)
            yield seconds
            pass_rows += 1
            own_rows += 1

    @contextmanager
    def timing(self, chunks: list[SequenceChunk]) -> Iterator[None]:
        """Time the enclosed pass over these chunks, and record it."""
        started = time.perf_counter()
        yield
        shapes = [
            ForwardPassShape(len(chunk.tokens), len(chunk.slots) - len(chunk.tokens), chunk.outputs) for chunk in chunks
        ]
        self.record(shapes, time.perf_counter() - started)

    def record(self, shapes: list[ForwardPassShape], seconds: float) -> None:
        rows = int(sum(shape.rows for shape in shapes))
        context = sum(shape.context for shape in shapes)
        row_bucket = rows if rows < 8 else 4 + rows.bit_length()
        kind = (row_bucket, len(shapes).bit_length(), (context >> 9).bit_length())
        samples = self._samples.pop(kind, deque(maxlen=_SAMPLES_PER_KIND))
        samples.append((seconds, _terms(shapes)))
        self._samples[kind] = samples
        if len(self._samples) > _KINDS_KEPT:
            del self._samples[next(iter(self._samples))]
        self._unfitted += 1
        if len(samples) == 1 or self._unfitted >= _PASSES_BETWEEN_FITS:
            self._fit()

    def _fit(self) -> None:
        """Fit the weights to the median pass of each kind.

        The fit is by relative error, so that no stall or long prompt outweighs the rest.
        """
        self._unfitted = 0
        relative = []
        confidence = []
        for samples in self._samples.values():
            seconds, terms = sorted(samples)[(len(samples) - 1) // 2]
            relative.append(np.array(terms) / seconds)
            confidence.append(len(samples) ** 0.5)
        self._weights = nonnegative_fit(
            np.array(relative) * np.array(confidence)[:, None], np.array(confidence)
        ).tolist()


def measure_cost_model(runner: ModelRunner, window: int) -> ForwardPassCostModel:
    """Fit a first cost model by timing a few passes. They write to the runner's slots, which must be unused."""
    wide = runner.prefill_chunk >= _WIDE_CHUNK
    picker = picker_of(runner)
    long_context = min(_WIDE_PROBE_CONTEXT if wide else _PROBE_CONTEXT, window - 32)
    if isinstance(runner, RecurrentModelRunner):
        long_context = 0  # it would have to read the whole context, to have a state there
    probes = [(1, 0), (4, 0), (16, 0), (2, 0), (8, 0), (1, long_context), (8, long_context), (1, 0), (4, 0)]
    if wide:
        probes += [(32, 0), (32, long_context), (min(128, window), 0), (min(512, window), 0)]

    def measure(sizes: list[tuple[int, int]]) -> ForwardPassCostModel:
        cost_model = ForwardPassCostModel()
        for rows, context in sizes:
            # A CPU's slots take memory once they are touched, so there a few stand in for a long context.
            slots = np.arange(context + rows, dtype=np.int32) % (runner.capacity if wide else 64)
            outputs = min(rows, 32)
            chunks = [SequenceChunk(np.zeros(rows, np.int32), slots, outputs)]
            with cost_model.timing(chunks):
                picker(chunks, [SamplingRequest(no_ints(), outputs)])
        return cost_model

    # A GPU loads a kernel on first use, and picks it by the shape.
    measure(probes if wide else [(16, 0)])
    return measure(probes)


def _terms(shapes: Iterable[ForwardPassShape]) -> list[float]:
    """Return the features of a pass that its cost is a weighted sum of.

    The first rows of a pass hide behind the time to read the weights, and those of a sequence behind its KV.
    """
    rows = outputs = read = attended = attended_later = 0.0
    for shape in shapes:
        rows += shape.rows
        outputs += shape.outputs
        read += shape.context
        attended += shape.context * shape.rows
        attended_later += shape.context * max(0, shape.rows - _HIDDEN_OWN_ROWS)
    later = [max(0, rows - first) for first in _HIDDEN_ROWS]
    return [1, rows, *later, outputs, read / 1000, attended / 1000, attended_later / 1000]
