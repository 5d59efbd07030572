"""transformers' own model classes over our slot pool: the path for any device, and the reference."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.runners.base import Span, by_span

_ATTENTION = "agentspec_slots"


@dataclass(frozen=True, slots=True)
class _Pass:
    cache: torch.Tensor
    """[layer, keys or values, kv head, slot, dimension]"""
    new_slots: torch.Tensor
    sequences: list[tuple[int, torch.Tensor]]
    """Each sequence's count of new rows, and all its slots."""


class GeneralRunner:
    def __init__(self, checkpoint: Checkpoint, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        self.capacity = capacity
        self.description = f"{str(dtype).removeprefix('torch.')} weights, torch on {device}"
        self.prefill_chunk = 256 if device.type == "cpu" else 2048
        self._checkpoint, self._device = checkpoint, device
        AttentionInterface.register(_ATTENTION, _attend)
        model: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, dtype=dtype, attn_implementation=_ATTENTION, use_safetensors=True
        )
        self._model = model.to(device).eval()
        shape = (checkpoint.layers, 2, checkpoint.kv_heads, capacity, checkpoint.head_dim)
        self._cache = torch.empty(shape, dtype=dtype, device=device)
        self.slot_bytes = self._cache[:, :, :, 0].nbytes

    @cached_property
    def identity(self) -> str:
        return f"general {self._cache.dtype} {self._device.type} {self._checkpoint.weights_digest()}"

    @torch.inference_mode()
    def forward(self, spans: list[Span]) -> list[Floats]:
        positions = [np.arange(len(span.slots) - len(span.tokens), len(span.slots)) for span in spans]
        sequences = [(len(span.tokens), self._indexes(span.slots)) for span in spans]
        new_slots = torch.cat([slots[-rows:] for rows, slots in sequences])
        logits = self._model(
            input_ids=self._indexes(np.concatenate([span.tokens for span in spans]))[None],
            position_ids=self._indexes(np.concatenate(positions))[None],
            logits_to_keep=self._indexes(_output_rows(spans)),
            use_cache=False,
            slot_pass=_Pass(self._cache, new_slots, sequences),
        ).logits
        return by_span(logits[0].float().cpu().numpy(), spans)

    def read_kv(self, slots: Ints) -> NDArray[np.uint8]:
        return self._cache[:, :, :, self._indexes(slots)].flatten().view(torch.uint8).cpu().numpy()

    def write_kv(self, slots: Ints, data: NDArray[np.uint8], first: int) -> None:
        tokens = torch.tensor(data).view(self._cache.dtype).view(*self._cache.shape[:3], -1, self._cache.shape[4])
        self._cache[:, :, :, self._indexes(slots)] = tokens[:, :, :, first : first + len(slots)].to(self._device)

    def _indexes(self, numbers: Any) -> torch.Tensor:
        return torch.as_tensor(numbers, dtype=torch.long, device=self._device)


def _output_rows(spans: list[Span]) -> list[int]:
    ends = accumulate(len(span.tokens) for span in spans)
    return [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.outputs, end)]


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    slot_pass: _Pass,
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Tensors come as [1, head, row, dimension], with all sequences' rows end to end."""
    keys, values = slot_pass.cache[module.layer_idx]
    keys[:, slot_pass.new_slots] = key[0]
    values[:, slot_pass.new_slots] = value[0]
    mixed = []
    queries = torch.split(query, [rows for rows, _ in slot_pass.sequences], dim=2)
    for own_query, (rows, slots) in zip(queries, slot_pass.sequences, strict=True):
        positions = torch.arange(len(slots), device=slots.device)
        distance = positions[-rows:, None] - positions
        visible = (distance >= 0) & (distance < (sliding_window or len(slots)))
        mixed.append(
            scaled_dot_product_attention(
                own_query, keys[None, :, slots], values[None, :, slots], visible, scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(mixed, dim=2).transpose(1, 2), None
