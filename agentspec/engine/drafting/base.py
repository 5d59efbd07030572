"""What a source of drafts gives, and what the engine asks of a drafter."""

from typing import NamedTuple, Protocol

from agentspec.engine.arrays import Ints
from agentspec.engine.costs import PassShape
from agentspec.engine.sequence import Sequence


class TokenProposal(NamedTuple):
    token: int
    probability: float
    """The source's own estimate. The controller corrects it by the source's record."""
    matched: int = 1
    """How many of the last tokens the source has found elsewhere."""


class DraftSource(Protocol):
    """`tokens` are the sequence's, and then the draft so far."""

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None: ...

    def seconds(self, sequence: Sequence, tokens: Ints) -> float:
        """What the guess would cost. A source that gives 0 is always asked."""
        return 0


class TokenDrafter(Protocol):
    def drafts(self, limits: dict[Sequence, int], shapes: dict[Sequence, PassShape]) -> dict[Sequence, list[int]]:
        """`limits`: the most that each may draft. `shapes`: the whole pass, without drafts."""
        ...

    def learn(self, sequence: Sequence, picked: list[int]) -> None:
        """The tokens that the sequence wrote in the pass."""
        ...
