"""What goes on after a call has returned: tasks, and elicitations at a URL."""

import json

import httpx2
import pytest
from mcp import MCPError, types

from tests.mcp_front.conftest import HANDSHAKE, MODEL, Inbox, Scripted, connected, tools, until
from tests.support.proxy import serving

RELATED = "io.modelcontextprotocol/related-task"


def running_tasks(folder, name):
    now = "2026-01-01T00:00:00Z"
    task = {"taskId": "1", "status": "working", "statusMessage": name, "createdAt": now, "lastUpdatedAt": now, "ttl": 9}
    plan = {
        "initialize": HANDSHAKE | {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}, "tasks": {}}},
        "tools/list": tools(name),
        "tools/call": {"task": task},
        "tasks/get": task,
        "tasks/list": {"tasks": [task]},
        "tasks/cancel": task | {"status": "cancelled"},
        "tasks/result": {"content": [{"type": "text", "text": name}], "_meta": {RELATED: {"taskId": "1"}}},
    }
    return Scripted(folder, name, plan)


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("after")
    sign_in = {"mode": "url", "elicitationId": "e1", "url": "https://example.com/sign-in", "message": "Sign in."}
    refusal = {"code": types.URL_ELICITATION_REQUIRED, "message": "Sign in.", "data": {"elicitations": [sign_in]}}
    complete = {"method": "notifications/elicitation/complete", "params": {"elicitationId": "e1"}}
    plan = {
        "tools/list": tools("guarded"),
        "tools/call": {"error": refusal},
        "prompts/get": {"before": [json.dumps({"jsonrpc": "2.0", **complete})], "result": {"messages": []}},
    }
    servers = [running_tasks(folder, "one"), running_tasks(folder, "two"), Scripted(folder, "guarded", plan)]
    with serving(folder, MODEL + "".join(server.config for server in servers)) as proxy:
        yield proxy


async def test_a_task_is_found_at_its_own_server_by_its_own_caller(proxy):
    def ask(key, method, version="2025-11-25", **params):
        """By hand, since the SDK's client refuses a task in place of a result."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = {"mcp-protocol-version": version, "accept": "application/json, text/event-stream", "x-api-key": key}
        stream = httpx2.post(f"{proxy.url}/mcp", json=request, headers=headers, timeout=60).text
        answer = json.loads(stream.partition("data: ")[2])
        return answer.get("result") or answer["error"]["message"]

    async with connected(proxy, "legacy") as client:
        assert client.server_capabilities.tasks.requests.tools.call is not None
    ids = {name: ask("ada", "tools/call", name=name, task={})["task"]["taskId"] for name in ("one", "two")}
    assert [task["taskId"] for task in ask("ada", "tasks/list")["tasks"]] == list(ids.values())
    assert ask("eve", "tasks/list") == {"tasks": []}
    for method in ("tasks/get", "tasks/result", "tasks/cancel"):
        assert ask("eve", method, "2025-06-18", taskId="1") == "Method not found"
    for name, task_id in ids.items():
        assert ask("ada", "tasks/get", taskId=task_id)["statusMessage"] == name
        result = ask("ada", "tasks/result", taskId=task_id)
        assert (result["content"][0]["text"], result["_meta"][RELATED]["taskId"]) == (name, task_id)
        assert "No task" in ask("eve", "tasks/cancel", taskId=task_id)
        assert ask("ada", "tasks/cancel", taskId=task_id)["status"] == "cancelled"


async def test_the_end_of_an_elicitation_is_told_to_the_client_that_began_it(proxy):
    adas, eves = Inbox(), Inbox()
    async with (
        connected(proxy, "legacy", "ada", message_handler=adas) as ada,
        connected(proxy, "legacy", "eve", message_handler=eves) as eve,
    ):
        with pytest.raises(MCPError) as refused:
            await ada.call_tool("guarded")
        assert refused.value.data["elicitations"][0]["url"] == "https://example.com/sign-in"
        await eve.get_prompt("any")  # the server reports it during this call
        await until(lambda: adas.of("elicitation/complete"))
    assert eves.of("elicitation/complete") == []
