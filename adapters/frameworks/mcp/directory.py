"""Merges the entries of one kind from all the servers into one list, in which each has a unique name."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from agentspec.adapters.frameworks.mcp.connection import McpConnection
from agentspec.adapters.frameworks.mcp.exchange import McpNotification
from agentspec.adapters.frameworks.mcp.list_cache import McpListingCache
from agentspec.adapters.frameworks.mcp.listing import TEMPLATES, TOOLS, McpListingKind
from agentspec.adapters.frameworks.mcp.meta import scope_of, stable_meta
from agentspec.adapters.frameworks.mcp.upstream import McpUpstream
from agentspec.adapters.frameworks.mcp.versions import fit_entry
from agentspec.core.jsontext import Json

_MAX_SCOPES = 64
_NO_META = scope_of({})


@dataclass(frozen=True, slots=True)
class ProxiedMcpListEntry:
    """A tool, prompt, resource or template of one server, as the gateway lists it."""

    name: str
    """The name or URI that clients see: the server's own, unless another server has it too."""
    entry: Json
    source: McpListingCache

    @property
    def server(self) -> McpUpstream:
        return self.source.server


class MergedMcpListing:
    """All the servers' entries of one kind, as one list.

    A server may list other things for another tenant, so lists are kept apart by their request's `_meta`.
    """

    def __init__(
        self, kind: McpListingKind, prefixes: dict[McpUpstream, str], publish: Callable[[McpNotification], None]
    ) -> None:
        self.kind = kind
        self._prefixes = prefixes
        self._publish_change = partial(publish, McpNotification(kind.changed, {}))
        self._publish = publish
        self._scopes: dict[str, list[McpListingCache]] = {}
        self._clashing_names: set[str] = set()
        """A name that was ever shared keeps its prefix, so that a call never goes to the wrong server."""
        self._first_owners: dict[str, McpUpstream] = {}
        """Clients may go on using a name that they were given before another server joined with it."""
        for server in prefixes:
            server.on_change.append(self._on_change)
            server.on_down.append(self._on_down)
            server.while_connected.append(self._on_connect)

    async def listed(self, meta: Json, version: str) -> Json:
        """Return the result of a client's list request, from the servers that answer in time."""
        await self.refresh(meta)
        entries = []
        for proxied in self.known(meta).values():
            if proxied.server.problem or self.kind.fault_in(version, proxied.entry):
                continue
            entries.append(fit_entry(version, proxied.entry) | {self.kind.key: proxied.name})
            if self.kind.key == "name" and proxied.name == proxied.entry["name"]:
                self._first_owners[proxied.name] = proxied.server
        merged_meta: Json = {}
        for cache in self._caches(meta):
            merged_meta = cache.listing.meta | merged_meta
        return {self.kind.field: entries, "_meta": merged_meta}

    async def refresh(self, meta: Json) -> None:
        await asyncio.gather(*(cache.refresh(meta) for cache in self._caches(meta)))

    async def find(self, name: str, meta: Json) -> ProxiedMcpListEntry | None:
        """Return the entry of this name, asking only the servers that have to be asked."""
        for scope in (meta, {}):
            found = self._look_up(name, scope)
            if found and not found.source.is_current:
                await found.source.refresh(stable_meta(scope))
                found = self._look_up(name, scope)
            if found:
                return found
        await self.refresh(stable_meta(meta))
        return self._look_up(name, meta)

    def known(self, meta: Json) -> dict[str, ProxiedMcpListEntry]:
        """Return the entries as they were last listed under this `_meta`, without asking any server."""
        return self._named(self._scopes.get(scope_of(meta), []))

    def own_names(self, meta: Json) -> list[tuple[McpUpstream, Collection[str]]]:
        """Return what each server last listed under this `_meta`, by its own names."""
        return [(cache.server, cache.listing.entries) for cache in self._scopes.get(scope_of(meta), [])]

    def problems_of(self, server: McpUpstream) -> list[str]:
        return list(dict.fromkeys(problem for cache in self._caches_of(server) for problem in cache.problems))

    def close(self) -> None:
        for server in self._prefixes:
            for cache in self._caches_of(server):
                cache.close()

    def _look_up(self, name: str, meta: Json) -> ProxiedMcpListEntry | None:
        known = self.known(meta)
        if name not in known and name in self._first_owners:
            return known.get(self._prefixes[self._first_owners[name]] + name)
        return known.get(name)

    def _named(self, caches: Sequence[McpListingCache]) -> dict[str, ProxiedMcpListEntry]:
        counts = Counter(shape for cache in caches for shape in set(map(self._shape, cache.listing.entries)))
        self._clashing_names |= {shape for shape, count in counts.items() if count > 1}
        named: dict[str, ProxiedMcpListEntry] = {}
        for cache in caches:
            for name, entry in cache.listing.entries.items():
                if self._shape(name) in self._clashing_names:
                    name = self._prefixes[cache.server] + name
                    while name in counts or name in named:  # some server may have used the prefix itself
                        name += "_"
                named[name] = ProxiedMcpListEntry(name, entry, cache)
        return named

    def _shape(self, name: str) -> str:
        """Return the form in which names are compared. Two templates clash if only their variables' names differ."""
        return re.sub(r"\{(\W?)[^{}]*\}", r"{\1}", name) if self.kind is TEMPLATES else name

    def _caches(self, meta: Json) -> list[McpListingCache]:
        scope = scope_of(meta)
        caches = self._scopes.pop(scope, None)
        if caches is None:
            caches = [McpListingCache(server, self.kind, self._publish_change) for server in self._prefixes]
        self._scopes[scope] = caches
        if len(self._scopes) > _MAX_SCOPES:
            del self._scopes[next(old for old in self._scopes if old != _NO_META)]
        return caches

    def _caches_of(self, server: McpUpstream) -> Iterator[McpListingCache]:
        return (cache for caches in self._scopes.values() for cache in caches if cache.server is server)

    def _on_change(self, server: McpUpstream, change: McpNotification) -> None:
        if change.method != self.kind.changed:
            return
        for cache in self._caches_of(server):
            cache.outdate()
        self._publish(change)

    def _on_down(self, server: McpUpstream) -> None:
        if any(cache.listing.entries for cache in self._caches_of(server)):
            self._publish_change()

    async def _on_connect(self, server: McpUpstream, connection: McpConnection) -> None:
        if self.kind is TOOLS or self.kind.capability in connection.profile.capabilities:
            self._publish_change()
            await next(cache for cache in self._caches({}) if cache.server is server).refresh({})


def name_prefixes(servers: Sequence[McpUpstream]) -> dict[McpUpstream, str]:
    """Return `SERVER__` for each, in the characters that models accept in a tool's name."""
    labels = _distinct([safe_name(server.name) for server in servers])
    return {server: f"{label}__" for server, label in zip(servers, labels, strict=True)}


def uri_prefixes(servers: Sequence[McpUpstream]) -> dict[McpUpstream, str]:
    """Return `mcp.SERVER+` for each. It lengthens the scheme, so a URI or a template stays valid."""
    labels = _distinct([re.sub(r"[^a-z0-9]", "-", server.name.lower()) for server in servers])
    return {server: f"mcp.{label}+" for server, label in zip(servers, labels, strict=True)}


def safe_name(name: str) -> str:
    """Replace each character that models do not accept in a tool's name."""
    return re.sub(r"[^\w-]", "_", name, flags=re.ASCII)


def _distinct(labels: list[str]) -> list[str]:
    taken: list[str] = []
    for label in labels:
        while label in taken:
            label += "-"
        taken.append(label)
    return taken
