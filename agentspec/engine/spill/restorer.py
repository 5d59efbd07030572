"""Brings a prompt's blocks back from the shelves, for as long as that beats computing them."""

import logging
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.costs import PassCostModel, PassShape
from agentspec.engine.runners.base import ModelRunner
from agentspec.engine.sequence import Sequence
from agentspec.engine.spill.blocks import BLOCK, BlobStore, block_keys, rest_of_block, unsealed

log = logging.getLogger(__name__)

_READS_AHEAD = 3
_POLL_SECONDS = 0.01
_HEAD_START = 0.1
"""The share of the time to compute everything that may be spent before any block has come."""
_REST_FACTOR = 20
"""A shelf that was too slow is left alone for this many times as long as it wasted."""

_Read = tuple[NDArray[np.uint8] | None, float]


@dataclass(slots=True)
class _RestoreJob:
    keys: list[str]
    shelves: list[BlobStore]
    credit: float
    """The seconds by which loading is ahead of computing."""
    first_run: bool
    reads: deque[Future[_Read]] = field(default_factory=deque)
    since: float = field(default_factory=time.monotonic)
    requested: int = 0
    asking: BlobStore | None = None


class KvRestorer:
    """Other threads read and check the blocks. Only the engine's thread calls this, and writes to slots."""

    def __init__(self, runner: ModelRunner, curve: PassCostModel, shelves: list[BlobStore]) -> None:
        self._runner = runner
        self._identity = runner.identity
        self._curve = curve
        self._shelves = shelves
        self._restores: dict[Sequence, _RestoreJob] = {}
        self._resting_until: dict[BlobStore | None, float] = {}
        self._readers = ThreadPoolExecutor(2, "agentspec-restore")

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._restores

    def begin(self, sequence: Sequence, *, first_run: bool) -> None:
        shelves = [shelf for shelf in self._shelves if self._resting_until.get(shelf, 0) <= time.monotonic()]
        blocks = min(sequence.length // BLOCK, -(-sequence.first_output // BLOCK))
        if shelves and (wanted := min(blocks * BLOCK, sequence.first_output) - sequence.computed) > 0:
            keys = block_keys(self._identity, sequence.kv_scope, sequence.tokens)[sequence.computed // BLOCK : blocks]
            restore = _RestoreJob(keys, shelves, _HEAD_START * self._computing(sequence, wanted), first_run)
            self._restores[sequence] = restore
            self._read_ahead(restore, 1)

    def advance(self) -> None:
        """Takes in the blocks that have come, a few for each sequence."""
        for sequence, restore in list(self._restores.items()):
            if not self._advance(sequence, restore):
                self.end(sequence)

    def await_any(self) -> None:
        wait([restore.reads[0] for restore in self._restores.values()], _POLL_SECONDS, FIRST_COMPLETED)

    def end(self, sequence: Sequence) -> None:
        if restore := self._restores.pop(sequence, None):
            for read in restore.reads:
                read.cancel()

    def end_all(self) -> None:
        for sequence in list(self._restores):
            self.end(sequence)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _advance(self, sequence: Sequence, restore: _RestoreJob) -> bool:
        """False once there is no more to wait for."""
        for _ in range(len(restore.reads)):
            allowed = restore.credit + self._computing(sequence, BLOCK)
            done = restore.reads[0].done()
            data, seconds = restore.reads.popleft().result() if done else (None, time.monotonic() - restore.since)
            if data is not None:
                self._take_in(sequence, restore, data)
            if seconds > allowed:
                self._resting_until[restore.asking] = time.monotonic() + _REST_FACTOR * seconds
                return False
            if data is None:
                return not done
            restore.credit = allowed - seconds
            restore.since = time.monotonic()
            self._read_ahead(restore, _READS_AHEAD)
        return bool(restore.reads)

    def _take_in(self, sequence: Sequence, restore: _RestoreJob, data: NDArray[np.uint8]) -> None:
        slots, first = rest_of_block(sequence)
        self._runner.write_kv(slots, data, first)
        sequence.computed += len(slots)
        if restore.first_run:
            sequence.reused = sequence.computed

    def _computing(self, sequence: Sequence, rows: int) -> float:
        return self._curve.seconds([PassShape(rows, sequence.computed, 0)])

    def _read_ahead(self, restore: _RestoreJob, count: int) -> None:
        while restore.requested < len(restore.keys) and len(restore.reads) < count:
            restore.reads.append(self._readers.submit(self._read, restore, restore.requested))
            restore.requested += 1

    def _read(self, restore: _RestoreJob, index: int) -> _Read:
        started = time.monotonic()
        key = restore.keys[index]
        data = None
        for shelf in restore.shelves:
            restore.asking = shelf
            try:
                if (stored := shelf.get(key)) is None:
                    continue
                if (data := unsealed(key, stored, BLOCK * self._runner.slot_bytes)) is not None:
                    break
                log.warning("A block of KV in %s is damaged, and is computed again.", shelf.name)
                # Those after it were written with it, and are about to be computed too.
                shelf.remove(restore.keys[index:])
            except OSError as error:
                log.debug("KV cannot be read from %s: %s", shelf.name, error)
        return data, time.monotonic() - started
