"""Reads one of a server's lists, page by page."""

from dataclasses import dataclass, field

from mcp import MCPError, types
from mcp.shared.inbound import find_invalid_x_mcp_header

from agentspec.adapters.frameworks.mcp.connection import McpConnection
from agentspec.adapters.frameworks.mcp.versions import fault_in, fit_entry
from agentspec.core.jsontext import Json

_MAX_PAGES = 1000
_MAX_ENTRIES = 100_000


@dataclass(frozen=True, slots=True)
class McpListingKind:
    """One of the protocol's lists: tools, prompts, resources or resource templates."""

    method: str
    field: str
    """The result's field that holds the entries."""
    key: str
    """The entry's field by which it is asked for."""
    capability: str

    @property
    def changed(self) -> str:
        return f"notifications/{self.capability}/list_changed"

    def fault_in(self, version: str, entry: object) -> str | None:
        """Return why an entry is not valid in this protocol version, or None if it is valid."""
        if not isinstance(entry, dict):
            return "it is not an object"
        fault = fault_in(self.method, version, {self.field: [fit_entry(version, entry)]})
        return fault and fault.removeprefix(f"{self.field}.0.")


TOOLS = McpListingKind("tools/list", "tools", "name", "tools")
PROMPTS = McpListingKind("prompts/list", "prompts", "name", "prompts")
RESOURCES = McpListingKind("resources/list", "resources", "uri", "resources")
TEMPLATES = McpListingKind("resources/templates/list", "resourceTemplates", "uriTemplate", "resources")


@dataclass(eq=False)
class McpServerListing:
    kind: McpListingKind
    entries: dict[str, Json] = field(default_factory=dict)
    meta: Json = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    async def read(self, connection: McpConnection, meta: Json) -> None:
        """Fill in the entries as pages arrive. A fault costs only its entry, or the pages after it."""
        params: Json = {"_meta": meta}
        cursors: set[str] = set()
        while len(cursors) < _MAX_PAGES and len(self.entries) < _MAX_ENTRIES:
            try:
                page = await connection.request(self.kind.method, params)
            except MCPError as error:
                if error.code == types.METHOD_NOT_FOUND and not cursors:
                    return
                raise
            self._add(page, connection)
            cursor = page.get("nextCursor")
            # An empty string is a cursor too. A server that means "no more" by it starts again, and so repeats it.
            if not isinstance(cursor, str | int) or repr(cursor) in cursors:
                return
            cursors.add(repr(cursor))
            params = {"_meta": meta, "cursor": cursor}
        self.problems.append(f"{self.kind.method} was cut off after {len(cursors)} pages")

    def _add(self, page: Json, connection: McpConnection) -> None:
        entries = page.get(self.kind.field)
        if not isinstance(entries, list):
            raise MCPError(types.INTERNAL_ERROR, f"its answer has no list named {self.kind.field}")
        if isinstance(page.get("_meta"), dict):
            self.meta |= page["_meta"]
        for entry in entries:
            fault = self.kind.fault_in(connection.profile.version, entry)
            if not fault and connection.is_modern:
                fault = find_invalid_x_mcp_header(entry.get("inputSchema"))
            if fault:
                label = entry.get(self.kind.key) if isinstance(entry, dict) else entry
                self.problems.append(f"{label!r:.80} is left out of {self.kind.method} ({fault})")
            else:
                self.entries.setdefault(entry[self.kind.key], entry)
