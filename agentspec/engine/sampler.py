"""Picks a token from a row of logits.

The random number for a token depends only on the seed and the token's position. A draft is accepted when it
equals the pick, so drafting changes neither the distribution nor, for a given seed, the text.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.grammar import Grammar

_COLDEST = 1e-5


@dataclass(frozen=True, slots=True)
class Pick:
    token: int
    logprob: float | None = None
    """Under the model's own distribution: before temperature, penalties and truncation."""
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Sampler:
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    seed: int = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    banned_first: tuple[int, ...] = ()
    """Tokens that the reply may not begin with."""
    logprobs: int | None = None

    def pick(self, logits: Floats, position: int, written: Ints, grammar: Grammar | None = None) -> Pick:
        """`written` is the reply so far, for the penalties."""
        scores = self._adjusted(logits, written)
        token = self._choose(scores, position, attempt=0)
        # Checking one token is far cheaper than listing all that fit, and leaves a valid reply as it was.
        if grammar and not grammar.allows([token]):
            token = self._choose(np.where(grammar.next_tokens(), scores, -np.inf), position, attempt=1)
        if self.logprobs is None:
            return Pick(token)
        logprobs = logits - logits.max()
        logprobs -= np.log(np.exp(logprobs).sum())
        alternatives = tuple((int(other), float(logprobs[other])) for other in _largest(logprobs, self.logprobs))
        return Pick(token, float(logprobs[token]), alternatives)

    def _adjusted(self, logits: Floats, written: Ints) -> Floats:
        banned = () if len(written) else self.banned_first
        if not (banned or self.logit_bias or self.presence_penalty or self.frequency_penalty):
            return logits
        scores = logits.copy()
        scores[list(banned)] = -np.inf
        for token, bias in self.logit_bias.items():
            scores[token] += bias
        tokens, counts = np.unique(written, return_counts=True)
        scores[tokens] -= self.presence_penalty + self.frequency_penalty * counts
        return scores

    def _choose(self, scores: Floats, position: int, attempt: int) -> int:
        best = int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise FloatingPointError("the model produced logits that are not finite")
        if self.temperature < _COLDEST:
            return best
        return self._draw(
            scores - scores[best], np.random.default_rng([self.seed % 2**64, position]).random(2)[attempt]
        )

    def _draw(self, scores: Floats, uniform: float) -> int:
        weights = np.exp(scores / np.float32(self.temperature))
        candidates = self._candidates(weights)
        cumulative = np.cumsum(weights if candidates is None else weights[candidates], dtype=np.float64)
        index = int(cumulative.searchsorted(uniform * cumulative[-1], side="right"))
        return index if candidates is None else int(candidates[index])

    def _candidates(self, weights: Floats) -> NDArray[np.intp] | None:
        """The tokens that top_k and then top_p leave, or None for all."""
        if not self.top_k and self.top_p >= 1:
            return None
        # Sorting a whole vocabulary is slow, and the nucleus is usually small.
        ranked = _largest(weights, self.top_k or 256)
        wanted = self.top_p * (weights[ranked] if self.top_k else weights).sum(dtype=np.float64)
        if weights[ranked].sum(dtype=np.float64) < wanted:
            ranked = _largest(weights, len(weights))
        return ranked[: np.cumsum(weights[ranked], dtype=np.float64).searchsorted(wanted) + 1]


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """Indexes of the largest values, largest first."""
    if count == 0:
        return np.empty(0, np.intp)
    count = min(count, len(values))
    chosen = np.argpartition(values, -count)[-count:]
    return chosen[np.lexsort((chosen, -values[chosen]))]
