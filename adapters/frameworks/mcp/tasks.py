"""The tasks of 2025-11-25: calls that return at once, and whose result is fetched later.

A server sees one client and would show every task to all, so the proxy keeps track of whose each is.
"""

import asyncio
from dataclasses import dataclass

from mcp import MCPError, types

from agentspec.adapters.frameworks.mcp.directory import legal
from agentspec.adapters.frameworks.mcp.exchange import McpExchange
from agentspec.adapters.frameworks.mcp.relay import Context
from agentspec.adapters.frameworks.mcp.upstream import McpUpstream
from agentspec.core.jsontext import Json

VERSION = "2025-11-25"
CAPABILITY: Json = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
METHODS = ("tasks/get", "tasks/result", "tasks/cancel", "tasks/list")

_RELATED = "io.modelcontextprotocol/related-task"
_MAX_TASKS = 10_000


@dataclass(frozen=True, slots=True)
class _ProxiedTask:
    server: McpUpstream
    own_id: str


class McpTaskRouter:
    def __init__(self) -> None:
        self._tasks: dict[tuple[str, str], _ProxiedTask] = {}
        """By the caller, and the id that it was given."""

    def adopt(self, caller: str, server: McpUpstream, result: Json) -> Json:
        """Remember the task that a call has created. It keeps its id, unless another server has used that."""
        task = _ProxiedTask(server, result["task"]["taskId"])
        shown = task.own_id
        while self._tasks.get((caller, shown), task) != task:
            shown = f"{legal(server.name)}__{shown}"
        self._tasks[caller, shown] = task
        if len(self._tasks) > _MAX_TASKS:
            del self._tasks[next(iter(self._tasks))]
        return result | {"task": result["task"] | {"taskId": shown}}

    async def answer(self, caller: str, method: str, params: Json, exchange: McpExchange) -> Json:
        if method != "tasks/list":
            return await self._ask(caller, method, params, exchange)
        own_ids = [shown for owner, shown in self._tasks if owner == caller]
        states = await asyncio.gather(*(self._state(caller, shown, params["_meta"]) for shown in own_ids))
        return {"tasks": [state for state in states if state]}

    async def _state(self, caller: str, shown: str, meta: Json) -> Json | None:
        seconds = self._tasks[caller, shown].server.settings.wait_seconds
        try:
            return await asyncio.wait_for(self._ask(caller, "tasks/get", {"taskId": shown, "_meta": meta}), seconds)
        except (MCPError, TimeoutError):  # it has expired, or its server is down
            return None

    async def _ask(self, caller: str, method: str, params: Json, exchange: McpExchange | None = None) -> Json:
        shown = str(params.get("taskId"))
        task = self._tasks.get((caller, shown))
        if task is None:
            raise MCPError(types.INVALID_PARAMS, f"No task has the id {shown!r}.")
        result = await task.server.request(method, params | {"taskId": task.own_id}, exchange)
        if method != "tasks/result":
            result["taskId"] = shown
        if isinstance(result.get("_meta"), dict) and _RELATED in result["_meta"]:
            result["_meta"][_RELATED] = {"taskId": shown}
        return result


def is_requested(context: Context) -> bool:
    return context.protocol_version == VERSION and context.method == "tools/call" and "task" in (context.params or {})


def runs_tasks(server: McpUpstream) -> bool:
    connection = server.connection
    return connection is not None and not connection.is_modern and "tasks" in connection.profile.capabilities
