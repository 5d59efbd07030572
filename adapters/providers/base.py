"""Defines what a provider says about itself: its address, its sign-in and the form of its requests."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from agentspec.core.errors import SetupError


@dataclass(frozen=True, slots=True)
class Location:
    """The settings of an entry that say where its model runs."""

    base_url: str | None = None
    region: str | None = None
    project: str | None = None


@dataclass(frozen=True, slots=True)
class HttpCall:
    """A request that is ready to be signed and sent."""

    path: str
    query: str
    headers: Mapping[str, str] = field(repr=False)
    body: bytes | None = field(repr=False)
    to_sse: Callable[[bytes], bytes] | None = None
    """Turns each chunk of the reply into server-sent events, if the provider frames its streams in another way."""


Signer = Callable[[str, HttpCall], Mapping[str, str]]
"""Takes a URL and the call to it, and returns the headers that sign the call."""


@dataclass(frozen=True, slots=True, repr=False)
class Token:
    """A credential that expires."""

    secret: str
    seconds: float
    """It is to be fetched again after this long."""
    signer: Signer | None = None
    """If this is set, it signs each request, and the secret is not sent."""
    other_secrets: tuple[str, ...] = ()


TokenSource = Callable[[], Token]
"""Fetches a token. It may block, so it is called in a thread."""


class SignInError(Exception):
    """Raised when no token can be had. Its message holds no secret."""


@dataclass(frozen=True)
class Provider:
    """A provider that takes its protocol unchanged, at a fixed address and with a key. The clouds subclass it."""

    name: str
    kinds: tuple[str, ...]
    base_url: str = ""
    key_variable: str | None = None
    needs_key: bool = True
    """Says whether an unset `key_variable` is an error."""
    server: str | None = None
    """The default of the entry's `server` setting."""
    settings: tuple[str, ...] = ()
    """Names which of `region` and `project` it takes."""
    lists_models: bool = True
    versioned_paths: bool = True
    """Says whether its routes are under a version, such as /v1."""
    refuses_unknown_fields: bool | None = True
    """If this is None, the entry's address and model decide."""
    takes_cache_key: bool | None = False
    """Says whether it takes `prompt_cache_key`. If this is None, the entry's address and model decide."""
    expired_statuses: tuple[int, ...] = (401,)
    """The statuses with which it refuses a token that has expired."""

    def address(self, location: Location) -> str:
        """Return the base URL. Raise ValueError if a setting is missing."""
        return location.base_url or self.base_url

    def check_installed(self, *, has_key: bool) -> None:
        """Raise SetupError if a library that it needs is missing."""

    def key_headers(self, key: str) -> dict[str, str] | None:
        """Return the headers that carry a key, or None if they are the protocol's usual ones."""
        return None

    def token_source(self, location: Location) -> TokenSource | None:
        """Return the provider's own sign-in, for an entry that has no key."""
        return None

    def rewrite(self, call: HttpCall, location: Location) -> HttpCall:
        """Return the call in the form that this provider takes."""
        return call


def first_variable(*names: str) -> str | None:
    """Return the value of the first of these environment variables that is set."""
    values = (os.environ.get(name, "").strip() for name in names)
    return next(filter(None, values), None)


def require_extra(extra: str, package: str, *modules: str) -> None:
    """Raise SetupError, with the install line, if one of the modules is missing. None of them is imported."""
    try:
        is_installed = all(find_spec(module) for module in modules)
    except ModuleNotFoundError:
        is_installed = False
    if not is_installed:
        raise SetupError(
            f'provider = "{extra}" needs {package}. '
            f'Install agentspec-proxy with its "{extra}" extra: pip install ".[{extra}]"'
        )
