"""Sources that find the last tokens in some text, and guess what followed them there."""

from collections.abc import Callable

import numpy as np

from agentspec.engine.arrays import Ints
from agentspec.engine.drafting.base import DraftSource, TokenProposal
from agentspec.engine.sequence import Sequence

GAP = -1
"""Stands between the pieces of a text, and is never guessed."""

_LONGEST_MATCH = 24
_FEW_PLACES = 24
_MAX_PLACES = 64
_BACK = np.arange(_LONGEST_MATCH)


class PromptLookup(DraftSource):
    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        return _lookup_next(tokens, tokens)


class EarlierReplyDraftSource(DraftSource):
    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        return _lookup_next(sequence.earlier_replies, tokens)


class SchemaDraftSource(DraftSource):
    """Guesses from the text that the sequence's schemas spell out.

    Many tools share a stretch of punctuation, so the grammar picks among what follows it.
    """

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        grammar = sequence.grammar
        if grammar is None:
            return None
        draft = tokens[sequence.length :].tolist()
        return _lookup_next(sequence.fixed_text, tokens, lambda token: grammar.allows([*draft, token]))


class ForkHintDraftSource(DraftSource):
    """Guesses the rest of a sequence's hint, once the sequence has begun to write it."""

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        hint = sequence.hint
        if not hint:
            return None
        written = tokens[max(sequence.prompt_length, len(tokens) - len(hint) + 1) :].tolist()
        for count in range(len(written), 0, -1):
            if written[-count:] == hint[:count]:
                return TokenProposal(hint[count], 0.9, count)
        return None


def _lookup_next(text: Ints, tokens: Ints, allowed: Callable[[int], bool] | None = None) -> TokenProposal | None:
    """Guess the next token from what follows the last `tokens` in `text`.

    Each place where they occur votes for what comes next there. A longer match has more votes.
    """
    if not len(text):
        return None
    ends = (text[:-1] == tokens[-1]).nonzero()[0]
    if not len(ends):
        return None
    last = tokens[: -_LONGEST_MATCH - 1 : -1]
    for back in range(1, len(last)):
        if len(ends) <= _FEW_PLACES:
            break
        longer = ends[text.take(ends - back, mode="clip") == last[back]]
        if not len(longer):
            break
        ends = longer
    ends = ends[-_MAX_PLACES:]
    same = text.take(ends[:, None] - _BACK[: len(last)], mode="clip") == last

    votes: dict[int, int] = {}
    matches: dict[int, int] = {}
    # Latest first, so that the latest wins a tie. Only a match of full length has its first difference at 0.
    for token, length in zip(text[ends + 1].tolist()[::-1], same.argmin(1).tolist()[::-1], strict=True):
        length = length or len(last)
        votes[token] = votes.get(token, 0) + length**3
        matches[token] = max(matches.get(token, 0), length)
    if allowed:
        votes = {token: count for token, count in reversed(votes.items()) if token == GAP or allowed(token)}
    if not votes:
        return None
    best = max(votes, key=votes.__getitem__)
    if best == GAP:
        return None
    # What has not been seen votes too, and fades as the match grows.
    unseen = 2 * matches[best] ** 2
    return TokenProposal(best, votes[best] / (sum(votes.values()) + unseen), matches[best])
