"""Learns the strong model's latency from its calls, to estimate how long a turn that it skipped would have taken."""

from agentspec.core.events import Usage
from agentspec.core.jsontext import Json

_DECAY = 0.995
_RIDGE = 1e-4
_FULL_TURNS_NEEDED = 3
_TERMS = range(3)


def _terms(usage: Usage) -> tuple[float, float, float]:
    return 1, usage.output_tokens / 100, max(0, usage.input_tokens - usage.cached_tokens) / 1000


class LatencyModel:
    """A linear model of a call's seconds, kept as decaying sums in the dictionary that it is given.

    Seconds are fitted as a fixed start, plus a rate for output, plus a rate for uncached input.
    """

    def __init__(self, sums: Json) -> None:
        self._sums = sums

    def learn(self, usage: Usage, seconds: float, *, full_turn: bool) -> None:
        """Add one call to the sums. `full_turn` means that the model wrote a reply, and not only a verdict."""
        x = _terms(usage)
        seen = {f"x{i}{j}": x[i] * x[j] for i in _TERMS for j in _TERMS}
        seen |= {f"y{i}": x[i] * seconds for i in _TERMS}
        seen |= {"input": usage.input_tokens, "cached": usage.cached_tokens}
        if full_turn:
            seen |= {"turns": 1, "reasoning": usage.reasoning_tokens}
            self._sums["full_turns"] = self._sums.get("full_turns", 0) + 1
        for name, value in seen.items():
            self._sums[name] = self._sums.get(name, 0) * _DECAY + value

    @property
    def known(self) -> bool:
        """Whether enough full turns have been seen. Verdicts alone are too short to show how fast the model writes."""
        return bool(self._sums.get("full_turns", 0) >= _FULL_TURNS_NEEDED)

    @property
    def reasoning_tokens(self) -> int:
        return int(self._sums.get("reasoning", 0) / self._sums.get("turns", 1))

    @property
    def cached_share(self) -> float:
        """The share of input tokens that are cached. Until it is known it is 1, at which speculation saves least."""
        return float(self._sums["cached"] / self._sums["input"]) if self.known else 1

    def seconds(self, usage: Usage) -> float | None:
        """Return the estimated seconds of a call with this usage, or None if too little is known."""
        if not self.known:
            return None
        import numpy as np  # slow to import, and a plain gateway never needs it

        from agentspec.core.regression import nonnegative_fit

        # Only the normal equations are kept. Their Cholesky factor is a small problem with the same solutions.
        products = np.array([[self._sums[f"x{i}{j}"] for j in _TERMS] for i in _TERMS])
        factor = np.linalg.cholesky(products + _RIDGE * np.eye(len(_TERMS)))
        targets = np.linalg.solve(factor, [self._sums[f"y{i}"] for i in _TERMS])
        return float(nonnegative_fit(factor.T, targets) @ _terms(usage))
