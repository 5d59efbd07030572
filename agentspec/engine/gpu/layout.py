"""A pass as one table of integers.

All that differs from pass to pass is in the table, and nothing in a kernel's arguments. So passes that are padded to
the same `KernelLaunchSizes` make the same launches on the same addresses, which is what a CUDA graph needs.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from agentspec.engine import devices
from agentspec.engine.arrays import Ints
from agentspec.engine.gpu.geometry import ModelDimensions
from agentspec.engine.runners.base import SequenceChunk

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
MOST_SPLITS = 64
_KEYS_PER_SPLIT = 128
_FEW_QUERIES = 16
_MANY_QUERIES = 64


class AttentionTile(NamedTuple):
    """Neighbouring rows of one sequence, which attention takes together."""

    first_row: int
    rows: int
    slots_at: int
    """Where the sequence's slots begin among those of the pass."""
    position: int
    """The position of its first row in the sequence."""


@dataclass(frozen=True, slots=True)
class KernelLaunchSizes:
    """The sizes that decide a pass's launches."""

    rows: int
    queries: int
    """The most queries in a tile: one for each row and each query head of a group."""
    tile_rows: int
    programs: int
    """The Triton programs for each KV head. One takes a tile, or a split of a tile's context, or nothing."""
    busy_programs: int
    """Contexts are split until about this many programs have work. With 0 they are never split."""

    @property
    def parts(self) -> int:
        """Return the most that rows times splits can come to."""
        return max(self.rows, min(self.rows, self.tile_rows) * self.busy_programs)

    @property
    def sections(self) -> list[int]:
        """Return the lengths of the table's sections before the slots.

        Each is a multiple of 16 bytes, because Triton compiles anew for another alignment.
        """
        padded_rows = -(-self.rows // 4) * 4
        return [4, padded_rows, padded_rows, padded_rows, padded_rows, 4 * self.programs]


@dataclass(frozen=True, slots=True)
class DeviceBatch:
    """Views of a table on the device."""

    launch: KernelLaunchSizes
    header: torch.Tensor
    """The number of splits, and of rows that are not padding."""
    tokens: torch.Tensor
    positions: torch.Tensor
    targets: torch.Tensor
    """The slot that each row writes."""
    output_rows: torch.Tensor
    tiles: torch.Tensor
    slots: torch.Tensor
    chunks: list[SequenceChunk] | None
    """The pass's chunks, for the torch path. None if the table will be filled again."""

    @classmethod
    def over(
        cls, table: torch.Tensor, launch: KernelLaunchSizes, chunks: list[SequenceChunk] | None = None
    ) -> "DeviceBatch":
        header, *by_row, tiles, slots = torch.split(table, [*launch.sections, len(table) - sum(launch.sections)])
        tokens, positions, targets, output_rows = (section[: launch.rows] for section in by_row)
        return cls(launch, header, tokens, positions, targets, output_rows, tiles, slots, chunks)


class BatchLayout:
    """Chooses a pass's launch sizes, and writes its table."""

    def __init__(self, geometry: ModelDimensions, spare_slot: int, device: torch.device) -> None:
        """Set up the layout. Padding writes its KV to `spare_slot`, which nothing reads."""
        processors = 4
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._group = geometry.group
        # Without tensor cores a large tile's sums do not fit in registers.
        self._most_queries = _MANY_QUERIES if devices.triton_uses_tensor_cores(device) else _FEW_QUERIES
        self._vocabulary = geometry.vocabulary
        self._spare_slot = spare_slot
        self._busy_programs = max(1, 2 * processors // geometry.kv_heads)

    def bucket(self, rows: int) -> KernelLaunchSizes | None:
        """Return the smallest fixed sizes that hold these rows, however they are divided among sequences."""
        for size in BUCKETS:
            if size >= rows:
                return self._launch_sizes(size, max(size, self._busy_programs), self._busy_programs)
        return None

    def frame(self, chunks: list[SequenceChunk]) -> KernelLaunchSizes:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        return self.bucket(rows) or self._launch_sizes(rows, len(chunks) + rows // self._tile(rows)[1], 0)

    def table(self, chunks: list[SequenceChunk], launch: KernelLaunchSizes) -> Ints:
        starts = [0, *accumulate(launch.sections)]
        table = np.zeros(starts[-1] + sum(len(chunk.slots) for chunk in chunks), np.int32)
        header, tokens, positions, targets, output_rows, tile_fields, slots = np.split(table, starts[1:])
        targets[:] = self._spare_slot
        tiles: list[AttentionTile] = []
        row = outputs = slots_at = 0
        for chunk in chunks:
            count = len(chunk.tokens)
            length = len(chunk.slots)
            first = length - count
            own = slice(row, row + count)
            tokens[own] = chunk.tokens
            positions[own] = np.arange(first, length)
            targets[own] = chunk.slots[first:]
            output_rows[outputs : outputs + chunk.outputs] = np.arange(own.stop - chunk.outputs, own.stop)
            slots[slots_at : slots_at + length] = chunk.slots
            for at in range(0, count, launch.tile_rows):
                tiles.append(AttentionTile(row + at, min(launch.tile_rows, count - at), slots_at, first + at))
            row = own.stop
            outputs += chunk.outputs
            slots_at += length
        if tokens.max() >= self._vocabulary:  # on a card, an index out of range is fatal
            raise ValueError(f"token {tokens.max()} is in the tokenizer, but not in the model's embeddings")
        tile_fields[: 4 * len(tiles)] = [field for tile in tiles for field in tile]
        worthwhile = max((len(chunk.slots) for chunk in chunks), default=0) // _KEYS_PER_SPLIT
        programs_per_tile = launch.busy_programs // max(1, len(tiles))
        splits = max(1, min(programs_per_tile, worthwhile, MOST_SPLITS))
        header[:2] = splits, row
        return table

    def _launch_sizes(self, rows: int, programs: int, busy_programs: int) -> KernelLaunchSizes:
        return KernelLaunchSizes(rows, *self._tile(rows), programs, busy_programs)

    def _tile(self, rows: int) -> tuple[int, int]:
        few = rows * self._group <= _FEW_QUERIES
        queries = max(_FEW_QUERIES if few else self._most_queries, 1 << (self._group - 1).bit_length())
        return queries, queries // self._group
