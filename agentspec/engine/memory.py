"""Tracks who holds each KV slot: nobody, the prefix cache, or one running sequence."""

from collections.abc import Iterable

import numpy as np

from agentspec.engine.arrays import Ints, no_ints
from agentspec.engine.radix import CachedPrefix, RadixCache
from agentspec.engine.runners.base import RecurrentModelRunner
from agentspec.engine.sequence import Sequence
from agentspec.engine.slots import FreeKvSlots
from agentspec.engine.spill.blocks import BLOCK
from agentspec.engine.spill.host import HostKvCache
from agentspec.engine.spill.writer import KvSpillWriter

# Sequences grow by this many slots at a time, so that those decoding together do not interleave.
GROWTH = 32
_MIN_TOKENS_FOR_STATE = 64
_STALE_SECONDS = 300
"""KV that has not been used for this long is worth less than that of a prompt which is expected."""


class KvSlotAllocator:
    """Allocates KV slots to sequences, and evicts from the prefix cache when too few are free."""

    def __init__(
        self,
        capacity: int,
        *,
        prefix_cache: bool = True,
        writer: KvSpillWriter | None = None,
        host: HostKvCache | None = None,
        recurrent: RecurrentModelRunner | None = None,
    ) -> None:
        self.capacity = capacity
        self.prefix_cache = prefix_cache
        self._free = FreeKvSlots(capacity)
        self._cache = RadixCache()
        self._writer = writer
        self._host_cache = host
        self._recurrent = recurrent

    @property
    def available(self) -> int:
        return self._free.count + self._cache.evictable

    @property
    def takes_idle_work(self) -> bool:
        """Return whether KV can be computed ahead. A recurrent model's would displace a request's saved state."""
        return self.prefix_cache and self._recurrent is None

    def attach(self, sequence: Sequence) -> None:
        """Start the sequence from its longest cached prefix. For a recurrent model, that ends at a saved state."""
        prefix = self._cache.match(sequence.kv_scope, sequence.tokens[: sequence.first_output])
        if self._recurrent:
            cached = len(prefix.slots)
            resumable = self._recurrent.resumable(sequence.kv_scope, sequence.tokens[:cached])
            if cached - resumable >= _MIN_TOKENS_FOR_STATE:
                # Two prompts have parted here, so a third may too.
                sequence.boundaries |= {cached}
            prefix = self._cache.match(sequence.kv_scope, sequence.tokens[:resumable])
        self._share(sequence, prefix)
        sequence.slots = prefix.slots
        sequence.computed = len(prefix.slots)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Give the sequence slots for `length` tokens, if they can be had without pre-empting another."""
        missing = length - len(sequence.slots)
        if missing > self.available:
            return False
        if missing > 0:
            count = min(missing + GROWTH - 1, self.available, sequence.max_length - len(sequence.slots))
            self._evict_for(count)
            sequence.slots = np.concatenate([sequence.slots, self._free.take(count)])
        return True

    def grow_idle(self, sequence: Sequence, length: int) -> bool:
        """Give idle work slots for `length` tokens, if enough are free or stale."""
        missing = length - len(sequence.slots)
        self._evict_for(missing, _STALE_SECONDS)
        if missing > self._free.count:
            return False
        sequence.slots = np.concatenate([sequence.slots, self._free.take(missing)])
        return True

    def restore_from_host(self, sequence: Sequence) -> None:
        """Fill the sequence's new slots with whatever KV host memory has for its tokens."""
        if self._host_cache:
            self._host_cache.restore(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Hand what the sequence has computed to the prefix cache, for others to share."""
        if not self.prefix_cache:
            return
        computed = sequence.computed
        own = sequence.slots
        prefix = self._cache.insert(sequence.kv_scope, sequence.tokens[:computed], own[:computed])
        self._free.give_back(own[:computed][own[:computed] != prefix.slots])
        self._share(sequence, prefix)
        sequence.slots = np.concatenate([prefix.slots, own[computed:]])
        whole = computed // BLOCK * BLOCK
        if self._writer and sequence.parent is None and whole > sequence.offered:
            self._writer.offer(sequence.kv_scope, sequence.tokens[:whole], prefix.slots[:whole])
            sequence.offered = whole

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self._free.give_back(_own_slots(sequence))
        self._share(sequence, None)
        sequence.slots = no_ints()
        sequence.computed = 0

    def release_idle(self, sequence: Sequence) -> None:
        """Cache what idle work has computed, as just stale, so that it is evicted before any KV in recent use.

        It is not saved to the blob stores until a request has used it.
        """
        computed = sequence.computed
        prefix = self._cache.insert(sequence.kv_scope, sequence.tokens[:computed], sequence.slots[:computed])
        self._free.give_back(sequence.slots[computed:])
        self._share(sequence, prefix, _STALE_SECONDS)
        self._share(sequence, None, _STALE_SECONDS)
        sequence.slots = no_ints()
        sequence.computed = 0

    def census(self, running: Iterable[Sequence]) -> dict[str, Ints]:
        """List every slot by its holder. Each slot appears exactly once, unless there is a bug."""
        nodes = list(self._cache.nodes())
        pinned = [node.slots for node in nodes if node.pins]
        return {
            "free": self._free.all(),
            "cached": np.concatenate([no_ints(), *(node.slots for node in nodes if not node.pins)]),
            "in use": np.concatenate([no_ints(), *pinned, *map(_own_slots, running)]),
        }

    def _evict_for(self, count: int, min_age: float = 0) -> None:
        """Evict until `count` slots are free, sparing what was used in the last `min_age` seconds."""
        if count <= self._free.count:
            return
        on_evict = self._host_cache.keep if self._host_cache else None
        evicted = self._cache.evict(count - self._free.count, on_evict, min_age)
        if self._writer:
            self._writer.before_reuse(evicted, wait=self._host_cache is None)
        self._free.give_back(evicted)

    def _share(self, sequence: Sequence, prefix: CachedPrefix | None, age: float = 0) -> None:
        if prefix is not None:
            self._cache.pin(prefix)
        if sequence.shared is not None:
            self._cache.unpin(sequence.shared, age)
        sequence.shared = prefix


def _own_slots(sequence: Sequence) -> Ints:
    shared = len(sequence.shared.slots) if sequence.shared else 0
    return sequence.slots[shared:]
