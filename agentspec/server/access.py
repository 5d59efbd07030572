"""Who may ask: the holder of a client key or, with no keys, a program on this machine that is not a web page."""

import base64
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from agentspec.adapters.wire.callers import Caller, credentials_in
from agentspec.core.addresses import is_loopback
from agentspec.core.errors import ApiError, SetupError

KEYS_VARIABLE = "AGENTSPEC_API_KEYS"
OWN_HEADER = "x-agentspec-key"
"""For a client whose usual header holds a provider's key."""

_SHORTEST_KEY = 16


@dataclass(frozen=True, slots=True)
class AccessControl:
    digests: frozenset[bytes] = frozenset()
    """Of the keys, so that the time of a comparison tells nothing of one."""
    any_host: bool = False

    @classmethod
    def from_environment(cls, address: str, *, allow_no_keys: bool) -> "AccessControl":
        keys = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
        if not all(len(key) >= _SHORTEST_KEY and key.isascii() and key.isprintable() for key in keys):
            raise SetupError(
                f"Each key in {KEYS_VARIABLE} must be {_SHORTEST_KEY} or more ASCII characters, with commas between "
                "the keys. `openssl rand -hex 24` makes one."
            )
        if not (keys or allow_no_keys or is_loopback(address)):
            raise SetupError(
                f"Anyone who can reach {address} could spend your provider keys. Set {KEYS_VARIABLE} to the keys "
                "that clients must send, or pass --allow-no-keys if something in front checks them."
            )
        return cls(frozenset(map(_digest, keys)), any_host=allow_no_keys)

    def admit(self, headers: Headers, *, to_read: bool) -> Caller:
        """`to_read`: the request changes and spends nothing."""
        # A client may send a real key in one header, and a stand-in in another.
        given = sorted(credentials_in(headers), key=lambda one: -len(one.key))
        # With a space it is another scheme's, such as a password, and no provider's business.
        theirs = next((one for one in given if " " not in one.key and _digest(one.key) not in self.digests), None)
        if not self.digests:
            self._refuse_web_pages(headers)
            every = sorted({headers.get(OWN_HEADER, ""), *(one.key for one in given)} - {""})
            return Caller.holding("\n".join(every), theirs)
        # A browser sends a password again by itself, whichever page makes the request.
        keys = [headers.get(OWN_HEADER, ""), *(one.key for one in given), _password(headers) if to_read else ""]
        if (key := next((key for key in keys if _digest(key) in self.digests), None)) is None:
            problem = "This is not a key of this proxy" if any(keys) else "This proxy needs a key"
            raise ApiError(
                f"{problem}. Send one from its {KEYS_VARIABLE}, as a Bearer token or in x-api-key.",
                401,
                code="invalid_api_key",
                headers={"www-authenticate": 'Basic realm="agentspec"' if to_read else "Bearer"},
            )
        return Caller.holding(key, theirs)

    def _refuse_web_pages(self, headers: Headers) -> None:
        origin = headers.get("origin", "").lower()
        if origin == "null" or origin.startswith(("http:", "https:")):
            raise ApiError(f"A web page may not use this proxy without a key. Set {KEYS_VARIABLE}.", 403)
        # A page can point a name of its own at this machine, and then needs no Origin to read from it.
        if not (self.any_host or _names_this_machine(headers.get("host", "localhost"))):
            raise ApiError(
                f"This proxy has no keys, so it answers only to localhost, and not to {headers['host'][:80]!r}. "
                f"Set {KEYS_VARIABLE}, or start it with --allow-no-keys.",
                403,
            )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _password(headers: Headers) -> str:
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    with suppress(ValueError):
        return base64.b64decode(encoded).decode().partition(":")[2] if scheme.lower() == "basic" else ""
    return ""


def _names_this_machine(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return is_loopback(name) or name == "host.docker.internal"
    return False
