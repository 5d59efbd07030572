"""Drafts with a small model of the same vocabulary."""

from dataclasses import dataclass, field

import numpy as np

from agentspec.engine.arrays import Ints, common_length, no_ints
from agentspec.engine.costs import ForwardPassCostModel, ForwardPassShape
from agentspec.engine.drafting.base import DraftSource, TokenProposal
from agentspec.engine.runners.base import ModelRunner, SequenceChunk
from agentspec.engine.sequence import Sequence

KV_WINDOWS = 4
KV_WINDOW_SLOTS = 512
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
    def __init__(
        self, runner: ModelRunner, cost_model: ForwardPassCostModel, vocabulary: int, own_vocabulary: int
    ) -> None:
        """Set up the source. The sizes of the two models' embeddings may differ by padding."""
        self._runner = runner
        self._cost_model = cost_model
        self._shared_vocabulary = min(vocabulary, own_vocabulary)
        slots = np.arange(runner.capacity // KV_WINDOWS * KV_WINDOWS, dtype=np.int32)
        self._windows = [_DraftKvWindow(row) for row in slots.reshape(KV_WINDOWS, -1)]

    def seconds(self, sequence: Sequence, tokens: Ints) -> float:
        _, start, kept = self._choose_window(sequence, tokens)
        step = self._cost_model.seconds([ForwardPassShape(1, kept, 1)])
        whole = self._cost_model.seconds([ForwardPassShape(len(tokens) - start - kept, kept, 1)])
        return step + (whole - step) / max(1, min(_GUESSES_AHEAD, sequence.max_length - len(tokens)))

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        window, start, kept = self._choose_window(sequence, tokens)
        self._windows.remove(window)
        self._windows.append(window)
        window.scope = sequence.scope
        window.start = start
        window.tokens = no_ints()
        new_tokens = tokens[start + kept :].clip(max=self._shared_vocabulary - 1)
        chunk = SequenceChunk(new_tokens, window.slots[: len(tokens) - start], 1)
        with self._cost_model.timing([chunk]):
            logits = self._runner.forward([chunk])[0][0, : self._shared_vocabulary]
        window.tokens = tokens[start:].copy()
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            return None
        probability = float(1 / np.exp(logits - logits[best]).sum())
        return TokenProposal(best, probability)

    def _choose_window(self, sequence: Sequence, tokens: Ints) -> tuple[_DraftKvWindow, int, int]:
        """Choose a KV window. Return it, the position of its first token, and how many of its tokens can stay."""
        recent = min(_RECENT, len(self._windows[0].slots) // 2)
        for window in reversed(self._windows):
            if window.scope == sequence.scope and 0 < len(tokens) - window.start <= len(window.slots):
                kept = common_length(window.tokens, tokens[window.start : -1])
                # One that would lose much belongs to another sequence, with the same beginning.
                if kept >= max(len(tokens) - window.start - recent, len(window.tokens) - _GUESSES_AHEAD, 1):
                    return window, window.start, kept
        return self._windows[0], max(0, len(tokens) - recent), 0
