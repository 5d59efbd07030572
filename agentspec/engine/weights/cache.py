"""Packed weights in a file that later starts map, and that processes share.

The file holds the arrays, each at a multiple of 64 bytes; a JSON index; the index's length in 8 bytes; and the
XXH3-128 of all that.
"""

import json
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_128

from agentspec.engine.checkpoint import Checkpoint
from agentspec.engine.weights.packed import Arrays, Named

log = logging.getLogger(__name__)

REFERENCE = "reference"
"""The array of transformers' logits for the check at load. Its last digits vary by machine, so the digest omits it."""

_FORMAT = 3
_ALIGNMENT = 64
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 16
_ABANDONED_SECONDS = 3600
_DISK_LEFT_FREE = 10**9


@dataclass(frozen=True, slots=True)
class PackedWeights:
    arrays: Arrays
    digest: str
    """A hash of the arrays alone, so it is the same wherever the checkpoint lies."""

    @classmethod
    def in_memory(cls, named: Named) -> "PackedWeights":
        arrays = {name: array.copy() for name, array in named}
        digest = xxh3_128()
        for name, array in arrays.items():
            if name != REFERENCE:
                digest.update(array.data)
        return cls(arrays, digest.hexdigest())


class WeightCache:
    def __init__(self, folder: Path, lifetime_seconds: float) -> None:
        self._folder = folder
        self._lifetime = lifetime_seconds

    def load(self, checkpoint: Checkpoint, precision: str, size: int, pack: Callable[[], Named]) -> PackedWeights:
        """Map a model's packed weights from their file, first writing it if it is absent or stale.

        `size` is about how many bytes `pack` gives.
        """
        source = Path(checkpoint.name).expanduser()
        model = os.fsencode(source.resolve()) if source.exists() else checkpoint.name.encode()
        path = self._folder / f"{xxh3_128(model).hexdigest()}-{precision}.packed"
        stamp = f"{_FORMAT} {checkpoint.stamp}"
        found = _mapped(path, stamp)
        if found:
            with suppress(OSError):
                path.touch()
            self._sweep()
            return found
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            self._sweep()
            if shutil.disk_usage(self._folder).free < size + _DISK_LEFT_FREE:
                raise OSError(0, "too little room on the disk")
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".part", delete=False) as part:
                try:
                    _write(part.file, stamp, pack())  # type: ignore[arg-type]
                    Path(part.name).replace(path)
                finally:
                    Path(part.name).unlink(missing_ok=True)
        except OSError as error:
            log.warning(
                "Cannot keep packed weights in %s (%s), so each start packs them.", self._folder, error.strerror
            )
        return _mapped(path, stamp) or PackedWeights.in_memory(pack())

    def _sweep(self) -> None:
        for pattern, lifetime in (("*.packed", self._lifetime), ("*.part", _ABANDONED_SECONDS)):
            for path in self._folder.glob(pattern):
                with suppress(OSError):
                    if time.time() - path.stat().st_mtime > lifetime:
                        path.unlink()


def _write(file: BinaryIO, stamp: str, named: Named) -> None:
    checksum = xxh3_128()
    digest = xxh3_128()
    places = {}

    def add(data: bytes | memoryview) -> None:
        checksum.update(data)
        file.write(data)

    for name, array in named:
        places[name] = (array.dtype.str, array.shape, file.tell())
        if name != REFERENCE:
            digest.update(array.data)
        add(array.data)
        add(bytes(-array.nbytes % _ALIGNMENT))
    index = json.dumps({"stamp": stamp, "digest": digest.hexdigest(), "arrays": places}).encode()
    add(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
    file.write(checksum.digest())
    file.flush()


def _mapped(path: Path, stamp: str) -> PackedWeights | None:
    """Map a file of packed weights. Return None if it is absent, damaged, or made from other weights."""
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    with suppress(AttributeError, OSError):  # only on Linux
        memory.madvise(mmap.MADV_HUGEPAGE)
    content = memoryview(memory)[:-_CHECKSUM_BYTES]
    # This also brings the weights into memory, which the first request would otherwise wait for.
    if xxh3_128(content).digest() != memory[-_CHECKSUM_BYTES:]:
        log.warning("%s is damaged, and is made again.", path)
        return None
    length = int.from_bytes(content[-_LENGTH_BYTES:], "little")
    index = json.loads(bytes(content[-_LENGTH_BYTES - length : -_LENGTH_BYTES]))
    if index["stamp"] != stamp:
        return None
    arrays = {name: np.ndarray(shape, kind, memory, at) for name, (kind, shape, at) in index["arrays"].items()}
    return PackedWeights(arrays, index["digest"])
