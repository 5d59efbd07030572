"""DeepSeek's own API."""

from agentspec.adapters.providers.base import Provider

PROVIDER = Provider(
    "deepseek", ("openai", "responses"), "https://api.deepseek.com", "DEEPSEEK_API_KEY", refuses_unknown_fields=False
)
