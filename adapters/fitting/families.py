"""Lists the families of models, and finds the profile of a model from its name and its provider."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from agentspec.adapters.wire.profile import ModelProfile
from agentspec.core.errors import SetupError


@dataclass(frozen=True, slots=True)
class ModelFamily:
    name: str
    pattern: str
    """It is found in the names of the family's models."""
    profile: ModelProfile


_THREE_EFFORTS = ("low", "medium", "high")
_FOREIGN_FIELDS = ("reasoning_content", "reasoning_details", "extra_content")

_CLAUDE_4_6 = ModelProfile(late_system=False, root_unions=False, default_max_tokens=64_000)
_CLAUDE_4_5 = replace(_CLAUDE_4_6, reasoning="budget")
_CLAUDE_4 = replace(_CLAUDE_4_5, strict_tools=False, default_max_tokens=16_000)
_CLAUDE_4_7 = replace(_CLAUDE_4_6, sampling=False, thinking_budget=False, reasons_by_default=True)
_CLAUDE_4_8 = replace(_CLAUDE_4_7, late_system=True)
_CLAUDE_5 = replace(_CLAUDE_4_8, top_efforts_need_thinking=True)
_FABLE_5 = replace(_CLAUDE_5, thinking_off=None)
_OPUS_5_5 = replace(_FABLE_5, forced_calls=False)

_GPT_5_1 = ModelProfile(
    efforts=("none", *_THREE_EFFORTS, "xhigh", "max"),
    sampling=False,
    root_unions=False,
    limit_field="max_completion_tokens",
)
_GPT_5 = replace(_GPT_5_1, reasons_by_default=True, efforts=("minimal", *_THREE_EFFORTS))
_GPT_5_4 = replace(_GPT_5_1, tools_with_reasoning=False)
_GPT_5_5 = replace(_GPT_5_4, reasons_by_default=True)
_GPT_5_6 = replace(_GPT_5_5, cache_breakpoints=True)

_GEMINI_3 = ModelProfile(efforts=_THREE_EFFORTS, signs_calls="thought_signature")
_DEEPSEEK = ModelProfile(signs_calls="reasoning_content", thinking_switch=True, limit_field="max_tokens")
_MISTRAL = ModelProfile(
    reasoning="none",
    call_id=r"[a-zA-Z0-9]{9}",
    user_after_tool=False,
    limit_field="max_tokens",
    refused_in_history=(*_FOREIGN_FIELDS, "reasoning"),
)

FAMILIES = (
    ModelFamily("claude-3", r"claude-3(?!-7)", replace(_CLAUDE_4, reasoning="none", default_max_tokens=4096)),
    ModelFamily("claude-4", r"claude-3-7|claude-\w+-4(-[01]\b|-20|$|@)", _CLAUDE_4),
    ModelFamily("claude-4-5", r"claude-\w+-4-5", _CLAUDE_4_5),
    ModelFamily("claude-4-6", r"claude-\w+-4-6", _CLAUDE_4_6),
    ModelFamily("claude-4-7", r"claude-opus-4-7|claude-sonnet-5(?!-\d\b)", _CLAUDE_4_7),
    ModelFamily("claude-sonnet-5-5", r"claude-sonnet-5-5", replace(_OPUS_5_5, thinking_off="between_tools")),
    ModelFamily("claude-opus-5-5", r"claude-(opus|sonnet)-5-[5-9]\b|claude-(fable|mythos)-5-[1-9]\b", _OPUS_5_5),
    ModelFamily("claude-fable-5", r"claude-(fable|mythos)-5", _FABLE_5),
    ModelFamily("claude-4-8", r"claude-\w+-4-[89]", _CLAUDE_4_8),
    ModelFamily("claude-5", r"claude-\w+-[5-9]", _CLAUDE_5),
    ModelFamily("claude", r"claude-", replace(_CLAUDE_4_8, thinking_budget=True, reasons_by_default=False)),
    ModelFamily("gpt-oss", r"gpt-oss", ModelProfile(efforts=_THREE_EFFORTS)),
    ModelFamily("gpt-4", r"\b(chat)?gpt-[34]", ModelProfile(reasoning="none", root_unions=False)),
    ModelFamily(
        "gpt-6-astra",
        r"\bgpt-6(\.\d)?-astra|\bgpt-6\.\d-sol",
        replace(_GPT_5_6, efforts=(*_THREE_EFFORTS, "xhigh", "max")),
    ),
    ModelFamily("gpt-5-pro", r"\bgpt-5-pro\b", replace(_GPT_5, efforts=("high",))),
    ModelFamily("gpt-5.2-pro", r"\bgpt-5\.[2-5]-pro\b", replace(_GPT_5, efforts=("medium", "high", "xhigh"))),
    ModelFamily("gpt-5.1-chat", r"\bgpt-5\.[1-3]-chat", replace(_GPT_5, efforts=("medium",))),
    ModelFamily("gpt-5.6", r"\bgpt-(5\.[6-9]|[6-9])", _GPT_5_6),
    ModelFamily("gpt-5.5", r"\bgpt-5\.5", _GPT_5_5),
    ModelFamily("gpt-5.4", r"\bgpt-5\.4", _GPT_5_4),
    ModelFamily("gpt-5.1", r"\bgpt-5(\.\d|-chat)", _GPT_5_1),
    ModelFamily("gpt-5", r"\bgpt-5", _GPT_5),
    ModelFamily("o3", r"(^|[:/])o\d", replace(_GPT_5, efforts=_THREE_EFFORTS)),
    ModelFamily("mistral", r"(mi[sx]|mini|code|dev|magi|pix)s?tral", _MISTRAL),
    ModelFamily("gemini-4-neon", r"gemini-4-(neon|hydrogen)", replace(_GEMINI_3, efforts=(*_THREE_EFFORTS, "xhigh"))),
    ModelFamily("gemini-3", r"gemini-[3-9]", _GEMINI_3),
    ModelFamily("deepseek", r"deepseek-(reasoner|flash|v[4-9])", _DEEPSEEK),
    ModelFamily("kimi", r"kimi-k(2[.-](thinking|[5-9])|[3-9])", ModelProfile(signs_calls="reasoning_content")),
    ModelFamily("generic", r"", ModelProfile()),
)
"""The first family whose pattern is found in a model's name applies."""

_PROVIDER_HOSTS = {
    "openrouter.ai": "openrouter",
    "api.groq.com": "groq",
    "api.cerebras.ai": "cerebras",
    "api.deepseek.com": "deepseek",
    "api.mistral.ai": "mistral",
    "generativelanguage.googleapis.com": "gemini",
}
_PROVIDER_RULES: dict[str, dict[str, Any]] = {
    "cerebras": {"refused_in_history": _FOREIGN_FIELDS},
    "deepseek": {"output_schemas": False},
    "gemini": {"refused_labels": ("store", "metadata")},
    "groq": {"refused_in_history": _FOREIGN_FIELDS, "refused_labels": ("store",)},
    "mistral": {
        "limit_field": "max_tokens",
        "seed_field": "random_seed",
        "refused_in_history": _MISTRAL.refused_in_history,
        "refused_labels": ("store", "user", "safety_identifier"),
    },
    "ollama": {"limit_field": "max_tokens"},
}
"""The fields of a profile that a provider sets for every model that it serves."""
_OPEN_MODEL_HOSTS = ("openrouter", "groq", "cerebras", "mistral", "vllm", "sglang", "llama.cpp", "ollama")


def check_family(entry_name: str, family: str | None) -> None:
    """Raise unless `family` names a family, or a model that belongs to one."""
    if family in (None, "generic") or _family_of(family or "").name != "generic":
        return
    known = ", ".join(one.name for one in FAMILIES)
    raise SetupError(f"[models.{entry_name}] has family = {family!r}, which is not known. Choose from: {known}.")


@lru_cache(maxsize=256)
def provider_at(url: str) -> str | None:
    """Return the provider at this address, if it has rules of its own for the models that it hosts."""
    return _PROVIDER_HOSTS.get(urlsplit(url).hostname or "")


@lru_cache(maxsize=256)
def profile_of(name: str, provider: str | None = None) -> ModelProfile:
    """Return what the model or family of this name accepts from this provider."""
    family = _family_of(name)
    profile = family.profile
    # Gateways that pass `cache_control` on, as OpenRouter does, put the maker before the model's name.
    if family.name.startswith("claude") and (provider == "openrouter" or name.startswith("anthropic/")):
        profile = replace(profile, cache_marks=True)
    if provider in _OPEN_MODEL_HOSTS:
        profile = replace(profile, thinking_switch=False)  # the switch belongs to the maker's own API
    profile = replace(profile, **_PROVIDER_RULES.get(provider or "", {}))
    if profile.signs_calls in profile.refused_in_history:
        profile = replace(profile, signs_calls=None)
    if provider == "groq" and "qwen3" in name.lower():
        profile = replace(profile, efforts=("none", "default"))
    if provider == "cerebras" and name.lower().startswith(("kimi-k3", "zai-glm-5.3")):
        profile = replace(profile, efforts=("low", "high", "max"))
    return profile


def _family_of(name: str) -> ModelFamily:
    name = name.lower().replace("_", "-")
    if "claude" in name:
        name = name.replace(".", "-")  # OpenRouter writes claude-opus-5.5
    for family in FAMILIES:
        if family.name == name:
            return family
    return next(family for family in FAMILIES if re.search(family.pattern, name))
