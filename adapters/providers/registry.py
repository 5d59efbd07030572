"""Lists the providers that an entry can name."""

from agentspec.adapters.providers import (
    anthropic,
    azure,
    bedrock,
    cerebras,
    deepseek,
    gemini,
    groq,
    mistral,
    ollama,
    openai,
    openrouter,
    sglang,
    vertex,
    vllm,
)
from agentspec.adapters.providers.base import Provider

_MODULES = (
    anthropic,
    azure,
    bedrock,
    cerebras,
    deepseek,
    gemini,
    groq,
    mistral,
    ollama,
    openai,
    openrouter,
    sglang,
    vertex,
    vllm,
)

PROVIDERS: dict[str, Provider] = {module.PROVIDER.name: module.PROVIDER for module in _MODULES}

UNNAMED = Provider("", kinds=(), needs_key=False, refuses_unknown_fields=None, takes_cache_key=None)
"""Stands for the provider of an entry that names none."""


def provider_named(name: str | None) -> Provider:
    return PROVIDERS.get(name or "", UNNAMED)
