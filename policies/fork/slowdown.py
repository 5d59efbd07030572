"""How much a probe slows the reply beside it, from the gaps between the reply's steps."""

_SAME_STEP_SECONDS = 0.001
"""Tokens that were drafted, or sent together, come closer than this."""
_KEEP = 0.95


class ProbeSlowdown:
    FAILURE_SECONDS = 0.1
    """What a refused probe counts for, so that a server which refuses them all is left alone."""

    def __init__(self) -> None:
        self._seconds = self._steps = 0.0

    def note_usual(self, gap: float) -> None:
        if gap > _SAME_STEP_SECONDS:
            self._seconds = self._seconds * _KEEP + gap
            self._steps = self._steps * _KEEP + 1

    @property
    def usual_step(self) -> float:
        """The seconds of a step with no probe beside it, or 0 until one has been seen."""
        return self._seconds / self._steps if self._steps else 0

    def excess(self, gap: float) -> float:
        """May be negative, so that noise cancels out."""
        return gap - self.usual_step if self._steps and gap > _SAME_STEP_SECONDS else 0
