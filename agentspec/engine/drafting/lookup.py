"""Sources that find the last tokens in some text, and guess what followed them there."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from agentspec.engine.arrays import Ints, common_length
from agentspec.engine.drafting.base import DraftSource, TokenProposal
from agentspec.engine.sequence import Sequence

GAP = -1
"""Stands between the pieces of a text, and is never guessed."""

_WINDOW = 32
"""How many tokens before a place are compared with the last tokens."""
_BACK = np.arange(_WINDOW)
_PADDING = np.full(_WINDOW, GAP, np.int32)
_MAX_PLACES = 48
_COPY_MATCH = 16
"""From a match this long, the text is taken to be a copy, and the rest of it is proposed at once."""
_LONGEST_RUN = 160
_MAX_COPIES = 8

# A place's votes are the product of these factors. What has not been seen has one vote.
_BY_MATCH = 0.2 * np.arange(_WINDOW + 1) ** 2.0
_BY_OVERLAP = np.exp(0.12 * np.arange(_WINDOW + 1))
_DISTANCE_POWER = -0.2
_OVERLAP_TOKENS = 16
_OVERLAP_BUCKETS = 4096


class PromptLookup(DraftSource):
    """Guesses from the conversation and the caller's earlier replies, as one text."""

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        return _lookup_next(np.concatenate([_PADDING, sequence.earlier_replies, _PADDING, tokens]), tokens)


class SchemaDraftSource(DraftSource):
    """Guesses from the text that the sequence's schemas spell out.

    Many tools share a stretch of punctuation, so the grammar picks among what follows it.
    """

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        grammar = sequence.grammar
        if grammar is None:
            return None
        draft = tokens[sequence.length :].tolist()
        text = np.concatenate([_PADDING, sequence.fixed_text])
        return _lookup_next(text, tokens, lambda token: grammar.allows([*draft, token]))


class ForkHintDraftSource(DraftSource):
    """Guesses the rest of a sequence's hint, once the sequence has begun to write it."""

    def guess(self, sequence: Sequence, tokens: Ints) -> TokenProposal | None:
        hint = sequence.hint
        if not hint:
            return None
        written = tokens[max(sequence.prompt_length, len(tokens) - len(hint) + 1) :].tolist()
        for count in range(len(written), 0, -1):
            if written[-count] == hint[0] and written[-count:] == hint[:count]:
                return TokenProposal(hint[count], 0.9, count)
        return None


def _lookup_next(text: Ints, tokens: Ints, allowed: Callable[[int], bool] | None = None) -> TokenProposal | None:
    """Guess the next token from what follows the last `tokens` in `text`, which begins with a window of gaps.

    Each place where they occur votes for what comes next there. It has more votes if its match is longer, if it is
    later in the text, and if the tokens before it are among the last ones in any order, as in an edited copy.
    """
    last = tokens[: -_WINDOW - 1 : -1]
    places = _best_places(text, last)
    if not len(places):
        return None
    before = text[places[:, None] - _BACK[: len(last)]]
    matches = (before == last).argmin(1)
    matches[matches == 0] = len(last)  # only a match of full length has its first difference at 0
    is_recent = np.zeros(_OVERLAP_BUCKETS, np.int8)
    is_recent[last[:_OVERLAP_TOKENS] % _OVERLAP_BUCKETS] = 1
    overlaps = is_recent.take(before, mode="wrap").sum(1)
    weights = _BY_MATCH[matches] * _BY_OVERLAP[overlaps] * (len(text) - places) ** _DISTANCE_POWER

    following = text[places + 1].tolist()
    votes: dict[int, float] = {}
    for token, weight in zip(following, weights.tolist(), strict=True):
        votes[token] = votes.get(token, 0) + weight
    if allowed:
        votes = {token: count for token, count in votes.items() if token == GAP or allowed(token)}
    best = max(votes, key=votes.__getitem__, default=GAP)
    if best == GAP:
        return None
    found = zip(following, matches.tolist(), places.tolist(), strict=True)
    voters = [(match, place) for token, match, place in found if token == best]
    copied = [place + 2 for match, place in voters if match >= _COPY_MATCH]
    probability = votes[best] / (sum(votes.values()) + 1)
    return TokenProposal(best, probability, max(voters)[0], len(voters), _shared_run(text, copied[-_MAX_COPIES:]))


def _best_places(text: Ints, last: Ints) -> NDArray[np.intp]:
    """Return the places in `text` that match most of `last`, which runs backward. Of equals, the latest are kept."""
    places: NDArray[np.intp] = (text[:-1] == last[0]).nonzero()[0]
    for back in range(1, len(last)):
        if len(places) <= _MAX_PLACES:
            return places
        goes_on = text[places - back] == last[back]
        longer = places[goes_on]
        if len(longer) < _MAX_PLACES:
            return np.concatenate([places[~goes_on][len(longer) - _MAX_PLACES :], longer])
        places = longer
    return places[-_MAX_PLACES:]


def _shared_run(text: Ints, starts: list[int]) -> tuple[int, ...]:
    """Return the tokens with which `text` goes on at all of these places, up to a gap."""
    if not starts:
        return ()
    run = text[starts[0] : starts[0] + _LONGEST_RUN]
    for start in starts[1:]:
        run = run[: common_length(run, text[start : start + len(run)])]
    shared = run.tolist()
    return tuple(shared[: shared.index(GAP)] if GAP in shared else shared)
