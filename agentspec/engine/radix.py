"""The prefix cache: a radix tree from token prefixes to the slots that hold their KV."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from agentspec.engine.arrays import Ints, common_length, no_ints

# The first token of an edge. Below the root it comes with a scope, which keeps callers apart.
Key = int | tuple[str, int]
EvictionCallback = Callable[[str, Ints, Ints, int], object]
"""Is called with a prefix's scope, tokens and slots, and the position from which it is about to be cut."""


@dataclass(eq=False, slots=True)
class RadixNode:
    key: Key
    tokens: Ints
    slots: Ints
    parent: "RadixNode | None"
    children: dict[Key, "RadixNode"] = field(default_factory=dict)
    pins: int = 0
    last_used: float = -math.inf

    def __lt__(self, other: "RadixNode") -> bool:
        return self.last_used < other.last_used


@dataclass(frozen=True, slots=True)
class CachedPrefix:
    """A path from the root. Its slots are safe from eviction while it is pinned."""

    end: RadixNode
    slots: Ints


class RadixCache:
    def __init__(self) -> None:
        self.evictable = 0
        self._root = RadixNode(0, no_ints(), no_ints(), None)

    def match(self, scope: str, tokens: Ints) -> CachedPrefix:
        """Return the longest cached prefix of these tokens."""
        node = self._root
        found = 0
        runs = [no_ints()]
        while found < len(tokens):
            child = node.children.get(_key(scope, tokens, found))
            if child is None:
                break
            shared = common_length(child.tokens, tokens[found:])
            if shared != len(child.tokens):
                child = _split(node, child, shared)
            node = child
            found += shared
            runs.append(node.slots)
        return CachedPrefix(node, np.concatenate(runs))

    def insert(self, scope: str, tokens: Ints, slots: Ints) -> CachedPrefix:
        """Cache these tokens. Where some are cached already, the result has the older slots."""
        known = self.match(scope, tokens)
        found = len(known.slots)
        if found == len(tokens):
            return known
        leaf = RadixNode(_key(scope, tokens, found), tokens[found:].copy(), slots[found:].copy(), known.end)
        known.end.children[leaf.key] = leaf
        self.evictable += len(leaf.slots)
        return CachedPrefix(leaf, np.concatenate([known.slots, leaf.slots]))

    def pin(self, prefix: CachedPrefix) -> None:
        for node in _path(prefix.end):
            if node.pins == 0:
                self.evictable -= len(node.slots)
            node.pins += 1

    def unpin(self, prefix: CachedPrefix, age: float = 0) -> None:
        """Let go of a prefix, which counts as used `age` seconds ago, unless it has been used since."""
        used = perf_counter() - age
        for node in _path(prefix.end):
            node.pins -= 1
            node.last_used = max(node.last_used, used)
            if node.pins == 0:
                self.evictable += len(node.slots)

    def evict(self, wanted: int, on_evict: EvictionCallback | None = None, min_age: float = 0) -> Ints:
        """Give up `wanted` slots, from the tails of the least recently used prefixes.

        Those used in the last `min_age` seconds are kept, even if that leaves too few.
        """
        cutoff = perf_counter() - min_age
        leaves = [node for node in self.nodes() if not node.children and not node.pins]
        heapq.heapify(leaves)
        freed = [no_ints()]
        while wanted > 0 and leaves and leaves[0].last_used <= cutoff:
            leaf = heapq.heappop(leaves)
            kept = max(0, len(leaf.slots) - wanted)
            if on_evict:
                _report_eviction(leaf, kept, on_evict)
            freed.append(leaf.slots[kept:])
            wanted -= len(freed[-1])
            self.evictable -= len(freed[-1])
            leaf.tokens = leaf.tokens[:kept]
            leaf.slots = leaf.slots[:kept]
            parent = leaf.parent
            if kept == 0 and parent:
                del parent.children[leaf.key]
                if parent is not self._root and not parent.children and not parent.pins:
                    heapq.heappush(leaves, parent)
        return np.concatenate(freed)

    def nodes(self) -> Iterator[RadixNode]:
        waiting = list(self._root.children.values())
        while waiting:
            node = waiting.pop()
            waiting += node.children.values()
            yield node


def _key(scope: str, tokens: Ints, at: int) -> Key:
    return int(tokens[at]) if at else (scope, int(tokens[0]))


def _report_eviction(leaf: RadixNode, kept: int, on_evict: EvictionCallback) -> None:
    path = list(_path(leaf))[::-1]
    tokens = np.concatenate([node.tokens for node in path])
    slots = np.concatenate([node.slots for node in path])
    top = path[0].key
    if isinstance(top, tuple):
        on_evict(top[0], tokens, slots, len(slots) - len(leaf.slots) + kept)


def _split(parent: RadixNode, node: RadixNode, at: int) -> RadixNode:
    """Put a new node above `node`, so that prefixes which end at `node` stay valid."""
    head = RadixNode(node.key, node.tokens[:at].copy(), node.slots[:at].copy(), parent, {}, node.pins, node.last_used)
    node.key = int(node.tokens[at])
    node.tokens = node.tokens[at:]
    node.slots = node.slots[at:]
    node.parent = head
    parent.children[head.key] = head
    head.children[node.key] = node
    return head


def _path(node: RadixNode) -> Iterator[RadixNode]:
    while node.parent is not None:
        yield node
        node = node.parent
