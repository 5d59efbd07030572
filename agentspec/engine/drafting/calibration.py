"""Turns what a source claims into the chance that its guess is accepted, by logistic regression on its record."""

import math
from operator import mul

from agentspec.engine.drafting.base import TokenProposal

_LEARNING_RATE = 0.02

Evidence = tuple[float, ...]


def evidence(guess: TokenProposal, others: list[TokenProposal]) -> Evidence:
    """Return the regression's features for a guess. `others` are the other sources' guesses at the same position."""
    claim = min(max(guess.probability, 0.01), 0.99)
    support = max((other.probability for other in others if other.token == guess.token), default=0)
    dissent = max((other.probability for other in others if other.token != guess.token), default=0)
    return 1, math.log(claim / (1 - claim)), math.log(guess.matched), 2 * support, 2 * dissent


class AcceptanceCalibration:
    def __init__(self) -> None:
        # A claim is first taken as it is, moved by what the other sources say.
        self._weights = [0.0, 1.0, 0.0, 0.5, -0.5]

    def chance(self, features: Evidence, offset: float) -> float:
        """Return the chance that a guess with this evidence is accepted.

        `offset` is how much better than usual the source is doing on this sequence, in log odds.
        """
        log_odds = offset + sum(map(mul, self._weights, features))
        clamped = min(max(log_odds, -30), 30)
        return 1 / (1 + math.exp(-clamped))

    def learn(self, features: Evidence, surprise: float) -> None:
        """Take one gradient step. `surprise` is 1 for a right guess or else 0, less the chance that it was given."""
        step = _LEARNING_RATE * surprise
        self._weights = [weight + step * value for weight, value in zip(self._weights, features, strict=True)]
