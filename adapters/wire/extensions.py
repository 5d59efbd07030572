"""Reads and writes the request fields that vLLM, SGLang and llama.cpp add to the providers' protocols."""

from collections.abc import Iterable
from dataclasses import dataclass

from agentspec.adapters.wire import thinking
from agentspec.adapters.wire.fields import JsonFieldReader, others, present
from agentspec.adapters.wire.servers import Server
from agentspec.core.jsontext import Json
from agentspec.core.request import Request

NO_LIMIT = -1
"""llama.cpp's way to say that a number of tokens has no limit."""

_TEMPLATE_FIELD = "chat_template_kwargs"
_PENALTY_FIELDS = ("repetition_penalty", "repeat_penalty")
SAMPLING_FIELDS = ("min_p", *_PENALTY_FIELDS)
FIELDS = frozenset({_TEMPLATE_FIELD, *SAMPLING_FIELDS})
"""The fields read from clients of every protocol. Translated, they go to a local model or a server of open models."""

BUDGET_FIELDS = (
    "thinking_token_budget",  # vLLM
    "reasoning_budget_tokens",  # llama.cpp
    "thinking_budget_tokens",
    "reasoning_budget",
    "thinking_budget",  # Qwen's API. SGLang has it under `custom_params`.
)
THINKING_SWITCHES = ("enable_thinking", "think")
"""How clients of Qwen's API and of Ollama turn thinking on and off."""


@dataclass(frozen=True, slots=True)
class _ServerFieldNames:
    penalty_field: str
    budget_field: str | None
    early_usage: bool
    """It can count the prompt in a stream's first chunk."""


_DIALECTS = {
    "vllm": _ServerFieldNames("repetition_penalty", "thinking_token_budget", early_usage=True),
    # SGLang's budget needs a logit processor, which a client has to send as pickled code.
    "sglang": _ServerFieldNames("repetition_penalty", None, early_usage=True),
    "llama.cpp": _ServerFieldNames("repeat_penalty", "thinking_budget_tokens", early_usage=False),
}


def read_template_options(body: JsonFieldReader) -> Json:
    """Read the variables for the chat template.

    A thinking variable that is null is left out, so that it does not undo what the request says elsewhere.
    """
    options = body.child(_TEMPLATE_FIELD).raw
    thinking_variables = (*thinking.TEMPLATE_SWITCHES, *thinking.TEMPLATE_EFFORTS)
    return others(options, [name for name in thinking_variables if options.get(name) is None])


def read_min_p(body: JsonFieldReader) -> float | None:
    return body.number("min_p", 0, 1)


def read_repetition_penalty(body: JsonFieldReader) -> float | None:
    for name in _PENALTY_FIELDS:
        penalty: float | None = body.get(name, int, float)
        if penalty is None:
            continue
        if penalty < 0:
            raise body.error(name, f"must not be negative, and is {penalty}")
        return penalty
    return None


def read_limit(body: JsonFieldReader, name: str, lowest: int) -> int | None:
    """Read a number of tokens, where -1 is no limit."""
    if body.raw.get(name) == NO_LIMIT:
        return None
    return body.integer(name, lowest)


def read_reasoning_budget(body: JsonFieldReader) -> int | None:
    budgets = [read_limit(body, name, 0) for name in BUDGET_FIELDS]
    budgets.append(read_limit(body.child("custom_params"), "thinking_budget", 0))
    return min((budget for budget in budgets if budget is not None), default=None)


def read_switched_effort(body: JsonFieldReader) -> str | None:
    """Read a thinking switch as the effort that it stands for. Ollama's may also name one."""
    for name in THINKING_SWITCHES:
        switch = body.raw.get(name)
        if isinstance(switch, bool):
            return "medium" if switch else "none"
        if isinstance(switch, str):
            return switch
    return None


def without_no_limit(body: Json, names: Iterable[str]) -> Json:
    """Leave out a limit of -1, which only llama.cpp takes, and which means the same as none."""
    return others(body, [name for name in names if body.get(name) == NO_LIMIT])


def write(request: Request, server: Server) -> Json:
    """Return the extra fields for a request that is translated to Chat Completions for this server."""
    if server == "provider":
        return {}
    if server == "unknown":
        return _as_sent(request)
    dialect = _DIALECTS[server]
    sampling = request.sampling
    thinks = thinking.is_on(request)
    switches = {} if thinks is None else dict.fromkeys(thinking.TEMPLATE_SWITCHES, thinks)
    body = present(min_p=sampling.min_p, top_k=sampling.top_k)
    if sampling.repetition_penalty is not None:
        body[dialect.penalty_field] = sampling.repetition_penalty
    if switches or request.template_options:
        body[_TEMPLATE_FIELD] = {**switches, **request.template_options}
    if thinks and request.reasoning_budget and dialect.budget_field:
        body[dialect.budget_field] = request.reasoning_budget
    if dialect.early_usage and request.stream and request.raw("messages") is not None:
        body["stream_options"] = {"continuous_usage_stats": True}  # for message_start
    return body


def _as_sent(request: Request) -> Json:
    """Return the client's own `FIELDS`, under the names that it gave them."""
    if request.native is None:
        return {}
    return {name: value for name, value in request.native.value.items() if name in FIELDS and value is not None}


def names_used(request: Request) -> list[str]:
    """Name the client's `FIELDS` that ask for something: a penalty of 1, a `min_p` of 0 and no options do not."""
    sent = _as_sent(request)
    return [name for name, value in sent.items() if value and not (name in _PENALTY_FIELDS and value == 1)]
