"""Fits a Chat Completions body to a model's profile."""

import logging
from collections.abc import Iterator
from functools import lru_cache

from agentspec.adapters.fitting.chat_caching import with_cache_marks
from agentspec.adapters.fitting.openai_body import is_reasoning, nearest_effort, with_accepted_sampling
from agentspec.adapters.fitting.schemas import with_object_root
from agentspec.adapters.wire.chat.request import LIMIT_FIELDS
from agentspec.adapters.wire.fields import others
from agentspec.adapters.wire.profile import ModelProfile
from agentspec.adapters.wire.protocol import TargetModel
from agentspec.adapters.wire.thinking import OFF_EFFORTS
from agentspec.core.jsontext import Json
from agentspec.core.request import Request

log = logging.getLogger(__name__)

_STAND_IN_SIGNATURE = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
_AFTER_RESULTS = {"role": "assistant", "content": "One moment."}


def fitted(body: Json, request: Request, target: TargetModel) -> Json:
    profile = target.profile
    body = _with_accepted_effort(body, request, profile)
    body = with_accepted_sampling(body, body.get("reasoning_effort"), profile)
    body = _with_accepted_limit(body, profile)
    body = others(body, profile.refused_labels)
    if "seed" in body and profile.seed_field != "seed":
        body = others(body, ["seed"]) | {profile.seed_field: body["seed"]}
    if request.tool_choice.mode == "required" and not profile.forced_calls:
        body = body | {"tool_choice": "auto"}
    if body.get("tools") and not profile.root_unions:
        body = body | {"tools": list(map(_with_object_parameters, body["tools"]))}
    messages = _accepted_history(body["messages"], profile)
    if profile.cache_marks and "cache_control" not in body:
        messages = with_cache_marks(messages, request, target)
    return body | {"messages": messages}


def _with_accepted_effort(body: Json, request: Request, profile: ModelProfile) -> Json:
    effort = body.get("reasoning_effort")
    if profile.thinking_switch and (effort in OFF_EFFORTS or request.tool_choice.mode == "required"):
        return others(body, ["reasoning_effort"]) | {"thinking": {"type": "disabled"}}
    can_stop = nearest_effort("none", profile) == "none"
    if body.get("tools") and not profile.tools_with_reasoning and can_stop and is_reasoning(effort, profile):
        _suggest_responses(body["model"])
        return body | {"reasoning_effort": "none"}
    if effort:
        return body | {"reasoning_effort": nearest_effort(effort, profile)}
    return body


@lru_cache(maxsize=256)
def _suggest_responses(model: str) -> None:
    """Warn that the model's reasoning is turned off. The cache makes it once for each model."""
    log.warning(
        "%r refuses tools while it reasons on Chat Completions, so its reasoning is turned off. "
        'Set kind = "responses" in its entry to keep both.',
        model[:200],
    )


def _with_accepted_limit(body: Json, profile: ModelProfile) -> Json:
    limit = next(filter(None, map(body.get, LIMIT_FIELDS)), None)
    if profile.limit_field is None or limit is None:
        return body
    return others(body, LIMIT_FIELDS) | {profile.limit_field: limit}


def _with_object_parameters(tool: Json) -> Json:
    if not isinstance(tool.get("function"), dict):
        return tool
    return tool | {"function": with_object_root(tool["function"], "parameters")}


def _accepted_history(messages: list[Json], profile: ModelProfile) -> list[Json]:
    if profile.refused_in_history:
        messages = [_without_fields(message, profile.refused_in_history) for message in messages]
    if profile.signs_calls == "reasoning_content":
        messages = list(map(_with_reasoning_content, messages))
    elif profile.signs_calls == "thought_signature":
        messages = list(map(_with_thought_signature, messages))
    if not profile.user_after_tool:
        messages = list(_with_reply_after_results(messages))
    return messages


def _without_fields(message: Json, names: tuple[str, ...]) -> Json:
    if message["role"] != "assistant":
        return message
    kept = others(message, names)
    if kept.get("tool_calls"):
        kept["tool_calls"] = [others(call, names) for call in kept["tool_calls"]]
    return kept


def _with_reasoning_content(message: Json) -> Json:
    """Give a reply that another model wrote a blank in place of this model's reasoning."""
    if message["role"] != "assistant" or message.get("reasoning_content") or message.get("reasoning"):
        return message
    return message | {"reasoning_content": " "}


def _with_thought_signature(message: Json) -> Json:
    """Give calls that another model wrote the stand-in that Google documents for them."""
    if message["role"] != "assistant" or not message.get("tool_calls"):
        return message
    first, *rest = message["tool_calls"]
    if first.get("extra_content"):
        return message
    return message | {"tool_calls": [first | _STAND_IN_SIGNATURE, *rest]}


def _with_reply_after_results(messages: list[Json]) -> Iterator[Json]:
    previous_role = None
    for message in messages:
        if previous_role == "tool" and message["role"] not in ("tool", "assistant"):
            yield _AFTER_RESULTS
        yield message
        previous_role = message["role"]
