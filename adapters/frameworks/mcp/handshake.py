"""Agrees on a protocol version with a server."""

import asyncio
from dataclasses import dataclass, replace
from importlib.metadata import version as package_version
from typing import Any

from mcp import MCPError, types
from mcp.shared.dispatcher import CallOptions, Dispatcher
from mcp.shared.inbound import MCP_METHOD_HEADER, MCP_PROTOCOL_VERSION_HEADER
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION

from agentspec.config import McpServerSettings
from agentspec.core.jsontext import Json

IDENTITY = {"name": "agentspec", "version": package_version("agentspec-proxy")}

_PROBE_SECONDS = 2
"""Some older servers never answer a method that they do not know."""
_FEATURES: dict[str, Json] = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {"listChanged": True}}


@dataclass(frozen=True, slots=True)
class McpHandshakeResult:
    """What a server said of itself in the handshake."""

    version: str
    capabilities: Json
    instructions: str | None
    fails_on_unknown_methods: bool = False
    """Whether it crashed or stayed silent when it was sent a method that it does not know."""

    @classmethod
    def read(cls, version: str, result: Json) -> "McpHandshakeResult":
        """Parse a handshake's result. Malformed parts are left out, since the server can work without them."""
        declared = result.get("capabilities")
        if not isinstance(declared, dict):
            declared = {}
        capabilities = {name: value for name, value in declared.items() if isinstance(value, dict)}
        instructions = result.get("instructions")
        return cls(version, capabilities, instructions if isinstance(instructions, str) else None)


def enveloped(meta: Json, version: str) -> Json:
    """Return the `_meta` for a server without a handshake. The client's own name and capabilities are kept."""
    defaults = {types.CLIENT_INFO_META_KEY: IDENTITY, types.CLIENT_CAPABILITIES_META_KEY: {}}
    return defaults | meta | {types.PROTOCOL_VERSION_META_KEY: version}


async def negotiate(dispatcher: Dispatcher[Any], settings: McpServerSettings, *, probe: bool) -> McpHandshakeResult:
    """Ask for the newest version first, if `probe` is set, and fall back to `initialize`."""
    if not probe:
        return replace(await _initialize(dispatcher, settings), fails_on_unknown_methods=not settings.handshake)
    discovery = asyncio.create_task(_discover(dispatcher))
    try:
        await asyncio.wait([discovery], timeout=_PROBE_SECONDS)
        if discovery.done():
            return discovery.result() or await _initialize(dispatcher, settings)
        try:
            return replace(await _initialize(dispatcher, settings), fails_on_unknown_methods=not discovery.done())
        except MCPError:
            # A server that was only slow to start has taken up the first offer by now.
            profile = await discovery
            if profile is None:
                raise
            return profile
    finally:
        discovery.cancel()


async def _discover(dispatcher: Dispatcher[Any]) -> McpHandshakeResult | None:
    version = LATEST_MODERN_VERSION
    headers = {MCP_PROTOCOL_VERSION_HEADER: version, MCP_METHOD_HEADER: "server/discover"}
    options = CallOptions(cancel_on_abandon=False, headers=headers)
    try:
        result = await dispatcher.send_raw_request("server/discover", {"_meta": enveloped({}, version)}, options)
    except MCPError:
        return None
    supported = result.get("supportedVersions")
    if isinstance(supported, list) and version in supported:
        return McpHandshakeResult.read(version, result)
    return None


async def _initialize(dispatcher: Dispatcher[Any], settings: McpServerSettings) -> McpHandshakeResult:
    capabilities = {name: _FEATURES[name] for name in settings.client_features}
    offer = {"protocolVersion": LATEST_HANDSHAKE_VERSION, "capabilities": capabilities, "clientInfo": IDENTITY}
    result = await dispatcher.send_raw_request("initialize", offer, CallOptions(cancel_on_abandon=False))
    version = result.get("protocolVersion")
    if version not in HANDSHAKE_PROTOCOL_VERSIONS:
        raise MCPError(types.INTERNAL_ERROR, f"it speaks an unknown protocol version, {version!r}")
    options = CallOptions(headers={MCP_PROTOCOL_VERSION_HEADER: version})
    await dispatcher.notify("notifications/initialized", None, options)
    return McpHandshakeResult.read(version, result)
