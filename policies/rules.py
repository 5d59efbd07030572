"""What the cascade and step review differ in: which turns are drafted, and which drafts are held."""

from dataclasses import dataclass
from typing import Protocol

from agentspec.core.request import Request
from agentspec.policies.draft import Draft
from agentspec.policies.window import ReviewWindow


@dataclass(frozen=True, slots=True)
class Plan:
    kind: str
    """The kind of turn, as far as it is known before a draft. The governor decides for each kind."""
    may_go_unreviewed: bool


@dataclass(frozen=True, slots=True)
class Route:
    name: str
    tool: str = ""
    unreviewed_path: str | None = None
    """What the client is told if the draft goes out at once. None holds it for the judge."""
    reads: bool = False
    """It is of use only if the strong model wanted the same."""


class Rules(Protocol):
    rejected_path: str
    """What the client is told when the strong model writes in place of a draft."""

    def plan(self, request: Request, window: ReviewWindow) -> Plan | None:
        """None sends the turn straight to the strong model."""
        ...

    def route(self, request: Request, plan: Plan, draft: Draft) -> Route: ...
