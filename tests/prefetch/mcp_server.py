"""A shop's MCP server. It appends each call to the file in SHOP_LOG, and serves HTTP if it is given a port."""

import os
import sys
from pathlib import Path

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations

shop, cancelled = MCPServer("shop", instructions="Be kind.", log_level="ERROR"), set()


def note(line):
    with Path(os.environ["SHOP_LOG"]).open("a") as log:
        print(line, file=log)


@shop.tool(annotations=ToolAnnotations(read_only_hint=True))
async def get_order(id: str, context: Context) -> str:
    """Finds an order."""
    state = "cancelled" if id in cancelled else "open"
    tenant = (context.request_context.meta or {}).get("example.com/tenant")
    if tenant:
        state += f" for {tenant}"
    if id == "A-7":
        try:
            state = (await context.session.elicit_form("Show it?", {"type": "object", "properties": {}})).action
        except MCPError:
            state = "withheld"
    note(f"get_order {id}")
    return f"get_order of {id} is {state}"


@shop.tool()
def cancel(id: str) -> str:
    """Cancels an order."""
    if id == "everything":
        os._exit(1)
    if id == "session":
        raise MCPError(-32602, "No session has that id.")
    cancelled.add(id)
    note(f"cancel {id}")
    return "done"


@shop.prompt()
def greeting() -> str:
    return "Hello."


@shop.resource("shop://hours")
def hours() -> str:
    return "9 to 5"


if __name__ == "__main__":
    shop.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else shop.run()
