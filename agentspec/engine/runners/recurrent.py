"""The general runner for models with recurrent layers, such as Qwen3.5 and LFM2."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.general.cache import new_cache
from agentspec.engine.general.states import RecurrentStateCache, SavedRecurrentState
from agentspec.engine.runners.base import SequenceChunk
from agentspec.engine.runners.general import TransformersRunner

_LONGEST_REPLAY = 16
"""A few tokens cost little to read again beside a draft. More than this get a pass of their own, and a state."""
_STATE_KINDS = ("conv_states", "recurrent_states")


class RecurrentTransformersRunner(TransformersRunner):
    """Runs each chunk from the last state saved before it, first reading again the tokens in between.

    So the state from before a draft serves if the draft is rejected, and a lost state costs only time.
    """

    def __init__(
        self, checkpoint: Checkpoint, model: Any, precision: str, capacity: int, kv_bytes: int, state_bytes: int
    ) -> None:
        super().__init__(checkpoint, model, precision, capacity, kv_bytes)
        self._states = RecurrentStateCache(state_bytes, _bytes_in(self._layers))
        self.max_sequences = self._states.max_sequences
        self._token_in_slot = np.zeros(self.capacity, np.int32)

    def resumable(self, scope: str, tokens: Ints) -> int:
        state = self._states.latest(scope, tokens)
        return len(state.tokens) if state else 0

    def forward(self, chunks: list[SequenceChunk]) -> list[Floats]:
        return [self._resume(chunk) for chunk in chunks]

    def ignored_state(self) -> str | None:
        """Name a kind of state that the model does not read when it is given several tokens, as Mamba 1 does not.

        In 16 bits the check at load can miss that, because it has to allow for rounding.
        """
        numbers = np.arange(8, dtype=np.int32)
        whole = SequenceChunk(numbers, numbers, 1)
        begun = new_cache(self._checkpoint).layers
        self._run(whole.piece(0, 4), begun)
        rest = whole.piece(4, 8)
        usual = self._run(rest, copy.deepcopy(begun))
        for kind in _STATE_KINDS:
            layers = copy.deepcopy(begun)
            states = _tensors_in([getattr(layer, kind, None) for layer in layers])
            for state in states:
                state.uniform_(-1000, 1000, generator=torch.Generator(state.device).manual_seed(0))
            if states and np.array_equal(self._run(rest, layers), usual):
                return kind
        return None

    def _resume(self, chunk: SequenceChunk) -> Floats:
        length = len(chunk.slots)
        first_new = length - len(chunk.tokens)
        self._token_in_slot[chunk.slots[first_new:]] = chunk.tokens
        tokens = self._token_in_slot[chunk.slots]
        state = self._states.latest(chunk.scope, tokens[:first_new])
        start = 0
        if state:
            start = len(state.tokens)
            self._states.add_working(chunk.sequence_id, state)

        ends = {length, *(boundary for boundary in chunk.boundaries if start < boundary < length)}
        if first_new - start > _LONGEST_REPLAY:
            ends.update(range(first_new, start, -self.prefill_chunk))
        whole = replace(chunk, tokens=tokens)
        logits = []
        for end in sorted(ends):
            layers = copy.deepcopy(state.layers) if state else new_cache(self._checkpoint).layers
            logits.append(self._run(whole.piece(start, end), layers))
            state = SavedRecurrentState(chunk.scope, tokens[:end], layers)
            if end in chunk.boundaries:
                self._states.add_boundary(state)
            if end in (first_new, length):
                self._states.add_working(chunk.sequence_id, state)
            start = end
        return np.concatenate(logits)


def _bytes_in(layers: list[Any]) -> int:
    return sum(tensor.nbytes for tensor in _tensors_in([vars(layer) for layer in layers]))


def _tensors_in(holders: list[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(holders) if isinstance(leaf, torch.Tensor)]
