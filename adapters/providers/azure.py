"""Azure OpenAI, with a key or with a Microsoft Entra token."""

import time
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from agentspec.adapters.providers.base import (
    Location,
    Provider,
    SignInError,
    Token,
    TokenSource,
    first_variable,
    require_extra,
)

if TYPE_CHECKING:
    from azure.identity import DefaultAzureCredential

_SCOPE = "https://ai.azure.com/.default"
_MARGIN_SECONDS = 240


class Azure(Provider):
    def address(self, location: Location) -> str:
        endpoint = location.base_url or first_variable("AZURE_OPENAI_ENDPOINT")
        if endpoint is None:
            raise ValueError('it needs base_url = "https://RESOURCE.openai.azure.com", or AZURE_OPENAI_ENDPOINT')
        parts = urlsplit(endpoint)
        if parts.path.strip("/"):
            return endpoint
        return parts._replace(path="/openai/v1").geturl()

    def check_installed(self, *, has_key: bool) -> None:
        if not has_key:
            require_extra("azure", f"a key in {self.key_variable}, or azure-identity", "azure.identity")

    def key_headers(self, key: str) -> dict[str, str]:
        is_entra_token = key.startswith("eyJ") and key.count(".") == 2
        if is_entra_token:
            return {"authorization": f"Bearer {key}"}
        return {"api-key": key}

    def token_source(self, location: Location) -> TokenSource:
        return EntraSignIn()


class EntraSignIn:
    """Fetches tokens through azure-identity's default chain of credentials."""

    @cached_property
    def _credential(self) -> "DefaultAzureCredential":
        from azure.identity import DefaultAzureCredential

        return DefaultAzureCredential()

    def __call__(self) -> Token:
        from azure.core.exceptions import AzureError

        try:
            token = self._credential.get_token(_SCOPE)
        except (AzureError, ValueError) as error:
            raise SignInError(
                f"azure-identity got no Entra token ({type(error).__name__}). "
                "Run `az login`, or set AZURE_OPENAI_API_KEY."
            ) from None
        return Token(token.token, token.expires_on - time.time() - _MARGIN_SECONDS)


PROVIDER = Azure(
    "azure", ("responses", "openai"), key_variable="AZURE_OPENAI_API_KEY", needs_key=False, takes_cache_key=True
)
