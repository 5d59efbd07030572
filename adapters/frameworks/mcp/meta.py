"""What a request's `_meta` says, and which part of it can change the result."""

import json
from typing import get_args

from mcp import types

from agentspec.core.jsontext import Json

LOG_LEVELS: tuple[str, ...] = get_args(types.LoggingLevel)
"""From the most verbose."""

ENVELOPE = frozenset(
    {
        types.PROTOCOL_VERSION_META_KEY,
        types.CLIENT_INFO_META_KEY,
        types.CLIENT_CAPABILITIES_META_KEY,
        types.LOG_LEVEL_META_KEY,
    }
)
"""What each request carries since 2026-07-28, in place of a handshake."""

_OF_ONE_CALL = frozenset({"progressToken", "traceparent", "tracestate", "claudecode/toolUseId"})
"""Keys that only label a call. Any other may name a tenant, and so may `baggage`."""
_OF_ONE_CODEX_CALL = _OF_ONE_CALL | {"callId", "itemId"}
"""From another client, these plain names could mean anything."""


def lasting(meta: Json) -> Json:
    """Return the keys that are expected to be the same in the client's next request."""
    passing = _OF_ONE_CODEX_CALL if "x-codex-turn-metadata" in meta else _OF_ONE_CALL
    return {key: value for key, value in meta.items() if key not in passing}


def scope_of(meta: Json) -> str:
    """Return a key that is equal for two requests only if one's result may answer the other."""
    return json.dumps(lasting(meta), sort_keys=True)


def without_envelope(meta: Json) -> Json:
    return {key: value for key, value in meta.items() if key not in ENVELOPE}


def is_at_least(level: object, threshold: str | None) -> bool:
    """Return whether a log message of this level is wanted. With no threshold, none is."""
    if threshold not in LOG_LEVELS:
        return False
    return level in LOG_LEVELS[LOG_LEVELS.index(threshold) :]
