"""An SGLang server."""

from agentspec.adapters.providers.base import Provider

PROVIDER = Provider(
    "sglang",
    ("openai", "responses"),
    "http://localhost:30000/v1",
    "SGLANG_API_KEY",
    needs_key=False,
    server="sglang",
    refuses_unknown_fields=False,
)
