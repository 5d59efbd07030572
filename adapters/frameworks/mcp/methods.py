"""Handles the protocol's methods, and sends each on to the server that it concerns."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from mcp import MCPError, types
from mcp.shared.inbound import MCP_NAME_HEADER
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp.types.methods import validate_client_request

from agentspec.adapters.frameworks.mcp import tasks
from agentspec.adapters.frameworks.mcp.callers import McpPrefetcher
from agentspec.adapters.frameworks.mcp.directory import MergedMcpListing
from agentspec.adapters.frameworks.mcp.exchange import McpNotification, McpRequestChannel
from agentspec.adapters.frameworks.mcp.relay import (
    Context,
    McpNotificationRelay,
    caller_of,
    notify,
    params_of,
    request_of,
)
from agentspec.adapters.frameworks.mcp.resources import McpResourceRouter
from agentspec.adapters.frameworks.mcp.sessions import session_in
from agentspec.adapters.frameworks.mcp.subscriptions import (
    ACKNOWLEDGED,
    LIST_CHANGES,
    McpSubscriber,
    McpSubscriptionManager,
)
from agentspec.adapters.frameworks.mcp.upstream import BRIEF_SECONDS, McpUpstream
from agentspec.adapters.frameworks.mcp.versions import created_task, fit_result
from agentspec.core.errors import suggestion
from agentspec.core.jsontext import Json

Handler = Callable[[Context], Awaitable[Json]]


class McpMethodHandlers:
    def __init__(
        self,
        servers: Sequence[McpUpstream],
        tools: MergedMcpListing,
        prompts: MergedMcpListing,
        resources: McpResourceRouter,
        subscriptions: McpSubscriptionManager,
        callers: McpPrefetcher,
    ) -> None:
        self._servers = servers
        self._tools = tools
        self._prompts = prompts
        self._resources = resources
        self._subscriptions = subscriptions
        self._callers = callers
        self._relay = McpNotificationRelay()
        self._tasks = tasks.McpTaskRouter()

    def handlers(self) -> dict[str, Handler]:
        listings = (self._tools, self._prompts, self._resources.listed, self._resources.templates)
        return {listing.kind.method: partial(self._list, listing) for listing in listings} | {
            "tools/call": self._call_tool,
            "prompts/get": partial(self._relay.run, work=self._get_prompt),
            "resources/read": partial(self._relay.run, work=self._read_resource),
            "completion/complete": partial(self._relay.run, work=self._complete),
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
            "subscriptions/listen": self._listen,
            "logging/setLevel": self._set_level,
        }

    async def outside_schema(self, context: Context) -> Json:
        """Answer a request whose method or result the SDK's schema does not have."""
        types.RequestParams.model_validate(context.params or {})
        if context.method == "tools/call":
            validate_client_request(context.method, context.protocol_version, context.params)
            result = await self._call_tool(context)
        elif context.method in tasks.METHODS and context.protocol_version == tasks.VERSION:
            # A task may have written something since it was last asked about.
            with self._callers.writing(caller_of(context)):
                result = await self._relay.run(context, partial(self._tasks.answer, caller_of(context), context.method))
        else:
            result = await self._extension(context)
        return fit_result(context.method, context.protocol_version, result)

    async def _extension(self, context: Context) -> Json:
        """Offer a method that the protocol does not define to each server in turn, since it may be a write."""
        headers = {name: value for name, value in request_of(context).headers.items() if name == MCP_NAME_HEADER}
        not_found = MCPError(types.METHOD_NOT_FOUND, "Method not found", context.method)
        if context.method == "tasks/list":  # a server would list every caller's
            raise not_found

        async def work(params: Json, exchange: McpRequestChannel) -> Json:
            refusal = not_found
            for server in self._servers_for(context.method):
                try:
                    with self._callers.writing(caller_of(context)):
                        return await server.request(context.method, params, exchange, headers)
                except MCPError as error:
                    if error.code == types.INVALID_PARAMS:
                        refusal = error
                    elif error.code != types.METHOD_NOT_FOUND:
                        raise
            raise refusal

        return await self._relay.run(context, work)

    async def _list(self, listing: MergedMcpListing, context: Context) -> Json:
        params = params_of(context)
        if params.get("cursor"):
            raise MCPError(types.INVALID_PARAMS, "This cursor is not from here: each list comes as one page.")
        if listing is self._tools:
            self._callers.note_listing(caller_of(context), params["_meta"])
        return await listing.listed(params["_meta"], context.protocol_version)

    async def _call_tool(self, context: Context) -> Json:
        async def work(params: Json, exchange: McpRequestChannel) -> Json:
            tool = await self._tools.find(params["name"], params["_meta"])
            if tool is None:
                hint = suggestion(params["name"], list(self._tools.known(params["_meta"])))
                raise self._not_found_error(f"No tool is named {params['name']!r}. {hint}")
            if not (tasks.is_requested(context) and tasks.runs_tasks(tool.server)):
                params.pop("task", None)
            result = await self._callers.call(caller_of(context), tool, params, exchange)
            if created_task(params, result) is not None:
                return self._tasks.adopt(caller_of(context), tool.server, result)
            if isinstance(result.get("content"), list):
                blocks = [self._resources.relinked(block, tool.server, params["_meta"]) for block in result["content"]]
                return result | {"content": blocks}
            return result

        return await self._relay.run(context, work)

    async def _get_prompt(self, params: Json, exchange: McpRequestChannel) -> Json:
        servers, name = await self._locate_prompt(params["name"], params["_meta"])
        server, result = await self._first_answer(servers, "prompts/get", params | {"name": name}, exchange)
        for message in result.get("messages", []):
            message["content"] = self._resources.relinked(message["content"], server, params["_meta"])
        return result

    async def _read_resource(self, params: Json, exchange: McpRequestChannel) -> Json:
        location = await self._resources.locate(params["uri"], params["_meta"])
        _, result = await self._first_answer(
            location.servers, "resources/read", params | {"uri": location.uri}, exchange
        )
        for contents in result.get("contents", []):
            contents["uri"] = location.prefix + contents["uri"]
        return result

    async def _complete(self, params: Json, exchange: McpRequestChannel) -> Json:
        reference = dict(params["ref"])
        if reference["type"] == "ref/prompt":
            servers, reference["name"] = await self._locate_prompt(reference["name"], params["_meta"])
        else:
            location = await self._resources.locate(reference["uri"], params["_meta"])
            servers = location.servers
            reference["uri"] = location.uri
        try:
            _, result = await self._first_answer(servers, "completion/complete", params | {"ref": reference}, exchange)
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND:
                raise
            return {"completion": {"values": []}}  # the client was told that there are completions
        return result

    async def _subscribe(self, context: Context) -> Json:
        params = params_of(context)
        location = await self._resources.locate(params["uri"], params["_meta"])
        return await self._subscriptions.subscribe(_subscriber_of(context), location, params["_meta"])

    async def _unsubscribe(self, context: Context) -> Json:
        self._subscriptions.unsubscribe(_subscriber_of(context), params_of(context)["uri"])
        return {}

    async def _listen(self, context: Context) -> Json:
        params = params_of(context)
        honored: Json = {flag: True for flag in LIST_CHANGES if params["notifications"].get(flag)}
        subscriber = McpSubscriber([LIST_CHANGES[flag] for flag in honored])
        stamp = {SUBSCRIPTION_ID_META_KEY: context.request_id}

        async def subscribe(uri: str) -> None:
            location = await self._resources.locate(uri, params["_meta"])
            with suppress(MCPError):  # the acknowledgement leaves it out
                await self._subscriptions.subscribe(subscriber, location, params["_meta"])

        self._subscriptions.add(subscriber)
        try:
            await asyncio.gather(*map(subscribe, set(params["notifications"].get("resourceSubscriptions") or [])))
            if subscriber.subscriptions:
                honored["resourceSubscriptions"] = sorted(subscriber.subscriptions)
            await notify(context, McpNotification(ACKNOWLEDGED, {"notifications": honored, "_meta": stamp}))
            async for change in subscriber:
                meta = change.params.get("_meta")
                stamped = meta | stamp if isinstance(meta, dict) else stamp
                await notify(context, McpNotification(change.method, change.params | {"_meta": stamped}))
        finally:
            self._subscriptions.remove(subscriber)
        return {"_meta": stamp}

    async def _set_level(self, context: Context) -> Json:
        """Keep the level with the session. Each server hears of it before this client's next request."""
        session = session_in(request_of(context).scope)
        if session:
            session.log_level = params_of(context)["level"]
        return {}

    async def _locate_prompt(self, name: str, meta: Json) -> tuple[list[McpUpstream], str]:
        prompt = await self._prompts.find(name, meta)
        if prompt:
            return [prompt.server], prompt.entry["name"]
        return self._connected(), name

    async def _first_answer(
        self, servers: Sequence[McpUpstream], method: str, params: Json, exchange: McpRequestChannel
    ) -> tuple[McpUpstream, Json]:
        """Ask for a read, and return the answer of the first server that has one. A slow server loses its place."""
        # Of several, none is known to have it, so a silent one must not keep the others' errors from the client.
        limit = max(server.settings.wait_seconds for server in servers) if len(servers) > 1 else None
        requests = {server: asyncio.create_task(server.request(method, params, exchange)) for server in servers}
        try:
            for task in requests.values():
                await asyncio.wait([task], timeout=BRIEF_SECONDS / len(requests))
                if _has_result(task):
                    break
            while not any(map(_has_result, requests.values())):
                pending = [task for task in requests.values() if not task.done()]
                if not pending:
                    raise self._most_informative([task.exception() for task in requests.values()])
                finished, _ = await asyncio.wait(pending, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
                if not finished:
                    silent = ", ".join(repr(server.name) for server, task in requests.items() if not task.done())
                    raise self._not_found_error(
                        f"No server has given this. These did not answer in {limit:g} s: {silent}."
                    )
            return next((server, task.result()) for server, task in requests.items() if _has_result(task))
        finally:
            for task in requests.values():
                task.cancel()

    def _most_informative(self, errors: list[BaseException | None]) -> BaseException:
        """Return the first error that says more than "method not found", or else the first error."""
        informative = (error for error in errors if getattr(error, "code", None) != types.METHOD_NOT_FOUND)
        return next(informative, None) or next(iter(errors), None) or self._not_found_error("No server has this.")

    def _not_found_error(self, message: str) -> MCPError:
        """Return an error that also names the servers which could not be asked."""
        absent = [
            f"The MCP server {server.name!r} is {server.state}." for server in self._servers if not server.connection
        ]
        return MCPError(types.INVALID_PARAMS, " ".join([message.strip(), *absent]))

    def _servers_for(self, method: str) -> list[McpUpstream]:
        """Return the servers that declare an extension named like this method, or else all that can refuse it."""
        profiles = {server: server.connection.profile for server in self._servers if server.connection}
        family = "/" + method.partition("/")[0]
        if family == "/tasks":
            # These number their tasks for all callers alike, so they are reached only through the owner's check.
            profiles = {server: profile for server, profile in profiles.items() if not tasks.runs_tasks(server)}
        declaring = [
            server
            for server, profile in profiles.items()
            if any(name.endswith(family) for name in profile.capabilities.get("extensions", {}))
        ]
        return declaring or [server for server, profile in profiles.items() if not profile.fails_on_unknown_methods]

    def _connected(self) -> list[McpUpstream]:
        return [server for server in self._servers if server.connection]


def _has_result(task: asyncio.Task[Json]) -> bool:
    return task.done() and task.exception() is None


def _subscriber_of(context: Context) -> McpSubscriber:
    session = session_in(request_of(context).scope)
    if session is None:
        raise MCPError(types.INVALID_REQUEST, "A subscription needs the Mcp-Session-Id header that initialize gave.")
    return session.subscriber
