"""OpenRouter, which serves many makers' models."""

from agentspec.adapters.providers.base import Provider

PROVIDER = Provider(
    "openrouter",
    ("openai", "responses"),
    "https://openrouter.ai/api/v1",
    "OPENROUTER_API_KEY",
    refuses_unknown_fields=None,
    takes_cache_key=None,
)
