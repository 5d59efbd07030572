"""Turns what a source claims into the chance that its guess is accepted, by logistic regression on its record."""

import math
from collections import defaultdict
from operator import mul

from agentspec.engine.drafting.base import TokenProposal

_LEARNING_RATE = 0.01
_TOKEN_RATE = 0.4
_RUN_RATE = 0.1
_RUN_LOG_ODDS = 3.0

Evidence = tuple[float, ...]


def evidence(guess: TokenProposal, others: list[TokenProposal]) -> Evidence:
    """Return the regression's features for a guess. `others` are the other sources' guesses at the same position."""
    claim = min(max(guess.probability, 0.01), 0.99)
    support = dissent = 0.0
    for other in others:
        if other.token == guess.token:
            support = max(support, other.probability)
        else:
            dissent = max(dissent, other.probability)
    return 1, math.log(claim / (1 - claim)), math.log(guess.matched), math.log(guess.places), 2 * support, 2 * dissent


class AcceptanceCalibration:
    def __init__(self) -> None:
        # A claim is first taken as it is, moved by what the other sources say.
        self._weights = [0.0, 1.0, 0.0, 0.0, 0.5, -0.5]

    def chance(self, features: Evidence, offset: float) -> float:
        """Return the chance that a guess with this evidence is accepted.

        `offset` is how much better than usual such a guess does on this sequence, in log odds.
        """
        return _logistic(offset + sum(map(mul, self._weights, features)))

    def learn(self, features: Evidence, surprise: float) -> None:
        """Take one gradient step. `surprise` is 1 for a right guess or else 0, less the chance that it was given."""
        step = _LEARNING_RATE * surprise
        self._weights = [weight + step * value for weight, value in zip(self._weights, features, strict=True)]


class TokenCalibration:
    """Learns which tokens are guessed well, and after which. A word's second half is; what follows a line is not."""

    def __init__(self) -> None:
        self._of: defaultdict[int, float] = defaultdict(float)
        self._after: defaultdict[int, float] = defaultdict(float)
        self._run = _RUN_LOG_ODDS

    def offset(self, previous: int, token: int) -> float:
        return self._after[previous] + self._of[token]

    def run_chance(self, previous: int, token: int) -> float:
        """Return the chance that a copy goes on with this token."""
        return _logistic(self._run + self._after[previous] + self._of[token])

    def learn(self, previous: int, token: int, surprise: float) -> None:
        self._after[previous] += _TOKEN_RATE * surprise
        self._of[token] += _TOKEN_RATE * surprise

    def learn_run(self, previous: int, token: int, surprise: float) -> None:
        self._run += _RUN_RATE * surprise
        self.learn(previous, token, surprise)


def _logistic(log_odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(log_odds / 2)
