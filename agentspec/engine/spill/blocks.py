"""How a block of KV is named and checked, and what it is kept on."""

import hashlib
import json
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from agentspec.engine.arrays import Ints
from agentspec.engine.sequence import Sequence

BLOCK = 64
"""Tokens."""
CHECKSUM_BYTES = 16
_FORMAT = 1


class BlobStore(Protocol):
    """Bytes by key, within a budget. Called from several threads. Raises OSError when it cannot be used."""

    name: str
    sure_bytes: int
    """This much of what was used last is never dropped."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None:
        """May drop the least recently used."""
        ...

    def renew(self, keys: list[str]) -> list[bool]:
        """Marks these as just used, the first as the latest, and says which are there."""
        ...

    def remove(self, keys: list[str]) -> None: ...


def block_keys(identity: str, scope: str, tokens: Ints) -> list[str]:
    """For each whole block, a hash of the model, the caller and every token up to the block's end."""
    chain = hashlib.sha256(json.dumps([_FORMAT, BLOCK, identity, scope]).encode())
    keys = []
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        chain.update(tokens[end - BLOCK : end].astype("<i4").tobytes())
        keys.append(chain.hexdigest()[:40])
    return keys


def sealed(key: str, data: NDArray[np.uint8]) -> bytes:
    return b"".join([_checksum(key, data.data), data.data])


def unsealed(key: str, stored: bytes, size: int) -> NDArray[np.uint8] | None:
    """None if the block is damaged, or was made for another key."""
    data = memoryview(stored)[CHECKSUM_BYTES:]
    return np.frombuffer(data, np.uint8) if len(data) == size and stored.startswith(_checksum(key, data)) else None


def _checksum(key: str, data: memoryview) -> bytes:
    checksum = xxh3_128(key.encode())
    checksum.update(data)
    return checksum.digest()


def rest_of_block(sequence: Sequence) -> tuple[Ints, int]:
    """The slots that the sequence's next block can fill, and where in the block they begin."""
    first = sequence.computed % BLOCK
    return sequence.slots[sequence.computed : min(sequence.computed - first + BLOCK, sequence.first_output)], first
