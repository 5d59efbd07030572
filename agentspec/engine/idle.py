"""Computes the KV of prompts that are expected, while the engine has no request."""

import logging
from bisect import bisect_right

from agentspec.engine.costs import ForwardPassCostModel, ForwardPassShape
from agentspec.engine.memory import KvSlotAllocator
from agentspec.engine.picking import Picker
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.sampler import TokenSampler
from agentspec.engine.sequence import Sequence

log = logging.getLogger(__name__)

GRACE_SECONDS = 0.025
"""Idle work begins after this pause, so that a client that comes straight back finds no pass in its way."""
_LONGEST_PASS = 1.5
"""The time of an idle pass, over that of a pass of one row. A shorter one would mostly wait for the weights."""
_UNNOTICED_SECONDS = 0.02
"""A pass may take this long, however fast the model is."""


def expected_prompt(tokens: list[int], scope: str) -> Sequence:
    """Return a sequence that stands for any prompt which begins with these tokens."""
    unknown_token = 0
    return Sequence([*tokens, unknown_token], TokenSampler(), 1, scope=scope)


class IdlePrefill:
    """Puts expected prompts into the prefix cache, in short passes.

    It holds no slot between passes, so a request can begin after any of them, and finds all that was computed.
    """

    def __init__(
        self,
        memory: KvSlotAllocator,
        picker: Picker,
        cost_model: ForwardPassCostModel,
        prefill_chunk: int,
        short_window: int,
    ) -> None:
        self._memory = memory
        self._picker = picker
        self._cost_model = cost_model
        self._prefill_chunk = prefill_chunk
        self._short_window = short_window
        self._expected: list[Sequence] = []

    @property
    def has_work(self) -> bool:
        return bool(self._expected)

    def add(self, sequence: Sequence) -> None:
        """Take on a sequence from `expected_prompt`."""
        if self._memory.takes_idle_work:
            sequence.long = sequence.length > self._short_window
            self._expected.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._expected:
            self._expected.remove(sequence)

    def step(self) -> None:
        """Run one pass for the newest prompt, since an old one is likelier never to come."""
        sequence = self._expected[-1]
        self._memory.attach(sequence)
        has_advanced = self._advance(sequence)
        if not has_advanced or sequence.computed == sequence.first_output:
            self._expected.pop()
        self._memory.release_idle(sequence)

    def _advance(self, sequence: Sequence) -> bool:
        """Compute a sequence's next few tokens, and return whether there were any, and room for them."""
        start = sequence.computed
        end = min(sequence.first_output, start + self._rows_in_a_pass(start))
        if end == start or not self._memory.grow_idle(sequence, end):
            return False
        chunk = SequenceChunk(sequence.tokens[start:end], sequence.slots, 0, sequence.kv_scope, long=sequence.long)
        try:
            # Not timed: KV is being saved beside it, which would teach the cost model that passes are slow.
            self._picker([chunk], [sequence.sampling_request(0, [])])
        except Exception:
            log.exception("A pass in idle time failed, so the next prompt is computed when it comes")
            return False
        sequence.computed = end
        return True

    def _rows_in_a_pass(self, context: int) -> int:
        def seconds(rows: int) -> float:
            return self._cost_model.seconds([ForwardPassShape(rows, context, 0)])

        allowed = max(_LONGEST_PASS * seconds(1), _UNNOTICED_SECONDS)
        return bisect_right(range(1, self._prefill_chunk + 1), allowed, key=seconds)
