"""Caches the last answer to one server's list request under one `_meta`, to stand in while the server is slow."""

import asyncio
import logging
import time
from collections.abc import Callable

import anyio
from mcp import MCPError

from agentspec.adapters.frameworks.mcp.connection import McpConnection
from agentspec.adapters.frameworks.mcp.listing import McpListingKind, McpServerListing
from agentspec.adapters.frameworks.mcp.upstream import BRIEF_SECONDS, McpUpstream
from agentspec.core.jsontext import Json

log = logging.getLogger(__name__)

_LIST_SECONDS = 60
_MAX_PROBLEMS = 20


class McpListingCache:
    def __init__(self, server: McpUpstream, kind: McpListingKind, on_late_change: Callable[[], None]) -> None:
        """Start empty. `on_late_change` is called when a list arrives after a client has had to do without it."""
        self.server = server
        self.listing = McpServerListing(kind)
        self._on_late_change = on_late_change
        self._is_complete = False
        self._changes = 0
        self._read_at: tuple[McpConnection, int] | None = None
        self._task: asyncio.Task[None] | None = None
        self._began = 0.0
        self._missed: set[str] | None = None
        """The names that were given out in place of an answer that is overdue."""

    @property
    def is_current(self) -> bool:
        """Whether the list was read on the present connection, and the server has announced no change since."""
        return self._read_at == (self.server.connection, self._changes)

    @property
    def problems(self) -> list[str]:
        problems = self.listing.problems[:_MAX_PROBLEMS]
        if self._missed is not None:
            problems.insert(0, f"{self.listing.kind.method} has not been answered")
        return problems

    def outdate(self) -> None:
        self._changes += 1

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def refresh(self, meta: Json) -> None:
        """Ask the server again, and wait for it only so long. The request goes on after that."""
        deadline = time.monotonic() + self.server.settings.wait_seconds
        await self.server.settle()
        if self.server.connection is None:
            return
        if self._task is None or self._task.done():
            self._began = time.monotonic()
            self._task = asyncio.create_task(self._read(self.server.connection, meta))
        if self._missed is not None:
            return
        deadline = min(deadline, self._began + self._wait_seconds(self.server.connection))
        _, overdue = await asyncio.wait([self._task], timeout=deadline - time.monotonic())
        if overdue and self._missed is None:
            self._missed = set(self.listing.entries)
            log.warning("The MCP server %r is slow to answer %s.", self.server.name, self.listing.kind.method)

    def _wait_seconds(self, connection: McpConnection) -> float:
        if self.listing.kind.capability in connection.profile.capabilities and not self._is_complete:
            return self.server.settings.wait_seconds
        return BRIEF_SECONDS

    async def _read(self, connection: McpConnection, meta: Json) -> None:
        known_problems = self.listing.problems
        with anyio.move_on_after(max(_LIST_SECONDS, self.server.settings.wait_seconds)) as limit:
            changes = self._changes
            await self._read_once(connection, meta)
            if changes != self._changes:  # the answer may be from before the change
                changes = self._changes
                await self._read_once(connection, meta)
        if limit.cancelled_caught:
            return
        self._read_at = (connection, changes)
        for problem in self.listing.problems[:_MAX_PROBLEMS]:
            if problem not in known_problems:
                log.warning("The MCP server %r: %s", self.server.name, problem)
        if self._missed is not None and self._missed != self.listing.entries.keys():
            self._on_late_change()
        self._missed = None

    async def _read_once(self, connection: McpConnection, meta: Json) -> None:
        listing = McpServerListing(self.listing.kind)
        if not self._is_complete:
            self.listing = listing  # its first pages are better than nothing
        try:
            await listing.read(connection, meta)
        except MCPError as error:
            if listing.kind.capability in connection.profile.capabilities:
                listing.problems.append(f"{listing.kind.method} failed: {error.message!r:.300}")
            if connection.closed.is_set():
                return
        self.listing = listing
        self._is_complete = True
