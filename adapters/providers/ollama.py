"""An Ollama server."""

from agentspec.adapters.providers.base import Provider

PROVIDER = Provider(
    "ollama",
    ("openai", "responses"),
    "http://localhost:11434/v1",
    "OLLAMA_API_KEY",
    needs_key=False,
    refuses_unknown_fields=False,
)
