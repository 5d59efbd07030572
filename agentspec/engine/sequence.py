"""One generation, from its prompt to its last token."""

from collections.abc import Collection, Iterable
from typing import Literal

import numpy as np

from agentspec.engine.arrays import Ints, no_ints
from agentspec.engine.grammar import GrammarMatcher
from agentspec.engine.picking import SamplingRequest
from agentspec.engine.radix import CachedPrefix
from agentspec.engine.sampler import TokenSampler

Ending = Literal["end_token", "length"]


class Sequence:
    def __init__(
        self,
        prompt: Iterable[int],
        sampler: TokenSampler,
        max_tokens: int,
        end_tokens: Collection[int] = (),
        scope: str = "",
        scored: int = 0,
    ) -> None:
        """Start a sequence. The last `scored` tokens of the prompt are given their `odds`."""
        given = np.fromiter(prompt, np.int32)
        if len(given) == 0 or max_tokens < 1:
            raise ValueError("a sequence needs a prompt, and room for one token")
        if not 0 <= scored < len(given):
            raise ValueError("a prompt's first token cannot be scored")
        self.sampler = sampler
        self.scope = scope
        self.prompt_length = self.length = len(given)
        self.max_length = len(given) + max_tokens
        self.end_tokens = end_tokens
        self._prompted = None
        if sampler.repetition_penalty != 1:
            self._prompted = np.unique(given)
        self._tokens = np.concatenate([given, np.empty(max_tokens, np.int32)])

        self.computed = 0
        """The tokens before this have their KV in `slots`. A rejected draft lies past it, and is overwritten."""
        self.slots = no_ints()
        """Its KV slots, by position. The first are `shared` with the prefix cache; the rest are this sequence's own."""
        self.shared: CachedPrefix | None = None
        self.boundaries = _message_boundaries(given, end_tokens)
        """The lengths at which a recurrent model's state is worth saving."""
        self.long = False
        """It has outgrown the model's short window, and its KV is of no use to a sequence that has not."""
        self.reused: int | None = None
        """How many prompt tokens were cached when it first ran."""
        self.started_at: float | None = None
        """When its first pass began, by the wall clock."""
        self.offered = 0
        """The KV of this many tokens has been offered to the blob stores."""
        self.parent: Sequence | None = None
        """The running sequence of which this is a fork. A fork runs only in spare room, and may never finish."""
        self.hint: list[int] = []
        """Tokens that may come somewhere ahead, for the drafter. Another thread may replace the list."""
        self.earlier_replies = no_ints()
        self.fixed_text = no_ints()
        """The tokens that its schemas spell out. This and the earlier replies are for the drafter too."""
        self.drafting_seconds = 0.0
        """The estimated time that its draft sources have taken."""
        self.grammar: GrammarMatcher | None = None
        self.unscored = scored
        self.odds: list[float] = []

    @property
    def tokens(self) -> Ints:
        return self._tokens[: self.length]

    @property
    def kv_scope(self) -> str:
        """Return the scope within which sequences share KV."""
        return f"{self.scope}\0long" if self.long else self.scope

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def first_output(self) -> int:
        """Return the first position whose logits are still wanted. It has to run, even if its KV is cached."""
        return self.length - 1 - self.unscored

    def with_draft(self, draft: list[int]) -> Ints:
        """Return the tokens and then this draft, in an array that the next draft or token overwrites."""
        end = self.length + len(draft)
        self._tokens[self.length : end] = draft
        return self._tokens[:end]

    def sampling_request(self, outputs: int, draft: list[int]) -> SamplingRequest:
        """Say what to score and sample in a pass that gives `outputs` rows of logits, the draft's included."""
        scored = self._tokens[self.first_output + 1 :][: min(self.unscored, outputs)]
        reachable = draft[: self.before_end(draft)]
        written = self.tokens[self.prompt_length :]
        picks = outputs - len(scored)
        return SamplingRequest(
            scored, picks, self.sampler, self.length, written, reachable, self.grammar, self._prompted
        )

    def before_end(self, tokens: list[int] | tuple[int, ...]) -> int:
        """Count the tokens before the first end token."""
        return min((tokens.index(token) for token in self.end_tokens if token in tokens), default=len(tokens))

    def record_odds(self, odds: list[float]) -> None:
        self.odds += odds
        self.unscored -= len(odds)

    def append(self, token: int) -> Ending | None:
        self._tokens[self.length] = token
        self.length += 1
        if token in self.end_tokens:
            return "end_token"
        if self.grammar:
            self.grammar.advance(token)
        if self.length == self.max_length:
            return "length"
        return None


def _message_boundaries(prompt: Ints, end_tokens: Collection[int]) -> frozenset[int]:
    """Find where later prompts are likeliest to part from this one: after its first message, and its last two.

    A repeat of the prompt goes on from just before its last token, and that serves a template without end tokens too.
    """
    ends = (np.flatnonzero(np.isin(prompt, list(end_tokens))) + 1).tolist()
    return frozenset([*ends[:1], *ends[-2:], len(prompt) - 1])
