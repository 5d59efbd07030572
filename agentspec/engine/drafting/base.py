"""The protocols of a draft source and of a drafter."""

from typing import NamedTuple, Protocol

from agentspec.engine.arrays import Ints
from agentspec.engine.costs import ForwardPassShape
from agentspec.engine.sequence import Sequence


class TokenProposal(NamedTuple):
    token: int
    probability: float
    """The source's own estimate. The controller corrects it by the source's record."""
    matched: int = 1
    """How many of the last tokens the source has found elsewhere."""
    places: int = 1
    """In how many places this token follows them."""
    run: tuple[int, ...] = ()
    """The tokens after this one, if the text is a copy. No source is asked again while the reply follows them."""


class DraftSource(Protocol):
    """Guesses the next token. Its `tokens` argument is the sequence's tokens, and then the draft so far."""

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None: ...

    def seconds(self, sequence: Sequence, tokens: Ints) -> float:
        """Return what the guess would cost. A source that returns 0 is always asked."""
        return 0


class TokenDrafter(Protocol):
    def drafts(
        self, limits: dict[Sequence, int], shapes: dict[Sequence, ForwardPassShape]
    ) -> dict[Sequence, list[int]]:
        """Return a draft for each sequence in `limits`, of at most that many tokens.

        `shapes` describes the whole pass, without drafts.
        """
        ...

    def learn(self, sequence: Sequence, picked: list[int]) -> None:
        """Learn from the tokens that the sequence wrote in the pass."""
        ...
