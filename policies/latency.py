"""How the strong model behaves, learned from its work: what a turn that it did not take would have taken."""

from agentspec.core.events import Usage
from agentspec.core.jsontext import Json

_KEEP = 0.995
_RIDGE = 1e-4
_FULL_TURNS_NEEDED = 3
_TERMS = range(3)


def _terms(usage: Usage) -> tuple[float, float, float]:
    return 1, usage.output_tokens / 100, max(0, usage.input_tokens - usage.cached_tokens) / 1000


class LatencyModel:
    """A view of fading sums. Seconds are fitted as a start, plus a rate for output, plus a rate for uncached input."""

    def __init__(self, sums: Json) -> None:
        self._sums = sums

    def learn(self, usage: Usage, seconds: float, *, full_turn: bool) -> None:
        """`full_turn`: it wrote a reply, and not only a verdict."""
        x = _terms(usage)
        seen = {f"x{i}{j}": x[i] * x[j] for i in _TERMS for j in _TERMS} | {f"y{i}": x[i] * seconds for i in _TERMS}
        seen |= {"input": usage.input_tokens, "cached": usage.cached_tokens}
        if full_turn:
            seen |= {"turns": 1, "reasoning": usage.reasoning_tokens}
            self._sums["full_turns"] = self._sums.get("full_turns", 0) + 1
        for name, value in seen.items():
            self._sums[name] = self._sums.get(name, 0) * _KEEP + value

    @property
    def known(self) -> bool:
        """Verdicts alone are too short to show how fast it writes."""
        return bool(self._sums.get("full_turns", 0) >= _FULL_TURNS_NEEDED)

    @property
    def reasoning_tokens(self) -> int:
        return int(self._sums.get("reasoning", 0) / self._sums.get("turns", 1))

    @property
    def cached_share(self) -> float:
        """Until it is known, the share under which speculation saves least."""
        return float(self._sums["cached"] / self._sums["input"]) if self.known else 1

    def seconds(self, usage: Usage) -> float | None:
        if not self.known:
            return None
        import numpy as np  # slow to import, and a plain gateway never needs it

        from agentspec.core.regression import nonnegative_fit

        # Only the normal equations are kept. Their Cholesky factor is a small problem with the same solutions.
        products = np.array([[self._sums[f"x{i}{j}"] for j in _TERMS] for i in _TERMS])
        factor = np.linalg.cholesky(products + _RIDGE * np.eye(len(_TERMS)))
        wanted = np.linalg.solve(factor, [self._sums[f"y{i}"] for i in _TERMS])
        return float(nonnegative_fit(factor.T, wanted) @ _terms(usage))
