"""Constrained decoding: limits a sequence's tokens to those that fit a grammar."""

from functools import reduce

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray


class GrammarMatcher:
    """Tracks which tokens may follow those picked so far."""

    def __init__(self, *ways: list[LLMatcher]) -> None:
        """Take alternative lists of matchers. A text fits if it fits every matcher of some alternative."""
        self.ways = list(ways)

    def allows(self, tokens: list[int]) -> bool:
        return any(all(_allows(matcher, tokens) for matcher in way) for way in self.ways)

    def next_tokens(self) -> NDArray[np.bool_]:
        """Return a mask of the tokens that may come next."""
        by_way = [reduce(np.logical_and, map(_next_tokens, way)) for way in self.ways]
        return reduce(np.logical_or, by_way)

    def along(self, draft: list[int]) -> list[NDArray[np.bool_]]:
        """Return the mask of next tokens here and after each drafted token, as far as the draft fits.

        The grammar is left in the state that it was in.
        """
        masks = [self.next_tokens()]
        ways = self.ways
        advanced = []
        for token in draft:
            if not masks[-1][token]:
                break
            self.advance(token)
            advanced += [matcher for way in self.ways for matcher in way]
            masks.append(self.next_tokens())
        for matcher in advanced:
            matcher.rollback(1)
            _check(matcher)
        self.ways = ways
        return masks

    def advance(self, token: int) -> None:
        if len(self.ways) > 1:
            self.ways = [way for way in self.ways if all(_allows(matcher, [token]) for matcher in way)]
        for way in self.ways:
            for matcher in way:
                matcher.consume_token(token)
                _check(matcher)


def _allows(matcher: LLMatcher, tokens: list[int]) -> bool:
    if matcher.is_stopped():  # llguidance then validates nothing, not even an end token
        return len(tokens) == 1 and bool(_next_tokens(matcher)[tokens[0]])
    allowed = matcher.validate_tokens(tokens) == len(tokens)
    _check(matcher)
    return allowed


def _next_tokens(matcher: LLMatcher) -> NDArray[np.bool_]:
    allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    _check(matcher)
    return allowed


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ValueError(f"the schema cannot be followed: {matcher.get_error().splitlines()[0]}")
