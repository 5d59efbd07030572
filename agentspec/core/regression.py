"""Fits costs by least squares, as sums of terms that are never negative."""

import numpy as np
from numpy.typing import NDArray


def nonnegative_fit(terms: NDArray[np.float64], wanted: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a weight for each column of `terms`. A column whose weight would be negative is left out."""
    weights = np.linalg.lstsq(terms, wanted)[0].astype(np.float64)
    if weights.min(initial=0) >= 0:
        return weights
    worst = weights.argmin()
    return np.insert(nonnegative_fit(np.delete(terms, worst, axis=1), wanted), worst, 0)
