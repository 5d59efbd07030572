"""Prefetching for the callers of the proxy: it follows their model's replies, and answers their MCP calls."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractContextManager, aclosing
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial

from mcp.shared.inbound import mcp_param_headers, x_mcp_header_map

from agentspec.adapters.frameworks.mcp.directory import MergedListing, ProxiedEntry, legal
from agentspec.adapters.frameworks.mcp.exchange import McpExchange
from agentspec.adapters.frameworks.mcp.meta import lasting, scope_of
from agentspec.adapters.frameworks.mcp.upstream import McpUpstream
from agentspec.core.backend import Backend
from agentspec.core.effects.presets import PRESETS, ReadClassifier
from agentspec.core.events import Event, GuessedCall
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import ToolCall
from agentspec.core.request import Request, Tool
from agentspec.policies.prefetch.pending_call import CallContext
from agentspec.policies.prefetch.prefetcher import Prefetcher
from agentspec.policies.prefetch.run import PrefetchRun
from agentspec.policies.prefetch.tools import AgentTools, PreparedCall, ToolInvocation
from agentspec.policies.prefetch.writes import WriteTracker
from agentspec.policies.validation import is_valid

_MAX_CALLERS = 1000
_COMPARED = 200
"""Characters of a description, since clients cut long ones."""


class _UnusableResultError(Exception):
    pass


@dataclass(slots=True)
class _CallerState:
    run: PrefetchRun
    listing_meta: Json = field(default_factory=dict)
    call_metas: dict[McpUpstream, Json] = field(default_factory=dict)

    def expected_meta(self, server: McpUpstream) -> Json:
        """Return the `_meta` for a guess. Its result is used only if the real call comes with the same."""
        return self.call_metas.get(server, self.listing_meta)


class McpPrefetcher:
    def __init__(self, prefetcher: Prefetcher, tools: MergedListing) -> None:
        self._prefetcher = prefetcher
        self._tools = tools
        self._own_reads = ReadClassifier((), PRESETS)
        self._callers: dict[str, _CallerState] = {}
        self._server_writes = WriteTracker()

    def note_listing(self, name: str, meta: Json) -> None:
        self._greet(name).listing_meta = lasting(meta)

    async def call(self, name: str, tool: ProxiedEntry, params: Json, exchange: McpExchange) -> Json:
        caller = self._greet(name)
        caller.call_metas[tool.server] = lasting(params["_meta"])
        send = partial(_send, tool, params, exchange)
        if tool.server.is_read(tool.entry, params.get("arguments") or {}):
            return await caller.run.aread(_invocation(tool, params), send)
        with self.writing(name):
            return await send()

    def writing(self, name: str) -> AbstractContextManager[None]:
        """Void the guesses that a write of this caller may outdate. All callers share the servers."""
        if self._prefetcher.settings.independent_runs:
            return self._greet(name).run.writes.under_way()
        return self._server_writes.under_way()

    async def watched(self, backend: Backend, request: Request) -> AsyncGenerator[Event]:
        caller = self._callers.get(request.caller)
        if caller is None:
            async with aclosing(backend.stream(request)) as events:
                async for event in events:
                    yield event
            return
        ours = self._our_tools(caller, request)
        starters = {name: partial(_prepared, caller, tool) for name, tool in ours.items()}
        toolbox = AgentTools(partial(self._is_read, request, ours), starters)
        surroundings = CallContext(Context(), asyncio.get_running_loop())
        turn = self._prefetcher.begin(caller.run, request, toolbox, surroundings)
        reads = self._prefetcher.seconds_of(name for name, one in ours.items() if one.server.is_read(one.entry))
        try:
            async with aclosing(
                backend.stream(replace(request, client_reads={**reads, **request.client_reads}))
            ) as events:
                async for event in events:
                    turn.see(event)
                    if not isinstance(event, GuessedCall) or event.call.qualified_name in request.client_reads:
                        yield event
        finally:
            turn.end(finished=False)

    def close(self) -> None:
        for caller in self._callers.values():
            caller.run.close()

    def _greet(self, name: str) -> _CallerState:
        """Nothing is guessed for a caller who has never come to /mcp, and so could not use it."""
        caller = self._callers.pop(name, None) or _CallerState(
            self._prefetcher.new_run(WriteTracker(), self._server_writes)
        )
        self._callers[name] = caller
        if len(self._callers) > _MAX_CALLERS:
            self._callers.pop(next(iter(self._callers))).run.close()
        return caller

    def _our_tools(self, caller: _CallerState, request: Request) -> dict[str, ProxiedEntry]:
        """Return the tools in a model's request that are behind /mcp, by the names that the model sees."""
        known = [*self._tools.known(caller.listing_meta).values(), *self._tools.known({}).values()]
        # A list that its server has since changed may call a tool read-only that no longer is.
        current = [tool for tool in known if tool.source.is_current]
        found = {one.qualified_name: _recognise(one, current) for one in request.tools if isinstance(one, Tool)}
        return {name: tool for name, tool in found.items() if tool}

    def _is_read(self, request: Request, ours: dict[str, ProxiedEntry], call: ToolCall) -> bool:
        tool = ours.get(call.qualified_name)
        if tool:
            return tool.server.is_read(tool.entry, object_or_none(call.arguments))
        return call.qualified_name in request.client_reads or self._own_reads.cover([call], request.messages)


def _recognise(offered: Tool, tools: Iterable[ProxiedEntry]) -> ProxiedEntry | None:
    """Clients put their own name for the proxy in front, so the description has to agree as well."""
    for tool in tools:
        name = legal(tool.name)
        if offered.name not in (tool.name, name) and not offered.name.endswith(f"__{name}"):
            continue
        description = (tool.entry.get("description") or "").strip()[:_COMPARED]
        if description and description in (offered.description or ""):
            return tool
        if not description and (offered.qualified_name == tool.name or "agentspec" in offered.qualified_name):
            return tool
    return None


async def _send(tool: ProxiedEntry, params: Json, exchange: McpExchange) -> Json:
    own = params | {"name": tool.entry["name"]}
    headers = mcp_param_headers(x_mcp_header_map(tool.entry["inputSchema"]), params.get("arguments") or {})
    return await tool.server.request("tools/call", own, exchange, headers)


def _invocation(tool: ProxiedEntry, params: Json) -> ToolInvocation:
    same_for_its_guess = {
        "name": tool.entry["name"],
        "arguments": params.get("arguments") or {},
        "_meta": scope_of(params["_meta"]),
    }
    return ToolInvocation(tool.server, params | same_for_its_guess)


def _prepared(caller: _CallerState, tool: ProxiedEntry, arguments: Json, on_a_loop: bool) -> PreparedCall | None:
    params: Json = {"arguments": arguments, "_meta": caller.expected_meta(tool.server)}

    async def invoke() -> Json:
        exchange = McpExchange(params["_meta"])
        result = await _send(tool, params, exchange)
        if result.get("isError") or result.get("resultType", "complete") != "complete" or exchange.was_refused_input:
            raise _UnusableResultError
        return result

    if not tool.source.is_current or not is_valid(arguments, tool.entry["inputSchema"]):
        return None
    return PreparedCall(_invocation(tool, params), invoke, is_async=True)
