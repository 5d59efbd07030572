"""Holds the API key for one upstream, and keeps it out of whatever comes back."""

from agentspec.adapters.wire.protocol import Codec
from agentspec.core.errors import ApiError
from agentspec.core.request import Credential

# Local servers take any key, such as "EMPTY" or "lm-studio". Those are no secrets, and a model may well write them.
_SHORTEST_IN_ERRORS = 8
_SHORTEST_IN_REPLIES = 20


class UpstreamKey:
    def __init__(self, codec: Codec, key: str | None, *, as_bearer: bool = False) -> None:
        header, prefix = codec.key_header
        if as_bearer:
            header = "authorization"
            prefix = "Bearer "
        self.headers = {header: prefix + key} if key else {}
        self._secret = (key or "").encode()

    @classmethod
    def of_caller(cls, name: str, codec: Codec, given: Credential | None, *, same_protocol: bool) -> "UpstreamKey":
        """Return the caller's own provider key. Raise a 401 if the caller sent none that is usable."""
        if given is None or not (given.key.isascii() and given.key.isprintable()):
            raise ApiError(
                f"{name!r} uses each caller's own provider key. Send it as the API key, "
                "and any key of this proxy in x-agentspec-key.",
                401,
                code="invalid_api_key",
            )
        # Anthropic takes keys in one header and tokens in another.
        return cls(codec, given.key, as_bearer=given.bearer and same_protocol)

    def removed_from(self, data: bytes, *, is_reply: bool = True) -> bytes:
        """Return `data` with the key redacted."""
        shortest = _SHORTEST_IN_REPLIES if is_reply else _SHORTEST_IN_ERRORS
        if len(self._secret) < shortest:
            return data
        return data.replace(self._secret, b"[key]")
