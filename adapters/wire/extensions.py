"""The request fields that vLLM, SGLang and llama.cpp add to the providers' protocols."""

import math

from agentspec.adapters.wire.fields import Fields
from agentspec.core.jsontext import Json
from agentspec.core.request import Request

NO_LIMIT = -1
"""llama.cpp's way to say that a number of tokens has no limit."""

_TEMPLATE_FIELD = "chat_template_kwargs"
_PENALTY_FIELDS = ("repetition_penalty", "repeat_penalty")
FIELDS = frozenset({_TEMPLATE_FIELD, "min_p", *_PENALTY_FIELDS})
"""Read from clients of every protocol. Only a local model or a Chat Completions upstream takes them in translation."""

BUDGET_FIELDS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
"""vLLM's name for a reasoning budget, and llama.cpp's two. SGLang's is `custom_params.thinking_budget`."""


def read_template_options(body: Fields) -> Json:
    return body.child(_TEMPLATE_FIELD).raw


def read_min_p(body: Fields) -> float | None:
    return body.number("min_p", 0, 1)


def read_repetition_penalty(body: Fields) -> float | None:
    for name in _PENALTY_FIELDS:
        penalty: float | None = body.get(name, int, float)
        if penalty is None:
            continue
        if not 0 < penalty < math.inf:
            raise body.error(name, f"must be above 0, not {penalty}")
        return penalty
    return None


def read_limit(body: Fields, name: str, lowest: int) -> int | None:
    """Read a number of tokens, where -1 is no limit."""
    if body.raw.get(name) == NO_LIMIT:
        return None
    return body.integer(name, lowest)


def read_reasoning_budget(body: Fields) -> int | None:
    budgets = [read_limit(body, name, 0) for name in BUDGET_FIELDS]
    budgets.append(read_limit(body.child("custom_params"), "thinking_budget", 0))
    return min((budget for budget in budgets if budget is not None), default=None)


def as_sent(request: Request) -> Json:
    """The client's own `FIELDS`, under the names that it gave them."""
    if request.native is None:
        return {}
    return {name: value for name, value in request.native.value.items() if name in FIELDS and value is not None}


def names_used(request: Request) -> list[str]:
    """The client's `FIELDS` that ask for something: a penalty of 1, a `min_p` of 0 and no options do not."""
    sent = as_sent(request)
    return [name for name, value in sent.items() if value and not (name in _PENALTY_FIELDS and value == 1)]
