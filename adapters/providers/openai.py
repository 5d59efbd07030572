"""OpenAI's own API."""

from agentspec.adapters.providers.base import Provider

PROVIDER = Provider("openai", ("responses", "openai"), "https://api.openai.com", "OPENAI_API_KEY", takes_cache_key=True)
