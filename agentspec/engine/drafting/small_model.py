"""A small model of the same vocabulary, as a source."""

from dataclasses import dataclass, field

import numpy as np

from agentspec.engine.arrays import Ints, common_length, no_ints
from agentspec.engine.costs import PassCostModel, PassShape
from agentspec.engine.drafting.base import DraftSource, TokenProposal
from agentspec.engine.runners.base import ModelRunner, SequenceChunk
from agentspec.engine.sequence import Sequence

LANES = 4
LANE_SLOTS = 512
_RECENT = 128
"""It starts from this many of the last tokens: reading a whole prompt would cost more than its guesses save."""
_GUESSES_AHEAD = 32
"""Catching up is paid for by about this many guesses."""


@dataclass(eq=False, slots=True)
class _DraftKvWindow:
    """Slots that hold a stretch of one sequence."""

    slots: Ints
    scope: str | None = None
    start: int = 0
    tokens: Ints = field(default_factory=no_ints)


class DraftModelSource(DraftSource):
    def __init__(self, runner: ModelRunner, curve: PassCostModel, vocabulary: int, own_vocabulary: int) -> None:
        """The sizes of the two models' embeddings may differ by padding."""
        self._runner = runner
        self._curve = curve
        self._shared = min(vocabulary, own_vocabulary)
        self._lanes = list(
            map(_DraftKvWindow, np.arange(runner.capacity // LANES * LANES, dtype=np.int32).reshape(LANES, -1))
        )

    def seconds(self, sequence: Sequence, tokens: Ints) -> float:
        _, start, kept = self._place(sequence, tokens)
        step, whole = (self._curve.seconds([PassShape(rows, kept, 1)]) for rows in (1, len(tokens) - start - kept))
        return step + (whole - step) / max(1, min(_GUESSES_AHEAD, sequence.max_length - len(tokens)))

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        lane, start, kept = self._place(sequence, tokens)
        self._lanes.remove(lane)
        self._lanes.append(lane)
        lane.scope = sequence.scope
        lane.start = start
        lane.tokens = no_ints()
        span = SequenceChunk(tokens[start + kept :].clip(max=self._shared - 1), lane.slots[: len(tokens) - start], 1)
        with self._curve.timing([span]):
            logits = self._runner.forward([span])[0][0, : self._shared]
        lane.tokens = tokens[start:].copy()
        best = int(logits.argmax())
        return (
            TokenProposal(best, float(1 / np.exp(logits - logits[best]).sum())) if np.isfinite(logits[best]) else None
        )

    def _place(self, sequence: Sequence, tokens: Ints) -> tuple[_DraftKvWindow, int, int]:
        """A lane, the position of its first token, and how many of its tokens can stay."""
        recent = min(_RECENT, len(self._lanes[0].slots) // 2)
        for lane in reversed(self._lanes):
            if lane.scope == sequence.scope and 0 < len(tokens) - lane.start <= len(lane.slots):
                kept = common_length(lane.tokens, tokens[lane.start : -1])
                # One that would lose much belongs to another sequence, with the same beginning.
                if kept >= max(len(tokens) - lane.start - recent, len(lane.tokens) - _GUESSES_AHEAD, 1):
                    return lane, lane.start, kept
        return self._lanes[0], max(0, len(tokens) - recent), 0
