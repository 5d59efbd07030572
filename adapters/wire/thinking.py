"""How much a request wants its model to think, for protocols that take only a level of effort."""

from agentspec.adapters.wire.fields import Fields
from agentspec.core.request import Request


def effort_for(budget: int) -> str:
    """The level of effort that is nearest to a number of tokens."""
    if budget < 4096:
        return "low"
    if budget < 16_384:
        return "medium"
    return "high"


def effort_of(request: Request) -> str | None:
    """The effort that the client named, or else the one that its budget stands for."""
    if request.reasoning_effort is not None or request.reasoning_budget is None:
        return request.reasoning_effort
    if request.reasoning_budget == 0:
        return "none"
    return effort_for(request.reasoning_budget)


def is_hidden(request: Request) -> bool:
    """Whether the client would not be shown reasoning: a Messages client gets it only if it asked for it."""
    body = request.raw("messages")
    if body is None or request.template_options.get("enable_thinking"):
        return False
    return Fields(body).child("thinking").text("type", "disabled") == "disabled"
