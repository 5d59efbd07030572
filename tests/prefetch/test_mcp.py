"""The real proxy between the official MCP client and server, and a scripted model."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from agentspec.bench.processes import started
from tests.policies.conftest import calling
from tests.support.proxy import COMMAND, serving

SERVER = Path(__file__).with_name("mcp_server.py")
PREFIX = "mcp__any_name__"


class Shop:
    def __init__(self, folder):
        self.log = folder / "shop.log"
        self.log.touch()
        self.stdio = f'command = "{sys.executable}"\nargs = ["{SERVER}"]\nenv = {{ SHOP_LOG = "{self.log}" }}\n'
        self.stdio += "wait_seconds = 60\n"

    @property
    def calls(self):
        return self.log.read_text().splitlines()

    def sees(self, line, seconds=10):
        deadline = time.monotonic() + seconds
        while line not in self.calls and time.monotonic() < deadline:
            time.sleep(0.01)
        return line in self.calls


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture
def serve(tmp_path, model):
    with ExitStack() as running:
        entry = f'default = "m"\n[models.m]\nkind = "openai"\nbase_url = "{model.url}"\n'
        yield lambda servers: running.enter_context(serving(tmp_path, entry + servers))


@asynccontextmanager
async def connected(proxy, key="key", **options):
    http = httpx2.AsyncClient(headers={"authorization": f"Bearer {key}"}, timeout=60)
    async with http, Client(streamable_http_client(f"{proxy.url}/mcp", http_client=http), **options) as client:
        client.offered = [
            {"name": PREFIX + one.name, "description": one.description, "input_schema": one.input_schema}
            for one in (await client.list_tools()).tools
        ]
        yield client


async def text(client, tool, order, meta=None):
    return (await client.call_tool(tool, {"id": order}, meta=meta)).content[0].text


def turn(proxy, model, client, order, *calls, wait=lambda: None, history=()):
    """The model's reply to a question about an order, by default a call of get_order."""
    model.server.script = lambda call: (wait(), calling(*calls or [(PREFIX + "get_order", {"id": order})])(call))
    tools = [*client.offered, {"name": "Edit", "input_schema": {"type": "object"}}]
    messages = [*history, {"role": "user", "content": f"Find {order}."}]
    return proxy.anthropic("key").messages.create(model="m", max_tokens=99, tools=tools, messages=messages)


async def test_a_trusted_read_starts_early_and_is_used_once_by_its_own_caller(serve, model, shop):
    proxy = serve(f"[mcp.shop]\n{shop.stdio}trusted = true\n")
    async with connected(proxy) as client, connected(proxy, "other") as other:
        turn(proxy, model, client, "A-1")
        turn(proxy, model, client, "A-2", wait=lambda: shop.sees("get_order A-2"))
        counts = []
        for asker in (other, client, client):
            assert await text(asker, "get_order", "A-2") == "get_order of A-2 is open"
            counts.append(len(shop.calls))
    assert counts == [2, 2, 3]


async def test_a_guess_answers_only_a_call_with_the_same_meta_and_never_asks_the_user(serve, model, shop):
    async def accept(context, params):
        return types.ElicitResult(action="accept", content={})

    def guess(order):
        turn(proxy, model, client, order, wait=lambda: shop.sees(f"get_order {order}"))
        assert shop.calls.count(f"get_order {order}") == 1

    t1 = {"example.com/tenant": "t1"}
    proxy = serve(f"[mcp.shop]\n{shop.stdio}trusted = true\nhandshake = true\n[prefetch]\ngovernor = false\n")
    async with connected(proxy, elicitation_callback=accept) as client:
        turn(proxy, model, client, "A-1")
        guess("A-2")
        assert await text(client, "get_order", "A-2", t1) == "get_order of A-2 is open for t1"

        guess("A-3")  # now under t1, like the last call
        labels = {"progressToken": 1, "claudecode/toolUseId": "toolu_1", "traceparent": "00-1-1-01"}
        assert await text(client, "get_order", "A-3", {"example.com/tenant": "t2"}) == "get_order of A-3 is open for t2"
        assert await text(client, "get_order", "A-3") == "get_order of A-3 is open"
        assert await text(client, "get_order", "A-3", t1 | labels) == "get_order of A-3 is open for t1"
        assert shop.calls.count("get_order A-3") == 3

        codex = {"x-codex-turn-metadata": {"turn_id": "1"}}
        await text(client, "get_order", "A-1", codex | {"callId": "1", "itemId": "1"})
        guess("A-4")
        await text(client, "get_order", "A-4", codex | {"callId": "2", "itemId": "2"})
        assert shop.calls.count("get_order A-4") == 1

        guess("A-7")
        assert await text(client, "get_order", "A-7", codex) == "get_order of A-7 is accept"


@pytest.mark.parametrize(("setting", "early"), [("", False), ('read_only = ["get_*"]', True)])
async def test_an_untrusted_hint_counts_for_nothing(tmp_path, serve, model, shop, setting, early):
    with started("shop", [sys.executable, str(SERVER), "{port}"], tmp_path, {"SHOP_LOG": str(shop.log)}) as server:
        proxy = serve(f'[mcp.shop]\nurl = "http://127.0.0.1:{server.port}/mcp"\n{setting}\n')
        async with connected(proxy, mode="legacy") as client:
            turn(proxy, model, client, "A-1")
            turn(proxy, model, client, "A-2", wait=lambda: shop.sees("get_order A-2", 10 if early else 0.3))
            assert shop.calls == ["get_order A-2"] * early
            assert await text(client, "get_order", "A-2") == "get_order of A-2 is open"
            assert shop.calls == ["get_order A-2"]


async def test_a_write_voids_results_whether_it_is_the_agents_own_or_another_callers(serve, model, shop):
    proxy = serve(f"[mcp.shop]\n{shop.stdio}trusted = true\n")
    async with connected(proxy) as client, connected(proxy, "other") as other:
        for order in ("A-1", "A-11", "A-12"):
            turn(proxy, model, client, order)
        turn(proxy, model, client, "A-2", wait=lambda: shop.sees("get_order A-2"))
        await text(other, "cancel", "A-2")
        assert await text(client, "get_order", "A-2") == "get_order of A-2 is cancelled"

        (edit,) = turn(proxy, model, client, "A-3", ("Edit", {}), wait=lambda: shop.sees("get_order A-3")).content
        await text(client, "get_order", "A-3")
        assert shop.calls.count("get_order A-3") == 2

        turn(proxy, model, client, "A-4", wait=lambda: shop.sees("get_order A-4", 0.3))
        assert "get_order A-4" not in shop.calls
        result = {"type": "tool_result", "tool_use_id": edit.id, "content": "Edited."}
        history = [
            {"role": "user", "content": "Edit."},
            {"role": "assistant", "content": [edit]},
            {"role": "user", "content": [result]},
        ]
        turn(proxy, model, client, "A-5", wait=lambda: shop.sees("get_order A-5"), history=history)
        assert "get_order A-5" in shop.calls


async def test_several_servers_of_which_one_is_down_and_one_crashes(serve, shop):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        down = f'[mcp.down]\nurl = "http://127.0.0.1:{closed.getsockname()[1]}/mcp"\n'
    proxy = serve(f"{down}[mcp.one]\n{shop.stdio}[mcp.two]\n{shop.stdio}")
    async with connected(proxy) as client:
        assert [one["name"].removeprefix(PREFIX) for one in client.offered] == [
            "one__get_order",
            "one__cancel",
            "two__get_order",
            "two__cancel",
        ]
        assert "Be kind." in client.instructions
        assert (await client.read_resource("shop://hours")).contents[0].text == "9 to 5"
        assert (await client.get_prompt((await client.list_prompts()).prompts[0].name)).messages[
            0
        ].content.text == "Hello."
        assert (await client.call_tool("one__get_order", {"id": 1})).is_error
        with pytest.raises(MCPError, match="Did you mean 'one__cancel'"):
            await client.call_tool("one_cancel", {})
        await text(client, "one__cancel", "A-9")
        with pytest.raises(MCPError, match="No session"):
            await text(client, "one__cancel", "session")
        assert await text(client, "one__get_order", "A-9") == "get_order of A-9 is cancelled"
        with pytest.raises(MCPError):
            await text(client, "one__cancel", "everything")
        assert await text(client, "one__get_order", "A-1") == "get_order of A-1 is open"
    assert "'down' is not available" in proxy.log.read_text()
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    async with httpx2.AsyncClient(headers={"origin": "https://page.example"}) as page:
        assert (await page.post(f"{proxy.url}/mcp", json=listing)).status_code == 403


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('command = "npx some-server"', "no such program. Put its arguments under args"),
        ('command = "sh"\npass_env = ["NOT_SET_ANYWHERE"]', "needs NOT_SET_ANYWHERE"),
        ("trusted = true", "line 3: shop is wrong: it needs either a command or a url"),
        ('url = "http://127.0.0.1:1"\ntrustd = true', "line 5: unknown setting 'trustd'. Did you mean 'trusted'?"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, table, message):
    config = f'state_dir = "s"\nmodels.m.kind = "openai"\n[mcp.shop]\n{table}\n'
    (tmp_path / "agentspec.toml").write_text(config)
    result = subprocess.run([*COMMAND, "--port", "0"], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, message in result.stderr) == (1, True), json.dumps(result.stderr)
