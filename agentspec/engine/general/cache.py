"""A transformers cache whose keys and values lie in the engine's slots."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache

from agentspec.engine.checkpoint import Checkpoint

_KV_ALONE = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


def new_cache(checkpoint: Checkpoint) -> Any:
    return DynamicCache(config=checkpoint.config)


def is_recurrent(layers: list[Any]) -> bool:
    """Return whether any of a cache's layers keeps more than a key and a value for each token."""
    return any(type(layer).__name__ not in _KV_ALONE for layer in layers)


class KvSlotTensors:
    """Each layer's keys and values, as [head, slot, dimension]. A layer gets its room when it first writes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._tensors: dict[tuple[int, str], torch.Tensor] = {}

    @property
    def slot_bytes(self) -> int:
        return sum(tensor[:, 0].nbytes for tensor in self._tensors.values())

    def resize(self, capacity: int) -> None:
        """Make room for this many tokens, and forget those that it holds."""
        self.capacity = capacity
        for name, old in self._tensors.items():
            self._tensors[name] = old.new_empty(len(old), capacity, old.shape[2])

    def extend(self, name: tuple[int, str], rows: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Write [1, head, row, dimension] to the last of these slots, and give the contents of them all."""
        _, heads, count, dimensions = rows.shape
        if name not in self._tensors:
            self._tensors[name] = rows.new_empty(heads, self.capacity, dimensions)
        tensor = self._tensors[name]
        tensor[:, slots[-count:]] = rows[0]
        return tensor.index_select(1, slots)[None]

    def read(self, slots: torch.Tensor) -> NDArray[np.uint8]:
        parts = [tensor[:, slots].flatten().view(torch.uint8) for tensor in self._tensors.values()]
        return torch.cat(parts).cpu().numpy()

    def write(self, slots: torch.Tensor, data: NDArray[np.uint8], first: int) -> None:
        """Fill these slots with the tokens that `read` gave, from the `first` on."""
        count = len(data) // self.slot_bytes
        parts = torch.tensor(data).split([count * tensor[:, 0].nbytes for tensor in self._tensors.values()])
        for tensor, part in zip(self._tensors.values(), parts, strict=True):
            tokens = part.view(tensor.dtype).view(len(tensor), count, -1)
            tensor[:, slots] = tokens[:, first : first + len(slots)].to(tensor.device)


class SlotBackedTransformersCache(DynamicCache):  # type: ignore[misc]
    """The cache for one pass over one sequence. The model builds its own masks and attends in its own way."""

    def __init__(self, layers: list[Any], pool: KvSlotTensors, slots: torch.Tensor, rows: int) -> None:
        """Set up the cache. `slots` are those of the whole sequence, and the last `rows` are new.

        `layers` hold any recurrent state.
        """
        super().__init__()
        self.layers = layers
        self.layer_class_to_replicate = None
        self._pool = pool
        self._slots = slots
        self._past = len(slots) - rows
        self._updated: set[int] = set()
        self._has_sliding_mask = False

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *unused: Any, **unread: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        visible = self._slots[self._first_visible(layer_idx) :]
        self._updated.add(layer_idx)
        all_keys = self._pool.extend((layer_idx, "keys"), keys, visible)
        all_values = self._pool.extend((layer_idx, "values"), values, visible)
        return all_keys, all_values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return len(self._slots) if layer_idx in self._updated else self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        # Any `sliding_window` in a config makes layers count as sliding, even if the model ignores it. Only where
        # other layers do not slide is a question about a sliding one sure to be for a sliding mask.
        if self._slides(layer_idx) and not all(self.is_sliding):
            self._has_sliding_mask = True
        first = self._first_visible(layer_idx)
        return len(self._slots) - first, first

    def _slides(self, layer_idx: int) -> bool:
        return layer_idx < len(self.layers) and getattr(self.layers[layer_idx], "is_sliding", False)

    def _first_visible(self, layer_idx: int) -> int:
        """Return the first position that the layer's mask shows. Leaving out earlier keys only saves time."""
        if not (self._has_sliding_mask and self._slides(layer_idx)):
            return 0
        return max(0, self._past + 1 - int(self.layers[layer_idx].sliding_window))
