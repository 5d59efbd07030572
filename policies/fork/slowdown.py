"""Measures how much a probe slows the reply beside it, from the gaps between the reply's decoding steps."""

_SAME_STEP_SECONDS = 0.001
"""Tokens that were drafted, or sent together, come closer than this."""
_DECAY = 0.95


class ProbeSlowdownEstimator:
    FAILURE_SECONDS = 0.1
    """What a refused probe counts for, so that a server which refuses them all is left alone."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._steps = 0.0

    def note_usual(self, gap: float) -> None:
        """Record a gap between tokens while no probe was running."""
        if gap > _SAME_STEP_SECONDS:
            self._seconds = self._seconds * _DECAY + gap
            self._steps = self._steps * _DECAY + 1

    @property
    def usual_step(self) -> float:
        """The seconds of a step with no probe beside it, or 0 until one has been seen."""
        return self._seconds / self._steps if self._steps else 0

    def excess(self, gap: float) -> float:
        """Return how much longer than usual a gap was. It may be negative, so that noise cancels out."""
        if self._steps and gap > _SAME_STEP_SECONDS:
            return gap - self.usual_step
        return 0
