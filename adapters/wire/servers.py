"""Tells what sort of server is behind a Chat Completions address, which decides the extra fields it can be sent."""

import re
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from agentspec.adapters.providers.registry import provider_named
from agentspec.config.models import ServerName

Server = ServerName | Literal["provider", "unknown"]
"""A provider refuses fields that it does not know. An unknown server gets those that the client itself sent."""

_PROVIDER_HOSTS = re.compile(
    r"(^|\.)(openai\.com|anthropic\.com|openai\.azure\.com|googleapis\.com|mistral\.ai|groq\.com|cerebras\.ai)$"
)
_CLOSED_MODELS = re.compile(r"(^|[:/.-])((chat)?gpt-\d|claude-|gemini-)|(^|[:/])o\d\b", re.IGNORECASE)
# An open model that was taught by a closed one is often named after both.
_OPEN_MODELS = re.compile(r"qwen|llama|gemma|mistral|glm|deepseek|oss\b|distill|gguf|\b\d+b\b", re.IGNORECASE)


@lru_cache(maxsize=256)
def server_of(named: ServerName | None, url: str, model: str, provider: str | None = None) -> Server:
    """Return the server that the config names, or else the one that the provider, address or model shows."""
    if named is not None:
        return named
    is_strict = provider_named(provider).refuses_unknown_fields
    if is_strict is None:
        is_strict = bool(_PROVIDER_HOSTS.search(urlsplit(url).hostname or "")) or is_closed(model)
    return "provider" if is_strict else "unknown"


def is_closed(model: str) -> bool:
    """Return whether the name is that of a model which only its maker serves."""
    return _CLOSED_MODELS.search(model) is not None and _OPEN_MODELS.search(model) is None
