"""Copies cached KV to the blob stores, on a thread of its own, and preferably while the engine is idle."""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from agentspec.engine.arrays import Ints
from agentspec.engine.runners.base import ModelRunner
from agentspec.engine.spill.blocks import BLOCK, CHECKSUM_BYTES, KvBlobCache, block_keys, with_checksum

log = logging.getLogger(__name__)

_WAIT_FOR_IDLE = 10
_WAIT_TO_EVICT = 1
_WAIT_TO_CLOSE = 20
_PAUSE_AFTER_STALL = 60
_MAX_WAITING = 256


@dataclass(eq=False, slots=True)
class _UnsavedKvPrefix:
    scope: str
    tokens: Ints
    slots: Ints
    due: float = field(default_factory=lambda: time.monotonic() + _WAIT_FOR_IDLE)
    lost: bool = False
    """Some of its slots have gone to another sequence."""


class KvSpillWriter:
    """Saves cached prefixes in the background. It reads the slots in place, so it must be told of each eviction."""

    def __init__(self, runner: ModelRunner, stores: list[KvBlobCache]) -> None:
        self._runner = runner
        self._identity = runner.identity
        self._stores = stores
        self._waiting: deque[_UnsavedKvPrefix] = deque()
        self._changed = threading.Condition()
        self._engine_busy = self._hurried = self._closed = False
        self._stalled_until = 0.0
        self._failing: set[str] = set()
        threading.Thread(target=self._run, name="agentspec-spill", daemon=True).start()

    def offer(self, scope: str, tokens: Ints, slots: Ints) -> None:
        """Queue a prefix to be saved. The slots must be the prefix cache's."""
        with self._changed:
            if len(self._waiting) < _MAX_WAITING:
                self._waiting.append(_UnsavedKvPrefix(scope, tokens.copy(), slots.copy()))
                self._changed.notify_all()

    def set_engine_state(self, *, busy: bool) -> None:
        if busy != self._engine_busy:
            with self._changed:
                self._engine_busy = busy
                self._changed.notify_all()

    def before_reuse(self, slots: Ints, *, wait: bool = True) -> None:
        """Wait a moment for what is unsaved in these slots to be saved, unless that has lately been in vain."""
        with self._changed:
            touched = [prefix for prefix in self._waiting if not prefix.lost and np.isin(prefix.slots, slots).any()]
            if not touched:
                return
            may_wait = wait and time.monotonic() > self._stalled_until
            saved = self._finish(touched, _WAIT_TO_EVICT if may_wait else 0)
            if may_wait and not saved:
                self._stalled_until = time.monotonic() + _PAUSE_AFTER_STALL

    def flush(self, seconds: float = _WAIT_TO_CLOSE) -> None:
        """Wait for the queued prefixes to be saved, and give up those that are not saved in this time."""
        with self._changed:
            self._finish(list(self._waiting), seconds)

    def close(self) -> None:
        with self._changed:
            self.flush()
            self._closed = True
            self._changed.notify_all()

    def _finish(self, prefixes: list[_UnsavedKvPrefix], seconds: float) -> bool:
        self._hurried = True
        self._changed.notify_all()
        saved = self._changed.wait_for(lambda: not any(prefix in self._waiting for prefix in prefixes), seconds)
        self._hurried = False
        for prefix in prefixes:
            prefix.lost = True
        return saved

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                prefix = self._waiting[0]
            try:
                if not prefix.lost:
                    self._save(prefix)
            except Exception:
                log.exception("KV could not be saved")
            with self._changed:
                self._waiting.popleft()
                self._changed.notify_all()

    def _save(self, prefix: _UnsavedKvPrefix) -> None:
        keys = block_keys(self._identity, prefix.scope, prefix.tokens)
        for store in self._stores:
            try:
                # A block is of use only after all those before it, so a store takes the first that fit.
                fitting = store.guaranteed_bytes // (BLOCK * self._runner.slot_bytes + CHECKSUM_BYTES)
                self._save_to(store, prefix, keys[:fitting])
                self._failing.discard(store.name)
            except OSError as error:
                if store.name not in self._failing:
                    log.warning("KV is not being saved to %s: %s", store.name, error)
                self._failing.add(store.name)

    def _save_to(self, store: KvBlobCache, prefix: _UnsavedKvPrefix, keys: list[str]) -> None:
        self._wait_until_idle_or_due(prefix)
        for index, present in enumerate(store.renew(keys)):
            if not present:
                self._wait_until_idle_or_due(prefix)
                data = self._runner.read_kv(prefix.slots[index * BLOCK : (index + 1) * BLOCK])
                # Checked after the copy: the engine marks a prefix before it writes to any of its slots.
                if prefix.lost:
                    break
                store.put(keys[index], with_checksum(keys[index], data))
        store.renew(keys)

    def _wait_until_idle_or_due(self, prefix: _UnsavedKvPrefix) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._hurried or not self._engine_busy, prefix.due - time.monotonic())
