"""The MCP gateway tells a backend what the reads that it has started early return."""

import sys
from functools import partial

from agentspec.adapters.frameworks.mcp.gateway import McpGateway
from agentspec.assembly import build_prefetcher, open_store
from agentspec.config import Config
from agentspec.core.catalog import ModelCatalog
from agentspec.core.events import Finish, Usage
from agentspec.core.messages import ToolCall
from agentspec.core.reply import whole_part
from tests.mcp_front.conftest import connected
from tests.prefetch.test_mcp import PREFIX, SERVER
from tests.support.proxy import serving_here


class AskingBackend:
    """Writes a read and a call of the client's own, and asks what each will return."""

    def __init__(self):
        self.results = []

    async def stream(self, request):
        for call in (ToolCall("1", PREFIX + "get_order", '{"id": "A-1"}'), ToolCall("2", "Edit", "{}")):
            for event in whole_part(call):
                yield event
            self.results.append(await request.prefetched_result(call))
        yield Finish("tool_calls", Usage())

    async def aclose(self):
        pass


async def test_a_backend_gets_the_text_of_a_prefetched_read(tmp_path):
    log = tmp_path / "shop.log"
    shop = {"command": sys.executable, "args": [str(SERVER)], "env": {"SHOP_LOG": str(log)}}
    config = Config(state_dir=str(tmp_path), mcp={"shop": shop | {"trusted": True, "wait_seconds": 60}})
    store = open_store(config)
    backend = AskingBackend()
    catalog = ModelCatalog({"m": backend})
    gateway = McpGateway(config.mcp, partial(build_prefetcher, config, store, catalog))
    with serving_here(catalog, store, tools=gateway) as proxy:
        async with connected(proxy) as client:
            tools = [
                {"name": PREFIX + tool.name, "description": tool.description, "input_schema": tool.input_schema}
                for tool in (await client.list_tools()).tools
            ]
            messages = [{"role": "user", "content": "Find A-1."}]
            model = proxy.anthropic("key").messages
            list(model.create(model="m", max_tokens=99, tools=tools, messages=messages, stream=True))
    assert backend.results == ["get_order of A-1 is open", None]
    assert log.read_text().splitlines() == ["get_order A-1"]
