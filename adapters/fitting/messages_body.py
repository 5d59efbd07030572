"""Fits a Messages body to a model's profile."""

from agentspec.adapters.fitting.schemas import with_object_root
from agentspec.adapters.wire.fields import others
from agentspec.adapters.wire.messages.request import budget_thinking
from agentspec.adapters.wire.profile import ModelProfile
from agentspec.adapters.wire.thinking import effort_for
from agentspec.core.jsontext import Json

_SAMPLING = ("temperature", "top_p", "top_k")
_FORCED = ("any", "tool")


def fitted(body: Json, profile: ModelProfile) -> Json:
    choice = body.get("tool_choice") or {}
    if choice.get("type") in _FORCED and not profile.forced_calls:
        body = body | {"tool_choice": others(choice, ["name"]) | {"type": "auto"}}
    if body.get("tools") and not profile.root_unions:
        body = body | {"tools": [with_object_root(tool, "input_schema") for tool in body["tools"]]}
    if not (profile.sampling or profile.thinking_budget):
        body = others(body, _SAMPLING)
    return _with_accepted_thinking(body, profile)


def _with_accepted_thinking(body: Json, profile: ModelProfile) -> Json:
    thinking = body.get("thinking") or {}
    kind = thinking.get("type")
    if kind == "disabled":
        return _with_least_thinking(body, profile)
    if kind == "enabled" and not profile.thinking_budget:
        budget = thinking.get("budget_tokens") or 0
        adaptive = {"display": "summarized"} | others(thinking, ["budget_tokens"]) | {"type": "adaptive"}
        return _with_effort(body | {"thinking": adaptive}, _effort(body) or effort_for(budget))
    if kind == "adaptive" and profile.reasoning != "effort":
        return _with_budget(body, profile)
    return body


def _with_least_thinking(body: Json, profile: ModelProfile) -> Json:
    effort = _effort(body)
    if profile.thinking_off is None:
        return _with_effort(others(body, ["thinking"]), effort or "low")
    if profile.thinking_off != "disabled":
        body = body | {"thinking": {"type": profile.thinking_off}}
    if effort in ("xhigh", "max") and profile.top_efforts_need_thinking:
        return _with_effort(body, "high")
    return body


def _with_budget(body: Json, profile: ModelProfile) -> Json:
    """Turn adaptive thinking and its effort into a budget, for a model that knows neither."""
    effort = _effort(body) or "medium"
    config = others(body.get("output_config") or {}, ["effort"])
    body = others(body, ["thinking", "output_config"])
    if config:
        body["output_config"] = config
    is_forced = (body.get("tool_choice") or {}).get("type") in _FORCED
    if profile.reasoning == "none" or is_forced or not body.get("max_tokens"):
        return body
    return body | budget_thinking(effort, None, body["max_tokens"])


def _effort(body: Json) -> str | None:
    effort: str | None = (body.get("output_config") or {}).get("effort")
    return effort


def _with_effort(body: Json, effort: str) -> Json:
    return body | {"output_config": (body.get("output_config") or {}) | {"effort": effort}}
