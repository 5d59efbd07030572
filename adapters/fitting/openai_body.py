"""Fits the settings that OpenAI's two protocols share, and a Responses body, to a model's profile."""

from agentspec.adapters.fitting.schemas import with_object_root
from agentspec.adapters.wire.fields import others
from agentspec.adapters.wire.profile import ModelProfile
from agentspec.core.jsontext import Json

_EFFORTS = ("none", "minimal", "low", "medium", "default", "high", "xhigh", "max")
_SAMPLING = ("temperature", "top_p")


def fitted_responses(body: Json, profile: ModelProfile) -> Json:
    reasoning = body.get("reasoning") or {}
    effort = reasoning.get("effort")
    if profile.thinking_switch and _forces_a_call(body):
        effort = "none"
    if effort:
        effort = nearest_effort(effort, profile)
        body = body | {"reasoning": reasoning | {"effort": effort}}
    if body.get("tools") and not profile.root_unions:
        body = body | {"tools": [with_object_root(tool, "parameters") for tool in body["tools"]]}
    return with_accepted_sampling(body, effort, profile)


def _forces_a_call(body: Json) -> bool:
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        return choice.get("mode") != "auto"  # only a list of allowed tools has a mode
    return choice == "required"


def nearest_effort(effort: str, profile: ModelProfile) -> str:
    """Return the effort if the model takes it, or else the next higher one that it takes, or else its highest."""
    if not profile.efforts or effort not in _EFFORTS:
        return effort
    at_least = _EFFORTS[_EFFORTS.index(effort) :]
    return next((level for level in at_least if level in profile.efforts), profile.efforts[-1])


def is_reasoning(effort: str | None, profile: ModelProfile) -> bool:
    if effort is None:
        return profile.reasons_by_default
    return effort != "none"


def with_accepted_sampling(body: Json, effort: str | None, profile: ModelProfile) -> Json:
    """Leave out the sampling settings of a model that refuses them while it reasons."""
    if profile.sampling or not is_reasoning(effort, profile):
        return body
    return others(body, _SAMPLING)
