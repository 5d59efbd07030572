"""Proxies the tasks of 2025-11-25: calls that return at once, and whose result is fetched later.

A server sees one client and would show every task to all, so the proxy keeps track of whose each is.
"""

import asyncio
from dataclasses import dataclass

from mcp import MCPError, types

from agentspec.adapters.frameworks.mcp.directory import safe_name
from agentspec.adapters.frameworks.mcp.exchange import McpRequestChannel
from agentspec.adapters.frameworks.mcp.relay import Context
from agentspec.adapters.frameworks.mcp.upstream import McpUpstream
from agentspec.core.jsontext import Json

VERSION = "2025-11-25"
CAPABILITY: Json = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
METHODS = ("tasks/get", "tasks/result", "tasks/cancel", "tasks/list")

_RELATED = "io.modelcontextprotocol/related-task"
_MAX_TASKS = 10_000


@dataclass(frozen=True, slots=True)
class _ProxiedMcpTask:
    server: McpUpstream
    upstream_id: str


class McpTaskRouter:
    def __init__(self) -> None:
        self._tasks: dict[tuple[str, str], _ProxiedMcpTask] = {}
        """Keyed by the caller and the task id that the caller was given."""

    def adopt(self, caller: str, server: McpUpstream, result: Json) -> Json:
        """Remember the task that a call has created. It keeps its id, unless another server has used that."""
        task = _ProxiedMcpTask(server, result["task"]["taskId"])
        client_task_id = task.upstream_id
        while self._tasks.get((caller, client_task_id), task) != task:
            client_task_id = f"{safe_name(server.name)}__{client_task_id}"
        self._tasks[caller, client_task_id] = task
        if len(self._tasks) > _MAX_TASKS:
            del self._tasks[next(iter(self._tasks))]
        return result | {"task": result["task"] | {"taskId": client_task_id}}

    async def answer(self, caller: str, method: str, params: Json, exchange: McpRequestChannel) -> Json:
        if method != "tasks/list":
            return await self._ask(caller, method, params, exchange)
        task_ids = [client_task_id for owner, client_task_id in self._tasks if owner == caller]
        states = await asyncio.gather(
            *(self._state(caller, client_task_id, params["_meta"]) for client_task_id in task_ids)
        )
        return {"tasks": [state for state in states if state]}

    async def _state(self, caller: str, client_task_id: str, meta: Json) -> Json | None:
        seconds = self._tasks[caller, client_task_id].server.settings.wait_seconds
        try:
            return await asyncio.wait_for(
                self._ask(caller, "tasks/get", {"taskId": client_task_id, "_meta": meta}), seconds
            )
        except (MCPError, TimeoutError):  # it has expired, or its server is down
            return None

    async def _ask(self, caller: str, method: str, params: Json, exchange: McpRequestChannel | None = None) -> Json:
        client_task_id = str(params.get("taskId"))
        task = self._tasks.get((caller, client_task_id))
        if task is None:
            raise MCPError(types.INVALID_PARAMS, f"No task has the id {client_task_id!r}.")
        result = await task.server.request(method, params | {"taskId": task.upstream_id}, exchange)
        if method != "tasks/result":
            result["taskId"] = client_task_id
        if isinstance(result.get("_meta"), dict) and _RELATED in result["_meta"]:
            result["_meta"][_RELATED] = {"taskId": client_task_id}
        return result


def is_requested(context: Context) -> bool:
    return context.protocol_version == VERSION and context.method == "tools/call" and "task" in (context.params or {})


def runs_tasks(server: McpUpstream) -> bool:
    connection = server.connection
    return connection is not None and not connection.is_modern and "tasks" in connection.profile.capabilities
