"""Prefetches for the callers of the proxy: follows their model's replies, and answers their MCP calls."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractContextManager, aclosing
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial

from mcp.shared.inbound import mcp_param_headers, x_mcp_header_map

from agentspec.adapters.frameworks.mcp.directory import MergedMcpListing, ProxiedMcpListEntry, safe_name
from agentspec.adapters.frameworks.mcp.exchange import McpRequestChannel
from agentspec.adapters.frameworks.mcp.meta import scope_of, stable_meta
from agentspec.adapters.frameworks.mcp.upstream import McpUpstream
from agentspec.core.backend import Backend
from agentspec.core.effects.presets import PRESETS, ReadOnlyCallClassifier
from agentspec.core.events import Event, GuessedCall
from agentspec.core.jsontext import Json, object_or_none
from agentspec.core.messages import ToolCall
from agentspec.core.request import Request, Tool
from agentspec.policies.prefetch.pending_call import ToolCallContext
from agentspec.policies.prefetch.prefetcher import Prefetcher
from agentspec.policies.prefetch.run import PrefetchRun
from agentspec.policies.prefetch.tools import AgentTools, ToolInvocation, ValidatedToolCall
from agentspec.policies.prefetch.turn import PrefetchTurn
from agentspec.policies.prefetch.writes import WriteTracker
from agentspec.policies.validation import is_valid

_MAX_CALLERS = 1000
_COMPARED_CHARS = 200
"""How many characters of a description are compared, since clients cut long ones."""


class _UnusableGuessError(Exception):
    pass


@dataclass(slots=True)
class _McpCallerPrefetchState:
    run: PrefetchRun
    listing_meta: Json = field(default_factory=dict)
    call_metas: dict[McpUpstream, Json] = field(default_factory=dict)

    def expected_meta(self, server: McpUpstream) -> Json:
        """Return the `_meta` for a guess. Its result is used only if the real call comes with the same."""
        return self.call_metas.get(server, self.listing_meta)


class McpPrefetcher:
    def __init__(self, prefetcher: Prefetcher, tools: MergedMcpListing) -> None:
        self._prefetcher = prefetcher
        self._tools = tools
        self._client_read_classifier = ReadOnlyCallClassifier((), PRESETS)
        self._callers: dict[str, _McpCallerPrefetchState] = {}
        self._server_writes = WriteTracker()

    def note_listing(self, name: str, meta: Json) -> None:
        self._state_of(name).listing_meta = stable_meta(meta)

    async def call(self, name: str, tool: ProxiedMcpListEntry, params: Json, exchange: McpRequestChannel) -> Json:
        caller = self._state_of(name)
        caller.call_metas[tool.server] = stable_meta(params["_meta"])
        send = partial(_send, tool, params, exchange)
        if tool.server.is_read(tool.entry, params.get("arguments") or {}):
            return await caller.run.aread(_invocation(tool, params), send)
        with self.writing(name):
            return await send()

    def writing(self, name: str) -> AbstractContextManager[None]:
        """Void the guesses that a write of this caller may outdate. All callers share the servers."""
        if self._prefetcher.settings.independent_runs:
            return self._state_of(name).run.writes.writing()
        return self._server_writes.writing()

    async def watched(self, backend: Backend, request: Request) -> AsyncGenerator[Event]:
        """Stream the model's reply, and start the caller's MCP reads early as it goes."""
        caller = self._callers.get(request.caller)
        if caller is None:
            async with aclosing(backend.stream(request)) as events:
                async for event in events:
                    yield event
            return
        proxied = self._proxied_tools(caller, request)
        starters = {name: partial(_prepared, caller, tool) for name, tool in proxied.items()}
        agent_tools = AgentTools(partial(self._is_read, request, proxied), starters)
        call_context = ToolCallContext(Context(), asyncio.get_running_loop())
        turn = self._prefetcher.begin(caller.run, request, agent_tools, call_context)
        reads = self._prefetcher.seconds_of(name for name, tool in proxied.items() if tool.server.is_read(tool.entry))
        try:
            request_with_reads = replace(
                request,
                client_reads={**reads, **request.client_reads},
                prefetched_result=partial(_prefetched_text, turn),
            )
            async with aclosing(backend.stream(request_with_reads)) as events:
                async for event in events:
                    turn.see(event)
                    if not isinstance(event, GuessedCall) or event.call.qualified_name in request.client_reads:
                        yield event
        finally:
            turn.end(finished=False)

    def close(self) -> None:
        for caller in self._callers.values():
            caller.run.close()

    def _state_of(self, name: str) -> _McpCallerPrefetchState:
        """Return the caller's state, creating it on first use.

        Nothing is guessed for a caller who has never come to /mcp, and so could not use it.
        """
        caller = self._callers.pop(name, None)
        if caller is None:
            caller = _McpCallerPrefetchState(self._prefetcher.new_run(WriteTracker(), self._server_writes))
        self._callers[name] = caller
        if len(self._callers) > _MAX_CALLERS:
            self._callers.pop(next(iter(self._callers))).run.close()
        return caller

    def _proxied_tools(self, caller: _McpCallerPrefetchState, request: Request) -> dict[str, ProxiedMcpListEntry]:
        """Return the tools in a model's request that are behind /mcp, by the names that the model sees."""
        known = [*self._tools.known(caller.listing_meta).values(), *self._tools.known({}).values()]
        # A list that its server has since changed may call a tool read-only that no longer is.
        current = [tool for tool in known if tool.source.is_current]
        found = {tool.qualified_name: _recognise(tool, current) for tool in request.tools if isinstance(tool, Tool)}
        return {name: tool for name, tool in found.items() if tool}

    def _is_read(self, request: Request, proxied: dict[str, ProxiedMcpListEntry], call: ToolCall) -> bool:
        tool = proxied.get(call.qualified_name)
        if tool:
            return tool.server.is_read(tool.entry, object_or_none(call.arguments))
        if call.qualified_name in request.client_reads:
            return True
        return self._client_read_classifier.cover([call], request.messages)


def _recognise(offered: Tool, tools: Iterable[ProxiedMcpListEntry]) -> ProxiedMcpListEntry | None:
    """Return the proxied tool that a tool in a model's request stands for, or None.

    Clients put their own name for the proxy in front, so the description has to agree as well.
    """
    for tool in tools:
        name = safe_name(tool.name)
        if offered.name not in (tool.name, name) and not offered.name.endswith(f"__{name}"):
            continue
        description = (tool.entry.get("description") or "").strip()[:_COMPARED_CHARS]
        if description and description in (offered.description or ""):
            return tool
        if not description and (offered.qualified_name == tool.name or "agentspec" in offered.qualified_name):
            return tool
    return None


async def _send(tool: ProxiedMcpListEntry, params: Json, exchange: McpRequestChannel) -> Json:
    upstream_params = params | {"name": tool.entry["name"]}
    headers = mcp_param_headers(x_mcp_header_map(tool.entry["inputSchema"]), params.get("arguments") or {})
    return await tool.server.request("tools/call", upstream_params, exchange, headers)


async def _prefetched_text(turn: PrefetchTurn, call: ToolCall) -> str | None:
    """Wait for the guess at a call, and return its result as most clients give it to the model."""
    guess = turn.guess_of(call)
    if guess is None:
        return None
    await guess.pending.wait_async()
    result: Json | None = guess.pending.result
    if guess.is_lost or result is None:
        return None
    return "\n".join(block["text"] for block in result.get("content", ()) if block.get("type") == "text")


def _invocation(tool: ProxiedMcpListEntry, params: Json) -> ToolInvocation:
    normalized = {
        "name": tool.entry["name"],
        "arguments": params.get("arguments") or {},
        "_meta": scope_of(params["_meta"]),
    }
    return ToolInvocation(tool.server, params | normalized)


def _prepared(
    caller: _McpCallerPrefetchState, tool: ProxiedMcpListEntry, arguments: Json, on_event_loop: bool
) -> ValidatedToolCall | None:
    params: Json = {"arguments": arguments, "_meta": caller.expected_meta(tool.server)}

    async def invoke() -> Json:
        exchange = McpRequestChannel(params["_meta"])
        result = await _send(tool, params, exchange)
        if result.get("isError") or result.get("resultType", "complete") != "complete" or exchange.was_refused_input:
            raise _UnusableGuessError
        return result

    if not tool.source.is_current or not is_valid(arguments, tool.entry["inputSchema"]):
        return None
    return ValidatedToolCall(_invocation(tool, params), invoke, is_async=True)
