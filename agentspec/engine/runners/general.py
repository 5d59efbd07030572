"""Runs any decoder class of transformers over our slots, on any device, one sequence at a time."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.general.cache import KvSlotTensors, SlotBackedTransformersCache, new_cache
from agentspec.engine.runners.base import SMALLEST_CACHE, SequenceChunk

# Raise it with any change to the pool's layout: stored KV must then be a miss.
_LAYOUT = 2
_MOST_SCORES = 40_000_000
"""The attention scores of one call of the model. It may hold a few copies, which must fit in the plan's reserve."""
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class TransformersRunner:
    def __init__(self, checkpoint: Checkpoint, model: Any, precision: str, capacity: int, kv_bytes: int) -> None:
        """Set up the runner. `capacity` is lowered if that many tokens turn out to need more than `kv_bytes`."""
        self._checkpoint = checkpoint
        self._model = model
        self._precision = precision
        self._device = model.get_input_embeddings().weight.device
        self._arguments = inspect.signature(model.forward).parameters
        # Eager attention holds every head's scores at once. torch's fused one holds only the mask.
        self._scoring_heads = 1
        if model.config.get_text_config(decoder=True)._attn_implementation == "eager":
            self._scoring_heads = getattr(checkpoint.config.per_layer_config[0], "num_attention_heads", 1)
        self.description = f"{precision} weights, transformers' {type(model).__name__} on {self._device}"
        self.prefill_chunk = 256 if self._device.type == "cpu" else 2048
        self.short_window = checkpoint.short_window

        # One token shows what the model keeps.
        self._pool = KvSlotTensors(1)
        self._layers = new_cache(checkpoint).layers
        self._run(SequenceChunk(np.zeros(1, np.int32), np.zeros(1, np.int32), 1), self._layers)
        _refuse_own_state(model)
        self.slot_bytes = max(1, self._pool.slot_bytes)
        self.capacity = min(capacity, max(SMALLEST_CACHE, kv_bytes // self.slot_bytes))
        self._pool.resize(self.capacity)

    @cached_property
    def identity(self) -> str:
        return f"general {_LAYOUT} {self._precision} {self._device.type} {self._checkpoint.weights_digest()}"

    def forward(self, chunks: list[SequenceChunk]) -> list[Floats]:
        return [self._run(chunk, self._layers) for chunk in chunks]

    def read_kv(self, slots: Ints) -> NDArray[np.uint8]:
        return self._pool.read(self._indexes(slots))

    def write_kv(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        self._pool.write(self._indexes(slots), data, first)

    def _run(self, chunk: SequenceChunk, layers: list[Any]) -> Floats:
        """Run one chunk. Any recurrent state in `layers` is brought up to its end."""
        length = len(chunk.slots)
        rows = max(1, _MOST_SCORES // (self._scoring_heads * length))
        starts = range(length - len(chunk.tokens), length, rows)
        return np.concatenate([self._call_model(chunk.piece(at, min(at + rows, length)), layers) for at in starts])

    @torch.no_grad()
    def _call_model(self, chunk: SequenceChunk, layers: list[Any]) -> Floats:
        rows = len(chunk.tokens)
        length = len(chunk.slots)
        cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), None)
        if cache_argument is None:
            raise TypeError("it takes no cache of transformers' usual kind")
        arguments: dict[str, Any] = {
            cache_argument: SlotBackedTransformersCache(layers, self._pool, self._indexes(chunk.slots), rows)
        }
        optional = {
            "position_ids": torch.arange(length - rows, length, device=self._device)[None],
            "logits_to_keep": max(1, chunk.outputs),
        }
        arguments |= {name: value for name, value in optional.items() if name in self._arguments}
        rotation = self._rotating_as_long() if chunk.long else nullcontext()
        with rotation:
            logits = self._model(input_ids=self._indexes(chunk.tokens)[None], use_cache=True, **arguments).logits[0]
        wanted: Floats = logits[len(logits) - chunk.outputs :].float().cpu().numpy()
        return wanted

    @contextmanager
    def _rotating_as_long(self) -> Iterator[None]:
        """Make the model use its long rotation.

        LongRoPE goes by the highest position of a pass, so the first chunks of a long prompt show it one more.
        """
        rotary = self._model.get_decoder().rotary_emb
        rotate = rotary.forward

        def with_far_position(hidden: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
            far = position_ids.new_full((1, 1), self.short_window or 0)
            return tuple(part[:, :-1] for part in rotate(hidden, torch.cat([position_ids, far], dim=1)))

        rotary.forward = with_far_position
        try:
            yield
        finally:
            del rotary.forward

    def _indexes(self, numbers: Ints) -> torch.Tensor:
        return torch.as_tensor(numbers, dtype=torch.long, device=self._device)


def _refuse_own_state(model: Any) -> None:
    """Refuse a model that has put state in its modules. In 16 bits the check at load could take that for rounding."""
    for module in model.modules():
        for name, value in vars(module).items():
            if "state" in name and isinstance(value, torch.Tensor):
                raise TypeError(f"it keeps state of its own, in {type(module).__name__}.{name}")
