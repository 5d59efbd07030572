"""Finds the server that a resource's URI belongs to."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from mcp.shared.uri_template import InvalidUriTemplate, UriTemplate

from agentspec.adapters.frameworks.mcp.directory import MergedMcpListing, uri_prefixes
from agentspec.adapters.frameworks.mcp.exchange import McpNotification
from agentspec.adapters.frameworks.mcp.listing import RESOURCES, TEMPLATES
from agentspec.adapters.frameworks.mcp.meta import stable_meta
from agentspec.adapters.frameworks.mcp.upstream import McpUpstream
from agentspec.core.jsontext import Json


@dataclass(frozen=True, slots=True)
class McpResourceLocation:
    servers: list[McpUpstream]
    """The servers that may have the resource, in the order of the config."""
    uri: str
    """The URI as those servers know it, without the gateway's prefix."""
    prefix: str = ""


class McpResourceRouter:
    def __init__(self, servers: Sequence[McpUpstream], publish: Callable[[McpNotification], None]) -> None:
        self._prefixes = uri_prefixes(servers)
        self.listed = MergedMcpListing(RESOURCES, self._prefixes, publish)
        self.templates = MergedMcpListing(TEMPLATES, self._prefixes, publish)

    async def locate(self, uri: str, meta: Json) -> McpResourceLocation:
        """Find the servers of a URI or a template. One that none of them lists may be any server's."""
        for server, prefix in self._prefixes.items():
            if uri.startswith(prefix):
                return McpResourceLocation([server], uri.removeprefix(prefix), prefix)
        owners = self._owners(uri, meta)
        if not owners:
            await asyncio.gather(self.listed.refresh(stable_meta(meta)), self.templates.refresh(stable_meta(meta)))
            owners = self._owners(uri, meta)
        return McpResourceLocation(owners or [server for server in self._prefixes if server.connection], uri)

    def relinked(self, block: Json, server: McpUpstream, meta: Json) -> Json:
        """Return a content block whose URI leads back to its own server, even if another has that URI too."""
        match block:
            case {"type": "resource_link", "uri": str(uri)}:
                return block | {"uri": self._client_uri(uri, server, meta)}
            case {"type": "resource", "resource": {"uri": str(uri)}}:
                return block | {"resource": block["resource"] | {"uri": self._client_uri(uri, server, meta)}}
        return block

    def _client_uri(self, uri: str, server: McpUpstream, meta: Json) -> str:
        owners = self._owners(uri, meta)
        # A link to what only another server lists, such as a file, is left as it is.
        if server in owners and len(owners) > 1:
            return self._prefixes[server] + uri
        return uri

    def _owners(self, uri: str, meta: Json) -> list[McpUpstream]:
        """Return the servers that list this URI, or else a template that matches it."""
        for scope in (meta, {}):
            owners = [server for server, uris in self.listed.own_names(scope) if uri in uris]
            if not owners:
                patterns = self.templates.own_names(scope)
                owners = [
                    server for server, templates in patterns if any(_matches(pattern, uri) for pattern in templates)
                ]
            if owners:
                return owners
        return []


def _matches(pattern: str, uri: str) -> bool:
    template = _parsed(pattern)
    return pattern == uri or (template is not None and template.match(uri) is not None)


@lru_cache(maxsize=4096)
def _parsed(pattern: str) -> UriTemplate | None:
    try:
        return UriTemplate.parse(pattern)
    except InvalidUriTemplate:
        return None
