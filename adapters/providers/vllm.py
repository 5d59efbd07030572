"""A vLLM server."""

from agentspec.adapters.providers.base import Provider

PROVIDER = Provider(
    "vllm",
    ("openai", "responses"),
    "http://localhost:8000/v1",
    "VLLM_API_KEY",
    needs_key=False,
    server="vllm",
    refuses_unknown_fields=False,
)
