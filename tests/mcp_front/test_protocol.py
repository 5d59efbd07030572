"""Each part of the protocol, for old and new clients against old and new servers."""

import asyncio
import json
import sys
from contextlib import ExitStack

import httpx2
import pytest
from mcp import MCPError, types
from mcp.types.methods import SPEC_CLIENT_METHODS

from agentspec.bench.processes import started
from tests.mcp_front.conftest import HERE, MODEL, Inbox, connected, program, raw, tool_names, until
from tests.support.proxy import serving

SERVER = HERE / "sdk_server.py"
SERVERS = ["new", "old", "newweb", "oldweb"]
TENANT = {"example.com/tenant": "t1"}

pytestmark = pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")
both_clients = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocol")
    config = MODEL + program("new", SERVER, "new") + program("old", SERVER, "old", handshake=True)
    with ExitStack() as running:
        for name, handshake in [("newweb", "false"), ("oldweb", "true")]:
            web = running.enter_context(started(name, [sys.executable, str(SERVER), name, "{port}"], folder, {}))
            config += f'[mcp.{name}]\nurl = "http://127.0.0.1:{web.port}/mcp"\nhandshake = {handshake}\n'
        proxy = running.enter_context(serving(folder, config))
        yield proxy
        assert "Traceback" not in proxy.log.read_text()


async def do(client, server, what, note=None, **more):
    result = await client.call_tool(f"{server}__do", {"what": what, "note": note, **more})
    return json.loads(result.content[0].text) if result.content else None


async def has_noted(client, server, line):
    return line in await do(client, server, "journal")


def user_named(name, asked=None):
    async def elicit(context, params):
        if asked is not None:
            asked.append(params.message)
        return types.ElicitResult(action="accept", content={"name": name})

    return elicit


async def test_no_method_of_the_protocol_is_unknown(proxy):
    known = set()
    for mode in ("auto", "legacy"):
        async with connected(proxy, mode) as client:
            for method in SPEC_CLIENT_METHODS:
                try:
                    await raw(client, method)
                except MCPError as error:
                    if error.code == types.METHOD_NOT_FOUND:
                        continue
                known.add(method)
    assert known == SPEC_CLIENT_METHODS
    async with connected(proxy, "legacy") as client:
        assert client.server_capabilities.resources.subscribe
        await client.send_ping()


@both_clients
@pytest.mark.parametrize("server", SERVERS)
async def test_meta_goes_both_ways(proxy, mode, server):
    reference = {"type": "ref/prompt", "name": f"{server}__help"}
    requests = {
        "tools/call": {"name": f"{server}__do"},
        "prompts/get": {"name": f"{server}__help"},
        "resources/read": {"uri": f"note://{server}"},
        "completion/complete": {"ref": reference, "argument": {"name": "a", "value": ""}},
    }
    async with connected(proxy, mode, client_info=types.Implementation(name="editor", version="1")) as client:
        for method, params in requests.items():
            meta = (await raw(client, method, **params, _meta=TENANT)).root["_meta"]
            assert meta["example.com/server"] == server
            seen = meta["example.com/seen"]
            if server.startswith("old"):
                assert seen == TENANT
            else:
                assert seen.items() > TENANT.items()
                assert seen[types.CLIENT_INFO_META_KEY]["name"] == "editor"


@both_clients
async def test_a_list_is_made_for_its_own_tenant(proxy, mode):
    async with connected(proxy, mode) as client:
        for method in ("tools/list", "prompts/list", "resources/list", "resources/templates/list"):
            meta = (await raw(client, method, _meta=TENANT)).root["_meta"]
            assert meta["example.com/seen"].items() >= TENANT.items()
        assert {f"{server}_for_t1" for server in SERVERS} < set(await tool_names(client, meta=TENANT))
        for other in (None, {"example.com/tenant": "t2"}):
            assert not any("t1" in name for name in await tool_names(client, meta=other))
        assert (await client.call_tool("old_for_t1", {}, meta=TENANT)).meta["example.com/server"] == "old"


@both_clients
async def test_shared_names_and_uris_lead_to_their_own_servers(proxy, mode):
    async def read(uri):
        (contents,) = (await client.read_resource(uri)).contents
        assert contents.uri == uri
        return contents.text

    async with connected(proxy, mode) as client:
        prompts = (await client.list_prompts()).prompts
        assert [(await client.get_prompt(one.name)).description for one in prompts] == SERVERS
        resources = (await client.list_resources()).resources
        assert [await read(one.uri) for one in resources] == [
            f"{server} note://{name}" for server in SERVERS for name in ("shared", server)
        ]
        templates = (await client.list_resource_templates()).resource_templates
        for template, server in zip(templates[::2], SERVERS, strict=True):
            assert await read(template.uri_template.format(**{server: 7})) == f"{server} row://table/7"
            reference = types.ResourceTemplateReference(uri=template.uri_template)
            completion = (await client.complete(reference, {"name": server, "value": ""})).completion
            assert completion.values == [server, f"row://table/{{{server}}}"]
        assert await read("oldweb://7") == "oldweb oldweb://7"
        assert await read("unlisted:old") == "old unlisted:old"
        assert await read("note://shared") == "new note://shared"
        (link,) = (await client.call_tool("old__do", {"what": "link"})).content
        assert await read(link.uri) == "old note://shared"
        with pytest.raises(MCPError, match="No such resource"):
            await read("unlisted:nobody")
        with pytest.raises(MCPError, match="No such prompt"):
            await client.get_prompt("absent")


@both_clients
@pytest.mark.parametrize("server", SERVERS)
async def test_progress_and_logs_reach_their_own_client_at_its_own_level(proxy, mode, server):
    async def listen(key, level):
        seen = []

        async def on_log(params):
            seen.append((params.level, params.data))

        async def on_progress(*step):
            seen.append(step)

        async with connected(proxy, mode, key, logging_callback=on_log, log_level=level) as client:
            if mode == "legacy":
                await client.set_logging_level(level)
            await client.call_tool(f"{server}__do", {"what": "report", "note": key}, progress_callback=on_progress)
            await until(lambda: ("error", key) in seen)
            if server.startswith("old"):
                assert await has_noted(client, server, "level debug")
        return set(seen)

    assert await listen("ada", "debug") == {(1, 2, "ada"), (2, 2, "ada"), ("debug", "ada"), ("error", "ada")}
    assert await listen("eve", "error") == {(1, 2, "eve"), (2, 2, "eve"), ("error", "eve")}


@both_clients
@pytest.mark.parametrize("server", SERVERS)
async def test_a_server_can_ask_its_client(proxy, mode, server):
    async def sample(context, params):
        return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(text="Hi."))

    async def list_roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///project")])

    callbacks = {"elicitation_callback": user_named("Ada"), "sampling_callback": sample}
    async with connected(proxy, mode, list_roots_callback=list_roots, **callbacks) as client:
        assert (await do(client, server, "ask", **{"for": "elicitation"}))["content"] == {"name": "Ada"}
        assert (await do(client, server, "ask", **{"for": "sampling"}))["content"]["text"] == "Hi."
        assert (await do(client, server, "ask", **{"for": "roots"}))["roots"] == [{"uri": "file:///project"}]
    async with connected(proxy, mode) as unable:
        with pytest.raises(MCPError, match="support"):
            await do(unable, server, "ask", **{"for": "elicitation"})


@pytest.mark.parametrize(("server", "seconds"), [("old", 0.5), ("oldweb", 600)])
async def test_a_question_or_log_never_goes_to_another_client(proxy, server, seconds):
    """On standard streams the question waits until the other call has ended. Over HTTP its stream says whose it is."""
    overheard = Inbox()
    eves = {"elicitation_callback": user_named("Eve", overheard), "logging_callback": overheard}
    async with (
        connected(proxy, "legacy", "ada", elicitation_callback=user_named("Ada")) as ada,
        connected(proxy, "legacy", "eve", **eves) as eve,
    ):
        other_call = asyncio.create_task(do(eve, server, "sleep", "eve", seconds=seconds))
        await until(lambda: has_noted(ada, server, "began eve"))
        await do(ada, server, "report", "secret")
        assert (await do(ada, server, "ask", **{"for": "elicitation"}))["content"] == {"name": "Ada"}
        other_call.cancel()
    assert overheard == []


async def test_only_its_own_caller_can_resume_a_paused_call(proxy):
    call = {"name": "old__do", "arguments": {"what": "ask", "for": "elicitation"}}
    async with (
        connected(proxy, key="ada", elicitation_callback=user_named("Ada")) as ada,
        connected(proxy, key="eve") as eve,
    ):
        await asyncio.gather(ada.list_tools(), eve.list_tools())  # to learn which arguments go in headers
        paused = (await raw(ada, "tools/call", **call)).root
        answers = {key: {"action": "decline"} for key in paused["inputRequests"]}
        call |= {"requestState": paused["requestState"], "inputResponses": answers}
        with pytest.raises(MCPError, match="unknown or has expired"):
            await raw(eve, "tools/call", **call)
        assert "decline" in (await raw(ada, "tools/call", **call)).root["content"][0]["text"]


@both_clients
@pytest.mark.parametrize("server", SERVERS)
async def test_cancelling_a_call_cancels_it_at_the_server(proxy, mode, server):
    async with connected(proxy, mode) as client:
        call = asyncio.create_task(do(client, server, "sleep", mode, seconds=600))
        await until(lambda: has_noted(client, server, f"began {mode}"))
        assert not await has_noted(client, server, f"ended {mode}")
        call.cancel()
        await until(lambda: has_noted(client, server, f"ended {mode}"))


@pytest.mark.parametrize("server", SERVERS)
async def test_changes_reach_those_who_subscribed(proxy, server):
    uri = f"mcp.{server}+note://shared"
    inbox, unconcerned = Inbox(), Inbox()
    async with (
        connected(proxy) as new,
        connected(proxy, "legacy", message_handler=inbox) as old,
        connected(proxy, "legacy", message_handler=unconcerned),
    ):
        await old.subscribe_resource(uri)
        async with new.listen(tools_list_changed=True, resource_subscriptions=[uri]) as changes:
            await do(new, server, "update", "note://shared")
            assert (await anext(changes)).uri == uri
            await until(lambda: inbox.of("resources/updated"))
            await old.unsubscribe_resource(uri)
            await do(new, server, "update", "note://shared")
            assert (await anext(changes)).uri == uri

            await do(new, server, "add", f"added_to_{server}")
            assert type(await anext(changes)).__name__ == "ToolsListChanged"
            await until(lambda: inbox.of("tools/list_changed") and unconcerned.of("tools/list_changed"))
            assert f"added_to_{server}" in await tool_names(old)
        assert [message.params.uri for message in inbox.of("resources/updated")] == [uri]
        assert unconcerned.of("resources/updated") == []

        async def is_unsubscribed():
            return not await has_noted(new, server, "note://shared")

        await until(is_unsubscribed)


@both_clients
async def test_an_extensions_method_finds_its_server(proxy, mode):
    async with connected(proxy, mode) as client:
        assert "example.com/newweb" in client.server_capabilities.extensions
        for server in SERVERS:
            result = (await raw(client, f"example/{server}", word="hello")).root
            assert (result["echo"], result["from"]) == ("hello", server)
        with pytest.raises(MCPError, match="Method not found"):
            await raw(client, "example/nobody")


async def test_a_client_carries_on_with_no_session_or_a_forgotten_one(proxy):
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    async with httpx2.AsyncClient(headers={"accept": "application/json, text/event-stream"}) as http:
        for headers in ({}, {"mcp-session-id": "0" * 32}):
            assert "old__do" in (await http.post(f"{proxy.url}/mcp", json=listing, headers=headers)).text


async def test_a_subscription_outlives_its_servers_crash(proxy):
    async with connected(proxy) as client, client.listen(resource_subscriptions=["note://old"]) as changes:
        with pytest.raises(MCPError, match="'old' did not answer: its process ended"):
            await do(client, "old", "die")
        assert (await anext(changes)).uri == "note://old"  # it may have changed meanwhile
        assert await has_noted(client, "old", "note://old")


async def test_a_call_goes_through_after_its_server_has_forgotten_the_session(proxy):
    async with connected(proxy) as client:
        await do(client, "oldweb", "forget")
        assert (await do(client, "oldweb", "journal")).count("forgot") == 1
