"""A pass as one table of integers.

All that differs from pass to pass is in the table, and nothing in a kernel's arguments. So passes that are padded to
one frame make the same launches on the same addresses, which is what a CUDA graph needs.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from agentspec.engine.arrays import Ints
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.runners.base import SequenceChunk

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
MOST_SPLITS = 64
_KEYS_A_SPLIT = 128
_FEW_QUERIES = 16
_MANY_QUERIES = 64


class AttentionTile(NamedTuple):
    """Neighbouring rows of one sequence, which attention takes together."""

    first_row: int
    rows: int
    slots_at: int
    """Where the sequence's slots begin among those of the pass."""
    position: int
    """Of its first row."""


@dataclass(frozen=True, slots=True)
class LaunchSizes:
    """The sizes that decide a pass's launches."""

    rows: int
    queries: int
    """The most in a tile: one for each row and each query head of a group."""
    tile_rows: int
    programs: int
    """For each KV head. One takes a tile, or a split of a tile's context, or nothing."""
    busy_programs: int
    """Contexts are split until about this many have work. 0: never."""

    @property
    def parts(self) -> int:
        """The most that rows times splits can come to."""
        return max(self.rows, min(self.rows, self.tile_rows) * self.busy_programs)

    @property
    def sections(self) -> list[int]:
        """The table's lengths up to the slots, each in whole 16 bytes: Triton compiles anew for another alignment."""
        return [4, *[-(-self.rows // 4) * 4] * 4, 4 * self.programs]


@dataclass(frozen=True, slots=True)
class DeviceBatch:
    """Views of a table on the device."""

    frame: LaunchSizes
    header: torch.Tensor
    """The number of splits, and of rows that are not padding."""
    tokens: torch.Tensor
    positions: torch.Tensor
    targets: torch.Tensor
    """The slot that each row writes."""
    output_rows: torch.Tensor
    tiles: torch.Tensor
    slots: torch.Tensor
    spans: list[SequenceChunk] | None
    """For the torch path. None if the table will be filled again."""

    @classmethod
    def over(cls, table: torch.Tensor, frame: LaunchSizes, spans: list[SequenceChunk] | None = None) -> "DeviceBatch":
        header, *by_row, tiles, slots = torch.split(table, [*frame.sections, len(table) - sum(frame.sections)])
        tokens, positions, targets, output_rows = (section[: frame.rows] for section in by_row)
        return cls(frame, header, tokens, positions, targets, output_rows, tiles, slots, spans)


class BatchLayout:
    def __init__(self, geometry: ModelDimensions, spare_slot: int, device: torch.device) -> None:
        """Padding writes its KV to `spare_slot`, which nothing reads."""
        processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
        self._group = geometry.group
        self._vocabulary = geometry.vocabulary
        self._spare_slot = spare_slot
        self._busy_programs = max(1, 2 * processors // geometry.kv_heads)

    def bucket(self, rows: int) -> LaunchSizes | None:
        """The smallest fixed frame that holds these rows, however they are divided among sequences."""
        size = next((size for size in BUCKETS if size >= rows), None)
        return self._frame(size, max(size, self._busy_programs), self._busy_programs) if size else None

    def frame(self, spans: list[SequenceChunk]) -> LaunchSizes:
        rows = sum(len(span.tokens) for span in spans)
        return self.bucket(rows) or self._frame(rows, len(spans) + rows // self._tile(rows)[1], 0)

    def table(self, spans: list[SequenceChunk], frame: LaunchSizes) -> Ints:
        starts = [0, *accumulate(frame.sections)]
        table = np.zeros(starts[-1] + sum(len(span.slots) for span in spans), np.int32)
        header, tokens, positions, targets, output_rows, tile_fields, slots = np.split(table, starts[1:])
        targets[:] = self._spare_slot
        tiles: list[AttentionTile] = []
        row = outputs = slots_at = 0
        for span in spans:
            count = len(span.tokens)
            length = len(span.slots)
            first = length - count
            own = slice(row, row + count)
            tokens[own] = span.tokens
            positions[own] = np.arange(first, length)
            targets[own] = span.slots[first:]
            output_rows[outputs : outputs + span.outputs] = np.arange(own.stop - span.outputs, own.stop)
            slots[slots_at : slots_at + length] = span.slots
            for at in range(0, count, frame.tile_rows):
                tiles.append(AttentionTile(row + at, min(frame.tile_rows, count - at), slots_at, first + at))
            row = own.stop
            outputs = outputs + span.outputs
            slots_at = slots_at + length
        if tokens.max() >= self._vocabulary:  # on a card, an index out of range is fatal
            raise ValueError(f"token {tokens.max()} is in the tokenizer, but not in the model's embeddings")
        tile_fields[: 4 * len(tiles)] = [field for tile in tiles for field in tile]
        worthwhile = max((len(span.slots) for span in spans), default=0) // _KEYS_A_SPLIT
        header[:2] = max(1, min(frame.busy_programs // max(1, len(tiles)), worthwhile, MOST_SPLITS)), row
        return table

    def _frame(self, rows: int, programs: int, busy_programs: int) -> LaunchSizes:
        return LaunchSizes(rows, *self._tile(rows), programs, busy_programs)

    def _tile(self, rows: int) -> tuple[int, int]:
        few = rows * self._group <= _FEW_QUERIES
        queries = max(_FEW_QUERIES if few else _MANY_QUERIES, 1 << (self._group - 1).bit_length())
        return queries, queries // self._group
