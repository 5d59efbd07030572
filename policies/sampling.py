"""Picks a given share of the turns."""

_GOLDEN = (5**0.5 - 1) / 2


class TurnSampler:
    """Picks turns by steps of the golden ratio: more evenly than chance, and never in step with an agent's loop."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._position = 0.0

    def picks(self, at_most: float = 1) -> bool:
        """Return whether the next turn is picked. `at_most` lowers the share for this turn."""
        self._position = (self._position + _GOLDEN) % 1
        return self._position < min(self._share, at_most)
