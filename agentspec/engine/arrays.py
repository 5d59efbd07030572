"""The array types that cross the engine's modules."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]


def no_ints() -> Ints:
    return np.empty(0, np.int32)


def common_length(first: Ints, second: Ints) -> int:
    """Return the length of the longest shared prefix."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
