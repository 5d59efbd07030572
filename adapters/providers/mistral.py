"""Mistral's own API."""

from agentspec.adapters.providers.base import Provider

PROVIDER = Provider("mistral", ("openai",), "https://api.mistral.ai/v1", "MISTRAL_API_KEY", takes_cache_key=True)
