"""Which server a URI belongs to."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from mcp.shared.uri_template import InvalidUriTemplate, UriTemplate

from agentspec.adapters.frameworks.mcp.directory import MergedListing, uri_prefixes
from agentspec.adapters.frameworks.mcp.exchange import McpNotification
from agentspec.adapters.frameworks.mcp.listing import RESOURCES, TEMPLATES
from agentspec.adapters.frameworks.mcp.meta import lasting
from agentspec.adapters.frameworks.mcp.upstream import McpUpstream
from agentspec.core.jsontext import Json


@dataclass(frozen=True, slots=True)
class ResourceLocation:
    servers: list[McpUpstream]
    """Those that may have it, in the order of the config."""
    uri: str
    """As they know it."""
    prefix: str = ""


class ResourceRouter:
    def __init__(self, servers: Sequence[McpUpstream], publish: Callable[[McpNotification], None]) -> None:
        self._prefixes = uri_prefixes(servers)
        self.listed = MergedListing(RESOURCES, self._prefixes, publish)
        self.templates = MergedListing(TEMPLATES, self._prefixes, publish)

    async def locate(self, uri: str, meta: Json) -> ResourceLocation:
        """Find the servers of a URI or a template. One that none of them lists may be any server's."""
        for server, prefix in self._prefixes.items():
            if uri.startswith(prefix):
                return ResourceLocation([server], uri.removeprefix(prefix), prefix)
        claimants = self._claimants(uri, meta)
        if not claimants:
            await asyncio.gather(self.listed.refresh(lasting(meta)), self.templates.refresh(lasting(meta)))
            claimants = self._claimants(uri, meta)
        return ResourceLocation(claimants or [server for server in self._prefixes if server.connection], uri)

    def relinked(self, block: Json, server: McpUpstream, meta: Json) -> Json:
        """Return a content block whose URI leads back to its own server, even if another has that URI too."""
        match block:
            case {"type": "resource_link", "uri": str(uri)}:
                return block | {"uri": self._shown(uri, server, meta)}
            case {"type": "resource", "resource": {"uri": str(uri)}}:
                return block | {"resource": block["resource"] | {"uri": self._shown(uri, server, meta)}}
        return block

    def _shown(self, uri: str, server: McpUpstream, meta: Json) -> str:
        claimants = self._claimants(uri, meta)
        # A link to what only another server lists, such as a file, is left as it is.
        if server in claimants and len(claimants) > 1:
            return self._prefixes[server] + uri
        return uri

    def _claimants(self, uri: str, meta: Json) -> list[McpUpstream]:
        for scope in (meta, {}):
            claimants = [server for server, uris in self.listed.own_names(scope) if uri in uris]
            if not claimants:
                patterns = self.templates.own_names(scope)
                claimants = [server for server, own in patterns if any(_matches(pattern, uri) for pattern in own)]
            if claimants:
                return claimants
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
