"""What a turn saved against the strong model alone, net of everything that was tried for it. Always an estimate."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from agentspec.core.events import Usage
from agentspec.policies.judges.judge import ACCEPTED, REJECTED, REPLACED
from agentspec.policies.pace import LatencyModel
from agentspec.policies.turn import Turn
from agentspec.policies.work import ModelCall, PricedBackend

_CACHES_FROM = 0.1

Amounts = dict[str, float]
"""Seconds and cost, each only where it is known."""


class Saving(NamedTuple):
    saved: float
    alone: float


class Appraiser:
    def __init__(self, strong: PricedBackend, pace: LatencyModel) -> None:
        self._strong = strong
        self._pace = pace

    def live(self, turn: Turn, read_agreement: float) -> dict[str, Saving]:
        last = turn.strong_work
        if last and "review" not in turn.works:
            alone = _spent([last])
        elif last and turn.verdict != ACCEPTED:
            alone = self._estimated(turn, replace(self._prompt(turn), output_tokens=last.usage.output_tokens))
            alone |= _known(seconds=_seconds_after_a_score(turn))
        else:
            draft = turn.works["draft"].usage
            written = draft.output_tokens - draft.reasoning_tokens + self._pace.reasoning_tokens
            alone = self._estimated(turn, replace(self._prompt(turn), output_tokens=written))
        # A read that the strong model did not want replaces no turn of its own.
        worth = read_agreement if last is None and turn.route and turn.route.reads else 1
        return _net(turn, _times(alone, worth), alone)

    def projected(self, rehearsal: Turn, answer: ModelCall, *, agreed: bool) -> dict[str, Saving]:
        """What going live would have saved, on a turn that the strong model has answered."""
        alone = _spent([answer])
        route = rehearsal.route
        if route is None:
            return _net(rehearsal, _times(alone, 0), alone)
        if route.unreviewed_path and not route.reads:
            return _net(rehearsal, alone, alone, ["draft"])
        # A replacement is written in the review's own call, whose start and prompt are then not extra.
        usage = replace(self._prompt(rehearsal), output_tokens=answer.usage.output_tokens if agreed else 0)
        worth = agreed or (rehearsal.verdict == REPLACED and not route.unreviewed_path)
        credit = _times(self._estimated(rehearsal, usage), worth)
        return _net(rehearsal, credit, alone, ["draft"] if route.unreviewed_path else None)

    def _prompt(self, turn: Turn) -> Usage:
        """As the strong model alone would have been charged for it."""
        caches = self._pace.cached_share > _CACHES_FROM
        if review := turn.works.get("review"):
            prompt = review.prompt
            # A cache that the review missed is a loss of ours.
            cached = min(prompt.input_tokens, max(prompt.cached_tokens, turn.window.cached_tokens * caches))
            return replace(prompt, cached_tokens=cached)
        tokens = turn.works["draft"].usage.input_tokens
        # After a read, the strong model still has the new part of the prompt to pay for, at the next review.
        share = caches if turn.route and turn.route.reads else self._pace.cached_share
        return Usage(tokens, cached_tokens=int(tokens * share))

    def _estimated(self, turn: Turn, usage: Usage) -> Amounts:
        return _known(seconds=self._pace.seconds(usage), cost=self._strong.cost(turn.request, usage))


def wasted(turn: Turn) -> dict[str, Saving]:
    """For a turn that ended in no reply."""
    # A review that was cut short stands for the turn that the strong model alone would have begun.
    roles = ["draft", "review"] if "answer" in turn.works else ["draft"]
    return {
        name: Saving(-spent, 0)
        for name, spent in _spent(work for role, work in turn.works.items() if role in roles).items()
    }


def _seconds_after_a_score(turn: Turn) -> float | None:
    """Measures an ordinary turn whose draft a score rejected: the answer, and the prefill that it took over."""
    review = turn.works["review"]
    answer = turn.works.get("answer")
    computed = review.usage.input_tokens - review.usage.cached_tokens
    if answer is None or review.finish or turn.verdict != REJECTED or computed <= 0:
        return None
    taken_over = max(0, answer.usage.cached_tokens - review.usage.cached_tokens)
    return answer.seconds + review.seconds * min(1, taken_over / computed)


def _net(turn: Turn, credit: Amounts, alone: Amounts, roles: list[str] | None = None) -> dict[str, Saving]:
    spent = _spent(work for role, work in turn.works.items() if roles is None or role in roles)
    return {name: Saving(credit[name] - spent[name], alone[name]) for name in spent if name in credit and name in alone}


def _spent(works: Iterable[ModelCall]) -> Amounts:
    seconds, costs = zip(*((work.seconds, work.cost) for work in works), strict=True)
    return _known(seconds=sum(seconds), cost=None if None in costs else sum(costs))


def _times(amounts: Amounts, factor: float) -> Amounts:
    return {name: amount * factor for name, amount in amounts.items()}


def _known(**amounts: float | None) -> Amounts:
    return {name: amount for name, amount in amounts.items() if amount is not None}
