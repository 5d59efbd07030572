"""The MCP server at /mcp, which offers all the configured ones as one."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
from mcp import types
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel import Server
from mcp.types.methods import SPEC_CLIENT_METHODS
from starlette.types import Receive, Scope, Send

from agentspec.adapters.frameworks.mcp import tasks
from agentspec.adapters.frameworks.mcp.callers import McpPrefetcher
from agentspec.adapters.frameworks.mcp.directory import MergedMcpListing, name_prefixes
from agentspec.adapters.frameworks.mcp.handshake import IDENTITY
from agentspec.adapters.frameworks.mcp.listing import PROMPTS, TOOLS
from agentspec.adapters.frameworks.mcp.methods import Handler, McpMethodHandlers
from agentspec.adapters.frameworks.mcp.relay import Context, request_of
from agentspec.adapters.frameworks.mcp.resources import McpResourceRouter
from agentspec.adapters.frameworks.mcp.sessions import McpSession, McpSessionManager, session_in
from agentspec.adapters.frameworks.mcp.subscriptions import McpSubscriptionManager
from agentspec.adapters.frameworks.mcp.upstream import McpUpstream
from agentspec.adapters.frameworks.mcp.versions import fit_result
from agentspec.config import McpServerSettings
from agentspec.core.backend import Backend
from agentspec.core.events import Event
from agentspec.core.jsontext import Json
from agentspec.core.request import Request
from agentspec.policies.prefetch.prefetcher import Prefetcher

_CAPABILITIES: Json = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}
"""The gateway declares all of these, whatever the servers have now, since another may join later."""


class McpGateway:
    def __init__(
        self, servers: Mapping[str, McpServerSettings], prefetcher: Callable[[asyncio.AbstractEventLoop], Prefetcher]
    ) -> None:
        self._new_prefetcher = prefetcher
        self._servers = [McpUpstream(name, settings) for name, settings in servers.items()]
        self._subscriptions = McpSubscriptionManager(self._servers)
        self._tools = MergedMcpListing(TOOLS, name_prefixes(self._servers), self._subscriptions.publish)
        self._prompts = MergedMcpListing(PROMPTS, name_prefixes(self._servers), self._subscriptions.publish)
        self._resources = McpResourceRouter(self._servers, self._subscriptions.publish)
        self._listings = (self._tools, self._prompts, self._resources.listed, self._resources.templates)
        # Without a way to look a schema up, the SDK lists all tools before each call.
        self._server: Server[Any] = Server(
            IDENTITY["name"], version=IDENTITY["version"], get_tool_input_schema=self._input_schema
        )
        self._server.middleware.append(self._intercept)
        self._server.add_notification_handler(
            "notifications/roots/list_changed", types.NotificationParams, self._on_roots_changed
        )
        self._sessions = McpSessionManager(self._server, self._subscriptions, self._offer_roots)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        prefetcher = self._new_prefetcher(asyncio.get_running_loop())
        self._callers = McpPrefetcher(prefetcher, self._tools)
        self._methods = McpMethodHandlers(
            self._servers, self._tools, self._prompts, self._resources, self._subscriptions, self._callers
        )
        for method, handler in self._methods.handlers().items():
            self._server.add_request_handler(method, types.RequestParams, partial(_answer, handler))
        async with anyio.create_task_group() as group:
            for server in self._servers:
                group.start_soon(server.run)
            try:
                async with self._sessions.running():
                    yield
            finally:
                for listing in self._listings:
                    listing.close()
                self._callers.close()
                await prefetcher.flush()
                group.cancel_scope.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._sessions.app(scope, receive, send)

    def watched(self, backend: Backend, request: Request) -> AsyncGenerator[Event]:
        return self._callers.watched(backend, request)

    def status(self) -> Json:
        return {"servers": {server.name: self._status_of(server) for server in self._servers}}

    def end_streams(self) -> None:
        self._subscriptions.end_all()
        self._sessions.end_streams()

    def _status_of(self, server: McpUpstream) -> Json:
        if server.connection:
            problems = [problem for listing in self._listings for problem in listing.problems_of(server)]
            return {"state": "connected", "protocol_version": server.connection.profile.version, "problems": problems}
        if server.problem:
            return {"state": "down", "problems": [server.problem]}
        return {"state": "starting", "problems": []}

    async def _intercept(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Handle what the SDK has no handlers for: the greeting, tasks, and the methods of extensions."""
        if ctx.method in ("initialize", "server/discover"):
            greeting = await call_next(ctx)
            assert isinstance(greeting, dict)
            await asyncio.gather(*(server.settle() for server in self._servers))
            return greeting | self._description(greeting.get("protocolVersion"))
        if ctx.request_id is not None and (ctx.method not in SPEC_CLIENT_METHODS or tasks.is_requested(ctx)):
            return await self._methods.outside_schema(ctx)
        return await call_next(ctx)

    def _description(self, version: str | None) -> Json:
        profiles = [server.connection.profile for server in self._servers if server.connection]
        capabilities = dict(_CAPABILITIES)
        if version == tasks.VERSION and any(map(tasks.runs_tasks, self._servers)):
            capabilities["tasks"] = tasks.CAPABILITY
        for name in ("extensions", "experimental"):
            declared = (item for profile in profiles for item in profile.capabilities.get(name, {}).items())
            valid = {key: settings for key, settings in declared if isinstance(settings, dict)}
            if valid:
                capabilities[name] = valid
        description: Json = {"capabilities": capabilities}
        instructions = [profile.instructions for profile in profiles if profile.instructions]
        if instructions:
            description["instructions"] = "\n\n".join(instructions)
        return description

    def _input_schema(self, name: str) -> Json | None:
        tool = self._tools.known({}).get(name)
        return tool.entry["inputSchema"] if tool and tool.source.is_current else None

    async def _on_roots_changed(self, context: Context, params: object) -> None:
        session = session_in(request_of(context).scope)
        if session:
            await self._offer_roots(session)

    async def _offer_roots(self, session: McpSession) -> None:
        capabilities = session.connection.client_capabilities
        if capabilities and capabilities.roots is not None:
            await asyncio.gather(*(server.offer_roots(session.list_roots) for server in self._servers))


async def _answer(handler: Handler, context: Context, params: object) -> Json:
    return fit_result(context.method, context.protocol_version, await handler(context))
