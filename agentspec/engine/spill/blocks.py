"""The keys and checksums of stored KV blocks, and the protocol of the stores that hold them."""

import hashlib
import json
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from agentspec.engine.arrays import Ints
from agentspec.engine.sequence import Sequence

BLOCK = 64
"""The tokens in a block."""
CHECKSUM_BYTES = 16
_FORMAT = 1


class KvBlobCache(Protocol):
    """Stores bytes by key, within a budget. It is called from several threads, and raises OSError if unusable."""

    name: str
    guaranteed_bytes: int
    """This much of what was used last is never dropped."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None:
        """Store a value. This may drop the least recently used ones."""
        ...

    def renew(self, keys: list[str]) -> list[bool]:
        """Mark these keys as just used, the first as the latest, and return which are there."""
        ...

    def remove(self, keys: list[str]) -> None: ...


def block_keys(identity: str, scope: str, tokens: Ints) -> list[str]:
    """Return each whole block's key: a hash of the model, the caller and every token up to the block's end."""
    chain = hashlib.sha256(json.dumps([_FORMAT, BLOCK, identity, scope]).encode())
    keys = []
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        chain.update(tokens[end - BLOCK : end].astype("<i4").tobytes())
        keys.append(chain.hexdigest()[:40])
    return keys


def with_checksum(key: str, data: NDArray[np.uint8]) -> bytes:
    """Return a block as it is stored: a checksum of its key and data, and then the data."""
    return b"".join([_checksum(key, data.data), data.data])


def verified_data(key: str, stored: bytes, size: int) -> NDArray[np.uint8] | None:
    """Return a stored block's data, or None if it is damaged or was made for another key."""
    data = memoryview(stored)[CHECKSUM_BYTES:]
    if len(data) != size or not stored.startswith(_checksum(key, data)):
        return None
    return np.frombuffer(data, np.uint8)


def _checksum(key: str, data: memoryview) -> bytes:
    checksum = xxh3_128(key.encode())
    checksum.update(data)
    return checksum.digest()


def rest_of_block(sequence: Sequence) -> tuple[Ints, int]:
    """Return the slots that the sequence's next block can fill, and where in the block they begin."""
    first = sequence.computed % BLOCK
    end = min(sequence.computed - first + BLOCK, sequence.first_output)
    return sequence.slots[sequence.computed : end], first
