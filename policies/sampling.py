"""Picks a share of a run of turns."""

_GOLDEN = (5**0.5 - 1) / 2


class TurnSampler:
    """Steps of the golden ratio: more even than chance, and never in step with an agent's loop."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._place = 0.0

    def picks(self, at_most: float = 1) -> bool:
        """`at_most` lowers the share for this turn."""
        self._place = (self._place + _GOLDEN) % 1
        return self._place < min(self._share, at_most)
