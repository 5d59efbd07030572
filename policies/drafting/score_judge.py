"""A judge for local models: the strong model reads the draft as its own reply, in one prefill."""

from collections.abc import AsyncGenerator

from agentspec.core.backend import score
from agentspec.core.events import Event
from agentspec.core.messages import Message
from agentspec.core.outcomes import CallOutcome
from agentspec.core.request import Request
from agentspec.policies.call import BackendWithPrice, ModelCalls
from agentspec.policies.drafting.draft import Draft
from agentspec.policies.record import TurnPlan

_NO_REPLACEMENT: tuple[Event, ...] = ()


class ScoreJudge:
    def __init__(self, strong: BackendWithPrice, min_odds: float) -> None:
        self._strong = strong
        self._min_odds = min_odds

    def can_judge(self, request: Request) -> bool:
        return True

    async def judge(self, request: Request, plan: TurnPlan, draft: Draft, calls: ModelCalls) -> AsyncGenerator[Event]:
        review = calls.add("review", self._strong, request, plan.cached_tokens)
        with review.timed():
            scored = await score(self._strong.backend, review.request, Message("assistant", draft.parts))
            if scored is None:
                review.outcome = CallOutcome.UNUSABLE
            else:
                review.usage = scored.usage
                review.added_tokens = len(scored.odds)
                # The worst token decides, because one wrong digit would be lost in a mean.
                passes = all(odds >= self._min_odds for odds in scored.odds)
                review.outcome = CallOutcome.ACCEPTED if passes else CallOutcome.REJECTED
        for event in _NO_REPLACEMENT:
            yield event
