"""The real proxy between the official MCP client and real server processes."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from pydantic import RootModel

HERE = Path(__file__).parent
MODEL = '[models.m]\nkind = "openai"\nbase_url = "http://127.0.0.1:1"\n'
"""Never asked."""
HANDSHAKE = {
    "protocolVersion": "2025-06-18",
    "capabilities": {"tools": {}, "prompts": {}, "resources": {}},
    "serverInfo": {"name": "scripted", "version": "1"},
}


def program(name, *arguments, **settings):
    lines = {"command": sys.executable, "args": list(map(str, arguments)), "wait_seconds": 60} | settings
    return f"[mcp.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in lines.items())


class Scripted:
    def __init__(self, folder, name, plan, **settings):
        self.path = folder / f"{name}.json"
        self.plan = {"initialize": HANDSHAKE}
        self.change(plan)
        self.config = program(name, HERE / "scripted_server.py", self.path, **settings)

    def change(self, plan):
        self.plan |= plan
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self.plan))
        draft.replace(self.path)

    @property
    def heard(self):
        return self.path.with_suffix(".heard").read_text()


def tools(*names, **more):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}


@asynccontextmanager
async def connected(proxy, mode="auto", key="key", **options):
    http = httpx2.AsyncClient(headers={"authorization": f"Bearer {key}"}, timeout=60)
    transport = streamable_http_client(f"{proxy.url}/mcp", http_client=http)
    async with asyncio.timeout(60), http, Client(transport, mode=mode, cache=None, **options) as client:
        yield client


def raw(client, method, **params):
    return client.session.send_request(types.Request[dict, str](method=method, params=params), RootModel[dict])


async def tool_names(client, **options):
    return [tool.name for tool in (await client.list_tools(**options)).tools]


async def until(condition):
    """Wait for a condition, which may be async. The client's own time limit ends a wait that is in vain."""
    while True:
        result = condition()
        if await result if asyncio.iscoroutine(result) else result:
            return
        await asyncio.sleep(0.02)


class Inbox(list):
    """The notifications that a client with a session gets."""

    def __bool__(self):
        return True  # the SDK takes a false handler for none

    async def __call__(self, message):
        self.append(message)

    def of(self, method):
        return [message for message in self if message.method == f"notifications/{method}"]
