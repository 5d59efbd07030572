"""A local strong model reads the draft as its own reply, in one prefill."""

from collections.abc import AsyncGenerator

from agentspec.core.backend import score
from agentspec.core.events import Event
from agentspec.core.messages import Message
from agentspec.core.request import Request
from agentspec.policies.draft import Draft
from agentspec.policies.judges.judge import ACCEPTED, REJECTED, UNUSABLE
from agentspec.policies.turn import Turn
from agentspec.policies.work import PricedBackend

_NO_REPLACEMENT: tuple[Event, ...] = ()


class ScoreJudge:
    def __init__(self, strong: PricedBackend, min_odds: float) -> None:
        self._strong = strong
        self._min_odds = min_odds

    def can_judge(self, request: Request) -> bool:
        return True

    async def judge(self, turn: Turn, draft: Draft) -> AsyncGenerator[Event]:
        work = turn.begin("review", self._strong, turn.request)
        with work.timed():
            if scored := await score(self._strong.backend, work.request, Message("assistant", draft.parts)):
                work.usage = scored.usage
                work.added_tokens = len(scored.odds)
                # The worst token decides: in a mean, one wrong digit would be lost.
                work.outcome = ACCEPTED if all(odds >= self._min_odds for odds in scored.odds) else REJECTED
            else:
                work.outcome = UNUSABLE
        for event in _NO_REPLACEMENT:
            yield event
