"""Servers that are silent, late, dead or malformed, beside sound ones."""

import asyncio
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from mcp import MCPError, types

from tests.mcp_front.conftest import HANDSHAKE, MODEL, Inbox, Scripted, connected, raw, tool_names, tools, until
from tests.support.proxy import serving

DONE = {"content": [{"type": "text", "text": "done"}]}
LISTS = {
    "tools/list": ("tools", lambda name: {"name": name, "inputSchema": {"type": "object"}}),
    "prompts/list": ("prompts", lambda name: {"name": name}),
    "resources/list": ("resources", lambda name: {"name": name, "uri": f"note:{name}"}),
    "resources/templates/list": ("resourceTemplates", lambda name: {"name": name, "uriTemplate": f"{name}:{{id}}"}),
}
PAGES = {
    "empty": {None: (["empty_1"], ""), "": (["empty_2"], None)},
    "restarts": {None: (["restarts_1"], ""), "": (["restarts_1"], "")},
    "circle": {None: (["circle_1"], "a"), "a": (["circle_2"], "b"), "b": (["circle_1"], "a")},
    "gap": {None: ([], "a"), "a": (["gap_1"], None)},
    "breaks": {None: (["breaks_1"], "a"), "a": "fail"},
}
"""From a cursor to its page's names and the next cursor."""

both_clients = pytest.mark.parametrize("mode", ["auto", "legacy"])


class Refusal(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_error(401)

    def log_message(self, *arguments):
        pass


def paged(pages):
    plan = {}
    for method, (field, entry) in LISTS.items():
        for cursor, page in pages.items():
            result = page if page == "fail" else {field: list(map(entry, page[0])), "nextCursor": page[1]}
            plan[f"{method} {cursor}"] = result
    return plan


def status(proxy, server):
    return httpx2.get(f"{proxy.url}/mcp/status").json()["servers"][server]


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flawed")
    junk = [None, 7, "text", [], {}, {"name": 7}]
    noise = ["Listening on stdio...", "", "[1, 2]", "\xff\xfe", '{"jsonrpc": "2.0", "method": 7}']
    listing = {"name": "listing", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}}
    odd_schema = {"type": "object", "properties": {"a": {"x-mcp-header": [7]}}}
    plans = {name: paged(pages) for name, pages in PAGES.items()} | {
        "mixed": {method: {field: [*junk, entry("mixed_1"), *junk]} for method, (field, entry) in LISTS.items()},
        "shapeless": {"initialize": HANDSHAKE | {"instructions": 7}} | {method: {"tools": 7} for method in LISTS},
        "noisy": {"tools/list": {"before": noise, "result": tools("noisy")}, "tools/call": DONE},
        "odd": {"tools/list": {"tools": [{"name": "odd", "inputSchema": odd_schema}]}, "tools/call": DONE},
        "null": {"tools/list": tools("null"), "tools/call": None},
        "wrong": {"tools/list": tools("wrong"), "tools/call": {"content": "text"}},
        "fragile": {"server/discover": "exit", "tools/list": tools("fragile", "rival__twin"), "tools/call": DONE},
        "deaf": {"server/discover": "ignore", "example/unknown": "ignore", "tools/list": tools("deaf", "twin")},
        "rival": {"tools/list": tools("twin"), "tools/call": {"content": []}},
        "newest": {
            "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
            "tools/list": {"tools": [listing]},
            "tools/call": DONE | {"structuredContent": [1]},
        },
        "dead": {"initialize": "exit"},
        "future": {"initialize": HANDSHAKE | {"protocolVersion": "2999-01-01"}},
    }
    config = MODEL + "".join(Scripted(folder, name, plan).config for name, plan in plans.items())
    refusing = ThreadingHTTPServer(("127.0.0.1", 0), Refusal)
    threading.Thread(target=refusing.serve_forever, daemon=True).start()
    with refusing, socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        config += f'[mcp.refusing]\nurl = "http://127.0.0.1:{refusing.server_port}/mcp"\n'
        config += f'[mcp.silent]\nurl = "http://127.0.0.1:{silent.getsockname()[1]}/mcp"\nwait_seconds = 0.5\n'
        closed.bind(("127.0.0.1", 0))
        config += f'[mcp.unreachable]\nurl = "http://127.0.0.1:{closed.getsockname()[1]}/mcp"\n'
        with serving(folder, config) as proxy:
            yield proxy
            assert "Traceback" not in proxy.log.read_text()
        refusing.shutdown()


@both_clients
async def test_every_sound_entry_is_listed_once(flawed, mode):
    expected = ["empty_1", "empty_2", "restarts_1", "circle_1", "circle_2", "gap_1", "breaks_1", "mixed_1"]
    async with connected(flawed, mode) as client:
        for things in ("tools", "prompts", "resources", "resource_templates"):
            entries = getattr(await getattr(client, f"list_{things}")(), things)
            assert [entry.name for entry in entries if entry.name[-1].isdigit()] == expected
        assert {"noisy", "fragile", "deaf"} < set(await tool_names(client))


@both_clients
async def test_a_call_gets_its_result_or_an_error_that_names_the_server(flawed, mode):
    async with connected(flawed, mode) as client:
        assert (await client.call_tool("noisy")).content[0].text == "done"
        assert (await client.call_tool("odd", {"a": 1})).content[0].text == "done"
        with pytest.raises(MCPError, match="'null' gave an answer that is not JSON-RPC"):
            await client.call_tool("null")
        with pytest.raises(MCPError, match=r"'wrong' gave a malformed result \(content"):
            await client.call_tool("wrong")
        with pytest.raises(MCPError, match="'dead' is not available: its process ended"):
            await client.call_tool("of_the_dead")
        assert (await client.call_tool("listing")).structured_content == ([1] if mode == "auto" else None)
        assert (await client.call_tool("rival__twin")).content != (await client.call_tool("rival__twin_")).content
        completion = await client.complete(types.PromptReference(name="gap_1"), {"name": "a", "value": ""})
        assert completion.completion.values == []
        with pytest.raises(MCPError, match="Method not found"):  # and the deaf server is not waited for
            await raw(client, "example/unknown")


async def test_the_user_can_read_what_is_wrong_with_which_server(flawed):
    async with connected(flawed) as client:
        await client.list_tools()
    for server, state, words in [
        ("dead", "down", "its process ended"),
        ("future", "down", "unknown protocol version, '2999-01-01'"),
        ("unreachable", "down", "connection attempts failed"),
        ("refusing", "down", "it answered HTTP 401"),
        ("breaks", "connected", "The database is locked."),
        ("mixed", "connected", "7 is left out of tools/list"),
        ("shapeless", "connected", "no list named tools"),
    ]:
        found = status(flawed, server)
        assert found["state"] == state
        assert words in " ".join(found["problems"])
        assert any(repr(server) in line and words in line for line in flawed.log.read_text().splitlines())
    assert status(flawed, "empty") == {"state": "connected", "protocol_version": "2025-06-18", "problems": []}
    assert "'noisy' wrote something that is not JSON-RPC: 'Listening" in flawed.log.read_text()


async def test_a_silent_server_does_not_hold_up_the_news_that_nobody_has_a_resource(tmp_path):
    lacking = Scripted(tmp_path, "lacking", {}, wait_seconds=0.5)
    silent = Scripted(tmp_path, "silent", {"resources/read": "ignore"}, wait_seconds=0.5)
    with serving(tmp_path, MODEL + lacking.config + silent.config) as proxy:
        async with connected(proxy) as client:
            await until(lambda: {status(proxy, name)["state"] for name in ("lacking", "silent")} == {"connected"})
            with pytest.raises(MCPError, match=r"did not answer in 0\.5 s: 'silent'"):
                await client.read_resource("note:missing")


async def test_servers_come_and_go_without_holding_up_the_others(tmp_path):
    steady = Scripted(tmp_path, "steady", {"tools/list": tools("a"), "tools/call": DONE, "prompts/list": "endless"})
    silent = Scripted(tmp_path, "silent", {"server/discover": "ignore", "initialize": "ignore"}, wait_seconds=0.5)
    late = Scripted(tmp_path, "late", {"initialize": "wait", "tools/list": tools("a", "b")}, wait_seconds=0.5)
    mute = Scripted(tmp_path, "mute", {"tools/list": "wait"}, wait_seconds=0.5)
    inbox = Inbox()

    async def is_told_of(expected):
        """List again whenever the proxy says so, as a client does, and never otherwise."""
        while True:
            await until(lambda: inbox.of("tools/list_changed"))
            inbox.clear()
            if await tool_names(client) == expected:
                return True

    with serving(tmp_path, MODEL + steady.config + silent.config + late.config + mute.config) as proxy:
        async with connected(proxy, "legacy", message_handler=inbox) as client:
            assert await tool_names(client) == ["a"]
            assert status(proxy, "silent")["state"] == "starting"
            assert [prompt.name for prompt in (await client.list_prompts()).prompts] == ["again"]

            late.change({"initialize": HANDSHAKE})
            assert await is_told_of(["steady__a", "late__a", "b"])
            assert (await client.call_tool("a")).content[0].text == "done"  # the name that it was given first
            assert "tools/list has not been answered" in status(proxy, "mute")["problems"]

            mute.change({"tools/list": tools("c")})
            assert await is_told_of(["steady__a", "late__a", "b", "c"])
            mute.change({"tools/list": "ignore"})
            assert "c" in await tool_names(client)

            late.change({"tools/call": "exit", "initialize": "exit"})
            with pytest.raises(MCPError, match="'late' did not answer"):
                await client.call_tool("b")
            assert await is_told_of(["steady__a", "c"])
            with pytest.raises(MCPError, match="'late' is not available: its process ended"):
                await client.call_tool("b")
            late.change({"initialize": HANDSHAKE})
            assert await is_told_of(["steady__a", "late__a", "b", "c"])
        assert "'silent' has not answered yet" in proxy.log.read_text()


async def test_roots_need_consent_and_sigterm_waits_for_calls_alone(tmp_path):
    shut = Scripted(tmp_path, "shut", {"tools/list": tools("slow"), "tools/call": "wait"})
    told = Scripted(tmp_path, "told", {}, client_features=["roots"])

    async def list_roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///project")])

    with serving(tmp_path, MODEL + shut.config + told.config) as proxy:
        async with connected(proxy, "legacy", list_roots_callback=list_roots) as old, connected(proxy) as new:
            await old.list_tools()
            await until(lambda: "file:///project" in told.heard)
            assert "roots" not in shut.heard

            call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "slow"}}
            async with (
                new.listen(prompts_list_changed=True) as changes,
                httpx2.AsyncClient(headers={"accept": "application/json, text/event-stream"}, timeout=60) as http,
                http.stream("POST", f"{proxy.url}/mcp", json=call) as response,
            ):
                proxy.process.send_signal(signal.SIGTERM)
                assert [change async for change in changes] == []
                await asyncio.sleep(0.7)  # long enough that the call would have been cut off
                shut.change({"tools/call": DONE})
                assert b"done" in await response.aread()
            await until(lambda: proxy.process.poll() is not None)
        assert "timeout graceful shutdown exceeded" not in proxy.log.read_text()
        assert "Traceback" not in proxy.log.read_text()
