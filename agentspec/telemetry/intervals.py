"""95% confidence intervals."""

import math
from typing import NamedTuple

_Z = 1.96
_FEWEST = 5


class ConfidenceInterval(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


def proportion(hits: float, total: float) -> ConfidenceInterval:
    """Wilson's interval, which holds for few samples and at 0 and 1."""
    share = hits / total
    room = _Z**2 / total
    middle = share + room / 2
    reach = _Z * math.sqrt(share * (1 - share) / total + room / (4 * total))
    return ConfidenceInterval(share, max(0, (middle - reach) / (1 + room)), min(1, (middle + reach) / (1 + room)))


def ratio(n: float, x: float, y: float, xx: float, xy: float, yy: float) -> ConfidenceInterval:
    """The sum of x over the sum of y, from the sums of n pairs and of their products. By the delta method."""
    value = x / y
    if n < _FEWEST:
        return ConfidenceInterval(value)
    variance = max(0, xx - 2 * value * xy + value**2 * yy) / (n - 1)
    student = _Z + 2.37 / (n - 1) + 3.5 / (n - 1) ** 2  # within 1% of Student's t from 4 degrees of freedom
    reach = student * math.sqrt(variance * n) / y
    return ConfidenceInterval(value, value - reach, value + reach)
