"""Picks a token from a row of logits.

The random number for a token depends only on the seed and the token's position. A draft is accepted when it
equals the pick, so drafting changes neither the distribution nor, for a given seed, the text.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.arrays import Floats, Ints
from agentspec.engine.grammar import GrammarMatcher

NOT_FINITE = "the model produced logits that are not finite"
_MIN_TEMPERATURE = 1e-5


class SampledToken(NamedTuple):
    token: int
    logprob: float | None = None
    """The log probability under the model's own distribution: before temperature, penalties and truncation."""
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class TokenSampler:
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
    min_p: float = 0
    """Tokens that are less likely than this share of the likeliest are left out, after temperature."""
    repetition_penalty: float = 1
    """Divides the positive logits of tokens in the prompt or the reply, and multiplies their negative ones."""

    def pick(
        self,
        logits: Floats,
        position: int,
        written: Ints,
        grammar: GrammarMatcher | None = None,
        prompted: Ints | None = None,
    ) -> SampledToken:
        """Sample the token at this position.

        `written` is the reply so far and `prompted` has the prompt's tokens. Both are for the penalties.
        """
        scores = self._adjusted(logits, written, prompted)
        token = self._choose(scores, position, attempt=0)
        # Checking one token is far cheaper than listing all that fit, and leaves a valid reply as it was.
        if grammar and not grammar.allows([token]):
            token = self._choose(np.where(grammar.next_tokens(), scores, -np.inf), position, attempt=1)
        if self.logprobs is None:
            return SampledToken(token)
        logprobs = logits - logits.max()
        logprobs -= np.log(np.exp(logprobs).sum())
        alternatives = tuple((int(other), float(logprobs[other])) for other in _largest(logprobs, self.logprobs))
        return SampledToken(token, float(logprobs[token]), alternatives)

    @property
    def greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE

    @property
    def takes_largest(self) -> bool:
        """Return whether a pick is the largest logit and nothing more, unless that token is banned or ungrammatical."""
        penalises = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return self.greedy and not (penalises or self.logit_bias) and self.logprobs is None

    @property
    def truncates(self) -> bool:
        return bool(self.top_k) or self.top_p < 1

    def uniforms(self, position: int) -> tuple[float, float]:
        """Return the random numbers for the first draw, and for a second if the grammar refuses the first."""
        first, second = np.random.default_rng([self.seed % 2**64, position]).random(2)
        return first, second

    def adjustments(self, written: Ints) -> tuple[Ints, Floats] | None:
        """Return tokens, and what is added to the logit of each. A token may come twice."""
        changes = dict(self.logit_bias)
        if len(written) == 0:
            changes |= dict.fromkeys(self.banned_first, -np.inf)
        penalises = self.presence_penalty or self.frequency_penalty
        if not (changes or penalises):
            return None
        penalised = written if penalises else written[:0]
        repeated, counts = np.unique(penalised, return_counts=True)
        penalties = self.presence_penalty + self.frequency_penalty * counts
        tokens = np.concatenate([np.fromiter(changes, np.int32), repeated])
        return tokens, np.concatenate([list(changes.values()), -penalties], dtype=np.float32)

    def repeats(self, written: Ints, prompted: Ints | None) -> Ints | None:
        """Return the tokens to which `repetition_penalty` applies. One that comes twice is still penalised once."""
        if self.repetition_penalty == 1:
            return None
        if prompted is None:
            return written
        return np.concatenate([prompted, written])

    def _adjusted(self, logits: Floats, written: Ints, prompted: Ints | None) -> Floats:
        repeats = self.repeats(written, prompted)
        adjustments = self.adjustments(written)
        if repeats is None and adjustments is None:
            return logits
        scores = logits.copy()
        if repeats is not None:
            penalty = np.float32(self.repetition_penalty)
            before = logits[repeats]
            scores[repeats] = np.where(before > 0, before / penalty, before * penalty)
        if adjustments is not None:
            np.add.at(scores, *adjustments)
        return scores

    def _choose(self, scores: Floats, position: int, attempt: int) -> int:
        best = int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise FloatingPointError(NOT_FINITE)
        if self.greedy:
            return best
        return self._draw(scores - scores[best], self.uniforms(position)[attempt])

    def _draw(self, scores: Floats, uniform: float) -> int:
        weights = np.exp(scores / np.float32(self.temperature))
        if self.min_p:
            weights[weights < np.float32(self.min_p)] = 0  # the likeliest token weighs 1
        candidates = self._candidates(weights)
        if candidates is not None:
            weights = weights[candidates]
        cumulative = np.cumsum(weights, dtype=np.float64)
        index = int(cumulative.searchsorted(uniform * cumulative[-1], side="right"))
        return index if candidates is None else int(candidates[index])

    def _candidates(self, weights: Floats) -> NDArray[np.intp] | None:
        """Return the tokens that top_k and then top_p leave, or None for all."""
        if not self.truncates:
            return None
        # Sorting a whole vocabulary is slow, and the nucleus is usually small.
        ranked = _largest(weights, self.top_k or 256)
        eligible = weights[ranked] if self.top_k else weights
        wanted = self.top_p * eligible.sum(dtype=np.float64)
        if weights[ranked].sum(dtype=np.float64) < wanted:
            ranked = _largest(weights, len(weights))
        return ranked[: np.cumsum(weights[ranked], dtype=np.float64).searchsorted(wanted) + 1]


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """Return the indexes of the largest values, largest first."""
    if count == 0:
        return np.empty(0, np.intp)
    count = min(count, len(values))
    chosen = np.argpartition(values, -count)[-count:]
    return chosen[np.lexsort((chosen, -values[chosen]))]
