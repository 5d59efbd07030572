"""Holds a sequence to a grammar."""

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray


class Grammar:
    """Stands at the end of the tokens picked so far."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def allows(self, tokens: list[int]) -> bool:
        if self._matcher.is_stopped():  # llguidance then validates nothing, not even an end token
            return len(tokens) == 1 and bool(self.next_tokens()[tokens[0]])
        allowed = self._matcher.validate_tokens(tokens) == len(tokens)
        self._check()
        return allowed

    def next_tokens(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._check()
        return allowed

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the schema cannot be followed: {self._matcher.get_error().splitlines()[0]}")
