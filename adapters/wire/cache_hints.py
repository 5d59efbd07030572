"""Decides when a request gets cache hints that its client left out, and makes OpenAI's `prompt_cache_key`."""

import hashlib
import re
from functools import lru_cache
from urllib.parse import urlsplit

from agentspec.adapters.providers.registry import provider_named
from agentspec.adapters.wire.servers import is_closed
from agentspec.core.jsontext import Json, dumps
from agentspec.core.messages import joined_text
from agentspec.core.request import Request

CACHE_KEY = "prompt_cache_key"

_OPENAI_HOSTS = re.compile(r"(^|\.)(openai\.com|openai\.azure\.com)$")
_OPENAI_MODELS = re.compile(r"(^|[:/])((chat)?gpt-\d|o\d\b)", re.IGNORECASE)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LONGEST_SESSION = 512


def next_turn_is_likely(request: Request) -> bool:
    """Return whether the conversation has had a reply already, or lets the model choose among tools.

    A single question, or a forced call that only extracts data, would pay for a cache write that nobody reads.
    """
    if request.tools and request.tool_choice.mode != "none" and request.tool_choice.name is None:
        return True
    return any(message.role == "assistant" for message in request.messages[:-1])


@lru_cache(maxsize=256)
def takes_cache_key(url: str, model: str, provider: str | None = None) -> bool:
    """Return whether the named provider takes the key, or else whether the address or the model is OpenAI's."""
    takes_key = provider_named(provider).takes_cache_key
    if takes_key is not None:
        return takes_key
    if _OPENAI_HOSTS.search(urlsplit(url).hostname or ""):
        return True
    return is_closed(model) and _OPENAI_MODELS.search(model) is not None


def with_cache_key(body: Json, request: Request) -> Json:
    """Return the body with the client's own key, or else with one that is the same on every turn."""
    if body.get(CACHE_KEY) is not None:
        return body
    own_key = request.native.value.get(CACHE_KEY) if request.native else None
    if isinstance(own_key, str):
        return body | {CACHE_KEY: own_key}
    if not next_turn_is_likely(request):
        return body
    opening = next((message.parts for message in request.messages if message.role == "user"), ())
    digest = hashlib.sha256(dumps([request.caller, joined_text(opening)]))
    return body | {CACHE_KEY: f"agentspec-{digest.hexdigest()[:32]}"}


def session_in(label: object) -> str | None:
    """Return a client's label for its request if that has a UUID, as those of Claude Code's and Codex's sessions do."""
    if isinstance(label, str) and len(label) <= _LONGEST_SESSION and _UUID.search(label):
        return label
    return None
