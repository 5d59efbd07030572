"""Who a request is from."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from agentspec.core.request import Credential

SCOPE_KEY = "agentspec.caller"


class Caller(NamedTuple):
    name: str
    """The same for a key in any of the headers that clients use."""
    credential: Credential | None
    """What it sent that may be a provider's key."""

    @classmethod
    def holding(cls, key: str, credential: Credential | None) -> "Caller":
        return cls(hashlib.sha256(key.encode()).hexdigest()[:32], credential)


def credentials_in(headers: Mapping[str, str]) -> list[Credential]:
    given = [Credential(key) for name in ("x-api-key", "api-key") if (key := headers.get(name))]
    scheme, _, token = (whole := headers.get("authorization", "")).partition(" ")
    key = token.strip() if scheme.lower() == "bearer" else whole
    return [*given, Credential(key, bearer=True)] if key else given


def caller_in(scope: Mapping[str, Any]) -> Caller:
    """As the server admitted it."""
    caller: Caller = scope[SCOPE_KEY]
    return caller
