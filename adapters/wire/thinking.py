"""Works out whether and how much a request wants its model to think, whichever way its client said so."""

from agentspec.adapters.wire.fields import JsonFieldReader
from agentspec.core.request import Request

OPENING_TAG = "<think>"
CLOSING_TAG = "</think>"
TEMPLATE_SWITCHES = ("enable_thinking", "thinking")
"""The variables by which chat templates turn thinking on and off. DeepSeek's and Kimi's read the second."""
TEMPLATE_EFFORTS = ("reasoning_effort", "reasoning_strength")
"""The variables by which they are told how hard to think."""
OFF_EFFORTS = ("none", "minimal")


def effort_for(budget: int) -> str:
    """Return the level of effort that is nearest to a number of tokens."""
    if budget < 4096:
        return "low"
    if budget < 16_384:
        return "medium"
    return "high"


def effort_of(request: Request) -> str | None:
    """Return the effort that the client named, or else the one that its budget stands for."""
    if request.reasoning_budget == 0:
        return "none"
    if request.reasoning_effort is not None or request.reasoning_budget is None:
        return request.reasoning_effort
    return effort_for(request.reasoning_budget)


def is_on(request: Request) -> bool | None:
    """Return whether the model should think. None leaves it to the chat template."""
    if is_hidden(request):
        return False
    return wants_thinking(request)


def wants_thinking(request: Request) -> bool | None:
    """Return whether the template's variables, or else the effort and the budget, ask for thinking.

    Return None if none of them is set.
    """
    switch = _template_switch(request)
    if switch is not None:
        return switch
    effort = effort_of(request)
    return None if effort is None else effort not in OFF_EFFORTS


def is_hidden(request: Request) -> bool:
    """Return whether the client would not be shown reasoning: a Messages client gets it only if it asked for it."""
    body = request.raw("messages")
    if body is None or _template_switch(request):
        return False
    return JsonFieldReader(body).child("thinking").text("type", "disabled") == "disabled"


def _template_switch(request: Request) -> bool | None:
    for name in TEMPLATE_SWITCHES:
        if request.template_options.get(name) is not None:
            return bool(request.template_options[name])
    for name in TEMPLATE_EFFORTS:
        if request.template_options.get(name) is not None:
            return request.template_options[name] not in OFF_EFFORTS
    return None
