"""Authenticates clients: by a client key or, with no keys set, as a local program that is not a web page."""

import base64
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from agentspec.adapters.wire.callers import CallerIdentity, credentials_in
from agentspec.config.clients import ClientSettings
from agentspec.core.addresses import is_loopback
from agentspec.core.errors import ApiError, SetupError
from agentspec.core.request import Credential
from agentspec.server.budgets import NamedClient

KEYS_VARIABLE = "AGENTSPEC_API_KEYS"
OWN_HEADER = "x-agentspec-key"
"""Carries the proxy's key for a client whose usual header holds a provider's key."""

_MIN_KEY_LENGTH = 16


@dataclass(frozen=True, slots=True)
class AccessControl:
    digests: frozenset[bytes] = frozenset()
    """Hashes of the client keys, so that the time that a comparison takes reveals nothing about a key."""
    any_host: bool = False
    clients: Mapping[str, NamedClient] = field(default_factory=dict)
    """By the name of the caller who holds the client's key."""

    @classmethod
    def from_environment(
        cls, address: str, clients: Mapping[str, ClientSettings], *, allow_no_keys: bool
    ) -> "AccessControl":
        keys = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
        named = _named_clients(clients)
        if not all(map(_is_fit_to_be_a_key, keys)):
            raise SetupError(
                f"Each key in {KEYS_VARIABLE} must be {_MIN_KEY_LENGTH} or more ASCII characters, with commas between "
                "the keys. `openssl rand -hex 24` makes one."
            )
        keys += named
        if not (keys or allow_no_keys or is_loopback(address)):
            raise SetupError(
                f"Anyone who can reach {address} could spend your provider keys. Set {KEYS_VARIABLE} to the keys "
                "that clients must send, or pass --allow-no-keys if something in front checks them."
            )
        by_caller = {CallerIdentity.holding(key, None).name: client for key, client in named.items()}
        return cls(frozenset(map(_digest, keys)), any_host=allow_no_keys, clients=by_caller)

    def admit(self, headers: Headers, *, read_only: bool) -> CallerIdentity:
        """Identify the caller, or raise ApiError. `read_only` means that the request changes and spends nothing."""
        # A client may send a real key in one header, and a stand-in in another.
        credentials = sorted(credentials_in(headers), key=lambda credential: -len(credential.key))
        upstream_credential = self._upstream_credential(credentials)
        keys = [headers.get(OWN_HEADER, ""), *(credential.key for credential in credentials)]
        if not self.digests:
            self._refuse_web_pages(headers)
            return CallerIdentity.holding("\n".join(sorted(set(keys) - {""})), upstream_credential)
        # A password may only read: a browser sends it again by itself, whichever page makes the request.
        keys.append(_password(headers) if read_only else "")
        key = next((key for key in keys if _digest(key) in self.digests), None)
        if key is None:
            problem = "This is not a key of this proxy" if any(keys) else "This proxy needs a key"
            # Basic makes a browser ask for a password. The dashboard, which sends our own header, asks by itself.
            asks_for_password = read_only and OWN_HEADER not in headers
            raise ApiError(
                f"{problem}. Send one from its {KEYS_VARIABLE}, as a Bearer token or in x-api-key.",
                401,
                code="invalid_api_key",
                headers={"www-authenticate": 'Basic realm="agentspec"' if asks_for_password else "Bearer"},
            )
        return CallerIdentity.holding(key, upstream_credential)

    def _upstream_credential(self, credentials: list[Credential]) -> Credential | None:
        """Return the first credential that could be the client's own key for a provider."""
        for credential in credentials:
            # A value with a space belongs to another scheme, such as a password, and must not reach a provider.
            if " " not in credential.key and _digest(credential.key) not in self.digests:
                return credential
        return None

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


def _named_clients(clients: Mapping[str, ClientSettings]) -> dict[str, NamedClient]:
    """Return the config's clients by their keys."""
    named: dict[str, NamedClient] = {}
    for name, client in clients.items():
        key = os.environ.get(client.api_key_env, "").strip()
        if not _is_fit_to_be_a_key(key):
            raise SetupError(
                f"[clients.{name}] takes its key from {client.api_key_env}, which must hold {_MIN_KEY_LENGTH} or more "
                "ASCII characters. `openssl rand -hex 24` makes one."
            )
        if key in named:
            raise SetupError(f"[clients.{name}] and [clients.{named[key].name}] have the same key.")
        named[key] = NamedClient(name, client.daily_budget)
    return named


def _is_fit_to_be_a_key(key: str) -> bool:
    return len(key) >= _MIN_KEY_LENGTH and key.isascii() and key.isprintable()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _password(headers: Headers) -> str:
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(encoded).decode().partition(":")[2]
    return ""


def _names_this_machine(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return is_loopback(name) or name == "host.docker.internal"
    return False
