"""Ends a model's reasoning when its budget of tokens is spent, so that there is room for the answer."""

import codecs
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from agentspec.adapters.backends.local.formats import ReasoningMarkers
from agentspec.adapters.backends.local.prompt import TokenizedPrompt
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.engine.grammar import GrammarMatcher

_TAIL_BYTES = 64


@dataclass(frozen=True, slots=True)
class _ThinkingBudgetState:
    phase: Literal["before", "reasoning", "after"]
    tail: bytes = b""
    """The last bytes of this phase's text."""
    spent: int = 0
    forced: tuple[int, ...] = ()
    """The tokens that must come next."""


class ThinkingBudgetGrammar(GrammarMatcher):
    """A grammar that allows only the closing marker once the budget is spent. The markers count toward it."""

    def __init__(
        self, grammar: GrammarMatcher, prompt: TokenizedPrompt, markers: ReasoningMarkers, vocabulary: Vocabulary
    ) -> None:
        super().__init__(*grammar.ways)
        self._vocabulary = vocabulary
        self._opening = markers.opening.strip().encode()
        self._closing = markers.closing.encode()
        self._ending = markers.closing
        if prompt.budget:
            self._ending = markers.padding + markers.closing
        self._allowance = (prompt.budget or 0) - len(vocabulary.encode_within(self._ending))
        start = _ThinkingBudgetState("reasoning" if prompt.thinking else "before")
        self._state = self._read(start, prompt.begun.encode(errors="replace"))

    def allows(self, tokens: list[int]) -> bool:
        state = self._state
        for token in tokens:
            if state.forced and token != state.forced[0]:
                return False
            state = self._state_after(state, token)
        return super().allows(tokens)

    def next_tokens(self) -> NDArray[np.bool_]:
        allowed = super().next_tokens()
        if self._state.forced:
            return np.asarray(np.arange(len(allowed)) == self._state.forced[0])
        return allowed

    def along(self, draft: list[int]) -> list[NDArray[np.bool_]]:
        state = self._state
        masks = super().along(draft)
        self._state = state
        return masks

    def advance(self, token: int) -> None:
        super().advance(token)
        self._state = self._state_after(self._state, token)

    def _state_after(self, state: _ThinkingBudgetState, token: int) -> _ThinkingBudgetState:
        if state.phase == "after":
            return state
        state = replace(state, spent=state.spent + 1, forced=state.forced[1:])
        return self._read(state, self._vocabulary.visible_spelling(token))

    def _read(self, state: _ThinkingBudgetState, written: bytes) -> _ThinkingBudgetState:
        text = state.tail + written
        if state.phase == "before":
            text = text.lstrip()
            if not text.startswith(self._opening):
                if self._opening.startswith(text):
                    return replace(state, tail=text)
                return _ThinkingBudgetState("after")
            text = text.removeprefix(self._opening)
        if self._closing in text:
            return _ThinkingBudgetState("after")
        state = replace(state, phase="reasoning", tail=text[-_TAIL_BYTES:])
        if state.forced or state.spent < self._allowance or _splits_a_character(state.tail):
            return state
        return replace(state, forced=tuple(self._vocabulary.encode_within(self._rest_of_ending(state.tail))))

    def _rest_of_ending(self, tail: bytes) -> str:
        """Return the text that closes the reasoning. The model may have begun the closing marker by itself."""
        for size in range(len(self._closing) - 1, 0, -1):
            if tail.endswith(self._closing[:size]):
                return self._closing[size:].decode()
        return self._ending


def _splits_a_character(text: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(text)
    return bool(decoder.getstate()[0])
