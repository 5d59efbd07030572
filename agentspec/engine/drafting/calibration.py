"""Turns what a source claims into the chance that its guess is accepted, by logistic regression on its record."""

import math
from operator import mul

from agentspec.engine.drafting.base import TokenProposal

_LEARNING_RATE = 0.02

Evidence = tuple[float, ...]


def evidence(guess: TokenProposal, others: list[TokenProposal]) -> Evidence:
    """`others`: what the other sources guess at the same position."""
    claim = min(max(guess.probability, 0.01), 0.99)
    support = max((other.probability for other in others if other.token == guess.token), default=0)
    dissent = max((other.probability for other in others if other.token != guess.token), default=0)
    return 1, math.log(claim / (1 - claim)), math.log(guess.matched), 2 * support, 2 * dissent


class AcceptanceCalibration:
    def __init__(self) -> None:
        # A claim is first taken as it is, moved by what the other sources say.
        self._weights = [0.0, 1.0, 0.0, 0.5, -0.5]

    def chance(self, seen: Evidence, offset: float) -> float:
        """`offset`: how much better than usual the source is doing on this sequence, in log odds."""
        return 1 / (1 + math.exp(-min(max(offset + sum(map(mul, self._weights, seen)), -30), 30)))

    def learn(self, seen: Evidence, surprise: float) -> None:
        """`surprise`: 1 if the guess was right, less the chance that it was given."""
        step = _LEARNING_RATE * surprise
        self._weights = [weight + step * value for weight, value in zip(self._weights, seen, strict=True)]
