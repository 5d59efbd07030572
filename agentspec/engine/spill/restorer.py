"""Brings a prompt's blocks back from the blob stores, for as long as that beats computing them."""

import logging
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.costs import ForwardPassCostModel, ForwardPassShape
from agentspec.engine.runners.base import ModelRunner
from agentspec.engine.sequence import Sequence
from agentspec.engine.spill.blocks import BLOCK, KvBlobCache, block_keys, rest_of_block, verified_data

log = logging.getLogger(__name__)

_READS_AHEAD = 3
_POLL_SECONDS = 0.01
_HEAD_START = 0.1
"""The share of the time to compute everything that may be spent before any block has come."""
_BACKOFF_FACTOR = 20
"""A store that was too slow is left alone for this many times as long as it wasted."""

_Read = tuple[NDArray[np.uint8] | None, float]


@dataclass(slots=True)
class _KvRestoreJob:
    keys: list[str]
    stores: list[KvBlobCache]
    credit: float
    """The seconds by which loading is ahead of computing."""
    first_run: bool
    reads: deque[Future[_Read]] = field(default_factory=deque)
    since: float = field(default_factory=time.monotonic)
    requested: int = 0
    current_store: KvBlobCache | None = None


class KvRestorer:
    """Loads stored KV into the slots of sequences that are starting.

    Other threads read and check the blocks. Only the engine's thread calls this, and writes to slots.
    """

    def __init__(self, runner: ModelRunner, cost_model: ForwardPassCostModel, stores: list[KvBlobCache]) -> None:
        self._runner = runner
        self._identity = runner.identity
        self._cost_model = cost_model
        self._stores = stores
        self._jobs: dict[Sequence, _KvRestoreJob] = {}
        self._backoff_until: dict[KvBlobCache | None, float] = {}
        self._readers = ThreadPoolExecutor(2, "agentspec-restore")

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._jobs

    def begin(self, sequence: Sequence, *, first_run: bool) -> None:
        stores = [store for store in self._stores if self._backoff_until.get(store, 0) <= time.monotonic()]
        blocks = min(sequence.length // BLOCK, -(-sequence.first_output // BLOCK))
        wanted = min(blocks * BLOCK, sequence.first_output) - sequence.computed
        if stores and wanted > 0:
            keys = block_keys(self._identity, sequence.kv_scope, sequence.tokens)[sequence.computed // BLOCK : blocks]
            job = _KvRestoreJob(keys, stores, _HEAD_START * self._compute_seconds(sequence, wanted), first_run)
            self._jobs[sequence] = job
            self._read_ahead(job, 1)

    def advance(self) -> None:
        """Write the blocks that have arrived to their slots, a few for each sequence."""
        for sequence, job in list(self._jobs.items()):
            if not self._advance(sequence, job):
                self.end(sequence)

    def await_any(self) -> None:
        wait([job.reads[0] for job in self._jobs.values()], _POLL_SECONDS, FIRST_COMPLETED)

    def end(self, sequence: Sequence) -> None:
        job = self._jobs.pop(sequence, None)
        if job:
            for read in job.reads:
                read.cancel()

    def end_all(self) -> None:
        for sequence in list(self._jobs):
            self.end(sequence)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _advance(self, sequence: Sequence, job: _KvRestoreJob) -> bool:
        """Write one sequence's blocks that have arrived, and return whether there are more to wait for."""
        for _ in range(len(job.reads)):
            allowed = job.credit + self._compute_seconds(sequence, BLOCK)
            done = job.reads[0].done()
            if done:
                data, seconds = job.reads.popleft().result()
            else:
                data = None
                seconds = time.monotonic() - job.since
            if data is not None:
                self._write_block(sequence, job, data)
            if seconds > allowed:
                self._backoff_until[job.current_store] = time.monotonic() + _BACKOFF_FACTOR * seconds
                return False
            if data is None:
                return not done
            job.credit = allowed - seconds
            job.since = time.monotonic()
            self._read_ahead(job, _READS_AHEAD)
        return bool(job.reads)

    def _write_block(self, sequence: Sequence, job: _KvRestoreJob, data: NDArray[np.uint8]) -> None:
        slots, first = rest_of_block(sequence)
        self._runner.write_kv(slots, data, first)
        sequence.computed += len(slots)
        if job.first_run:
            sequence.reused = sequence.computed

    def _compute_seconds(self, sequence: Sequence, rows: int) -> float:
        return self._cost_model.seconds([ForwardPassShape(rows, sequence.computed, 0)])

    def _read_ahead(self, job: _KvRestoreJob, count: int) -> None:
        while job.requested < len(job.keys) and len(job.reads) < count:
            job.reads.append(self._readers.submit(self._read, job, job.requested))
            job.requested += 1

    def _read(self, job: _KvRestoreJob, index: int) -> _Read:
        started = time.monotonic()
        key = job.keys[index]
        data = None
        for store in job.stores:
            job.current_store = store
            try:
                stored = store.get(key)
                if stored is None:
                    continue
                data = verified_data(key, stored, BLOCK * self._runner.slot_bytes)
                if data is not None:
                    break
                log.warning("A block of KV in %s is damaged, and is computed again.", store.name)
                # Those after it were written with it, and are about to be computed too.
                store.remove(job.keys[index:])
            except OSError as error:
                log.debug("KV cannot be read from %s: %s", store.name, error)
        return data, time.monotonic() - started
