"""The MCP server at /mcp, which offers the tools, prompts and resources of all the configured ones."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any, TypeVar

from mcp import Client, MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from agentspec.adapters.frameworks.mcp.callers import Callers
from agentspec.adapters.frameworks.mcp.directory import Directory
from agentspec.adapters.frameworks.mcp.upstream import Upstream
from agentspec.adapters.wire.callers import caller_in
from agentspec.config import McpServer
from agentspec.core.backend import Backend
from agentspec.core.errors import suggestion
from agentspec.core.events import Event
from agentspec.core.request import Request
from agentspec.policies.prefetch.prefetcher import Prefetcher

T = TypeVar("T")


class McpFront:
    def __init__(
        self, servers: Mapping[str, McpServer], prefetcher: Callable[[asyncio.AbstractEventLoop], Prefetcher]
    ) -> None:
        self._servers = [Upstream(name, settings) for name, settings in servers.items()]
        self._directory, self._new_prefetcher = Directory(self._servers), prefetcher
        self._server: Server[Any] = Server(
            "agentspec",
            version=version("agentspec-proxy"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_list_prompts=self._list_prompts,
            on_get_prompt=self._get_prompt,
            on_list_resources=self._list_resources,
            on_list_resource_templates=self._list_resource_templates,
            on_read_resource=self._read_resource,
        )
        # With no sessions, a client carries on after the proxy has restarted.
        self._sessions = StreamableHTTPSessionManager(self._server, stateless=True)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        prefetcher = self._new_prefetcher(asyncio.get_running_loop())
        self._callers = Callers(prefetcher, self._directory)
        self._first_listing = asyncio.create_task(self._refresh())
        try:
            async with self._sessions.run():
                yield
        finally:
            self._first_listing.cancel()
            self._callers.close()
            await prefetcher.flush()
            await asyncio.gather(*(server.aclose() for server in self._servers))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await asyncio.wait([self._first_listing])
        await self._sessions.handle_request(scope, receive, send)

    def watched(self, backend: Backend, request: Request) -> AsyncGenerator[Event]:
        return self._callers.watched(backend, request)

    async def _refresh(self) -> None:
        await asyncio.gather(*(server.list_tools() for server in self._servers))
        self._directory.update()
        self._server.instructions = "\n\n".join(filter(None, (one.instructions for one in self._servers))) or None

    async def _list_tools(self, context: Any, params: object) -> types.ListToolsResult:
        self._callers.greet(caller_in(context.request.scope).name)
        await self._refresh()
        tools = self._directory.tools.values()
        return types.ListToolsResult(tools=[one.tool.model_copy(update={"name": one.name}) for one in tools])

    async def _call_tool(self, context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in self._directory.tools:
            await self._refresh()
        if (fronted := self._directory.tools.get(params.name)) is None:
            hint = suggestion(params.name, list(self._directory.tools))
            raise MCPError(types.INVALID_PARAMS, f"No tool is named {params.name!r}. {hint}")

        def call(client: Client) -> Awaitable[types.CallToolResult]:
            progress = context.session.report_progress
            return client.call_tool(fronted.tool.name, params.arguments, progress_callback=progress)

        caller = caller_in(context.request.scope).name
        return await self._callers.call(caller, fronted, params.arguments or {}, lambda: fronted.server.ask(call))

    async def _list_prompts(self, context: Any, params: object) -> types.ListPromptsResult:
        return types.ListPromptsResult(prompts=await self._all("prompts"))

    async def _list_resources(self, context: Any, params: object) -> types.ListResourcesResult:
        return types.ListResourcesResult(resources=await self._all("resources"))

    async def _list_resource_templates(self, context: Any, params: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=await self._all("resource_templates"))

    async def _get_prompt(self, context: Any, params: types.GetPromptRequestParams) -> types.GetPromptResult:
        return await self._from_any(lambda client: client.get_prompt(params.name, params.arguments))

    async def _read_resource(self, context: Any, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        return await self._from_any(lambda client: client.read_resource(params.uri))

    async def _all(self, things: str) -> list[Any]:
        def page(client: Client, cursor: str | None) -> Any:
            return getattr(client, f"list_{things}")(cursor=cursor)

        return [
            one for some in await asyncio.gather(*(one.listed(things, page) for one in self._servers)) for one in some
        ]

    async def _from_any(self, question: Callable[[Client], Awaitable[T]]) -> T:
        """From the first server that has it."""
        *others, last = self._servers
        for server in others:
            with suppress(MCPError):
                return await server.ask(question)
        return await last.ask(question)
