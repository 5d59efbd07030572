"""The interface of a judge, which has the strong model review a draft."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Protocol

from agentspec.core.events import Event, Usage
from agentspec.core.outcomes import CallOutcome
from agentspec.core.request import Request
from agentspec.policies.call import ModelCalls
from agentspec.policies.drafting.draft import Draft
from agentspec.policies.record import TurnPlan


class Judge(Protocol):
    def can_judge(self, request: Request) -> bool: ...

    def judge(self, request: Request, plan: TurnPlan, draft: Draft, calls: ModelCalls) -> AsyncGenerator[Event]:
        """Add a "review" call whose outcome is the verdict, and yield the events of any replacement.

        The outcome is REPLACED before the first event. If the strong model fails, this raises.
        """
        ...


def mark_draft(calls: ModelCalls, *, agreed: bool | None) -> None:
    """Give the draft's call the outcome that the strong model's opinion implies. With no opinion it keeps its own."""
    draft = calls.find("draft")
    if draft and agreed is not None:
        draft.outcome = CallOutcome.ACCEPTED if agreed else CallOutcome.REJECTED


def reply_usage(prompt: Usage, writer: Usage) -> Usage:
    """Give the usage to report: the conversation and the reply, since agents compact on it, and no other attempt."""
    return replace(prompt, output_tokens=max(1, writer.output_tokens - writer.reasoning_tokens))
