"""One request on its way through a policy."""

from dataclasses import dataclass, field

from agentspec.core.events import Role
from agentspec.core.messages import ReplyPart
from agentspec.core.request import Request
from agentspec.core.spans import Span
from agentspec.policies.draft import Draft
from agentspec.policies.rules import Plan, Route
from agentspec.policies.window import ReviewWindow
from agentspec.policies.work import ModelCall, PricedBackend


@dataclass(slots=True)
class Turn:
    request: Request
    window: ReviewWindow
    plan: Plan | None
    span: Span
    route: Route | None = None
    """Set once there is a draft."""
    path: str | None = None
    """What the client is told."""
    reason: str | None = None
    """Why the strong model took an ordinary turn."""
    retrying: bool = False
    """The governor drafts only to see whether things have changed."""
    unreviewed: Draft | None = None
    """The draft, if it went out without a review."""
    reply: list[ReplyPart] = field(default_factory=list)
    works: dict[Role, ModelCall] = field(default_factory=dict)

    def begin(self, role: Role, member: PricedBackend, request: Request) -> ModelCall:
        cached = 0 if role == "draft" else self.window.cached_tokens
        work = self.works[role] = ModelCall(member, role, request, self.span, cached)
        return work

    @property
    def verdict(self) -> str | None:
        return self.works["review"].outcome if "review" in self.works else None

    @property
    def strong_work(self) -> ModelCall | None:
        """The strong model's last."""
        return self.works.get("answer") or self.works.get("review")
