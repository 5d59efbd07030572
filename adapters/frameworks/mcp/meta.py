"""Reads a request's `_meta`, and tells which part of it can change the result."""

import json
from typing import get_args

from mcp import types

from agentspec.core.jsontext import Json

LOG_LEVELS: tuple[str, ...] = get_args(types.LoggingLevel)
"""The log levels, the most verbose first."""

ENVELOPE = frozenset(
    {
        types.PROTOCOL_VERSION_META_KEY,
        types.CLIENT_INFO_META_KEY,
        types.CLIENT_CAPABILITIES_META_KEY,
        types.LOG_LEVEL_META_KEY,
    }
)
"""What each request carries since 2026-07-28, in place of a handshake."""

_PER_CALL_KEYS = frozenset({"progressToken", "traceparent", "tracestate", "claudecode/toolUseId"})
"""Keys that only label a call. Any other may name a tenant, and so may `baggage`."""
_PER_CODEX_CALL_KEYS = _PER_CALL_KEYS | {"callId", "itemId"}
"""Codex labels a call with two more keys. From another client, these plain names could mean anything."""


def stable_meta(meta: Json) -> Json:
    """Return the keys that are expected to be the same in the client's next request."""
    per_call = _PER_CODEX_CALL_KEYS if "x-codex-turn-metadata" in meta else _PER_CALL_KEYS
    return {key: value for key, value in meta.items() if key not in per_call}


def scope_of(meta: Json) -> str:
    """Return a key that is equal for two requests only if one's result may answer the other."""
    return json.dumps(stable_meta(meta), sort_keys=True)


def without_envelope(meta: Json) -> Json:
    return {key: value for key, value in meta.items() if key not in ENVELOPE}


def is_at_least(level: object, threshold: str | None) -> bool:
    """Return whether a log message of this level is wanted. With no threshold, none is."""
    if threshold not in LOG_LEVELS:
        return False
    return level in LOG_LEVELS[LOG_LEVELS.index(threshold) :]
