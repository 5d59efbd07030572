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
_MOST_PLACES = 64
_BACK = np.arange(_LONGEST_MATCH)


class PromptLookup(DraftSource):
    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        return _follower(tokens, tokens)


class EarlierReplyLookup(DraftSource):
    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        return _follower(sequence.earlier_replies, tokens)


class SchemaLookup(DraftSource):
    """Many tools share a stretch of punctuation, so the grammar picks among what follows it."""

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        if (grammar := sequence.grammar) is None:
            return None
        draft = tokens[sequence.length :].tolist()
        return _follower(sequence.fixed_text, tokens, lambda token: grammar.allows([*draft, token]))


class HintLookup(DraftSource):
    """Once a sequence has begun to write its hint, guesses the rest of that."""

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        if not (hint := sequence.hint):
            return None
        written = tokens[max(sequence.prompt_length, len(tokens) - len(hint) + 1) :].tolist()
        begun = next((count for count in range(len(written), 0, -1) if written[-count:] == hint[:count]), 0)
        return TokenProposal(hint[begun], 0.9, begun) if begun else None


def _follower(text: Ints, tokens: Ints, allowed: Callable[[int], bool] | None = None) -> TokenProposal | None:
    """Each place where the last tokens occur votes for what comes next there. A longer match has more votes."""
    if not len(text) or not len(ends := (text[:-1] == tokens[-1]).nonzero()[0]):
        return None
    last = tokens[: -_LONGEST_MATCH - 1 : -1]
    for back in range(1, len(last)):
        if len(ends) <= _FEW_PLACES or not len(longer := ends[text.take(ends - back, mode="clip") == last[back]]):
            break
        ends = longer
    ends = ends[-_MOST_PLACES:]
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
    if not votes or (best := max(votes, key=votes.__getitem__)) == GAP:
        return None
    # What has not been seen votes too, and fades as the match grows.
    unseen = 2 * matches[best] ** 2
    return TokenProposal(best, votes[best] / (sum(votes.values()) + unseen), matches[best])
