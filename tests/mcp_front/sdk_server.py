"""A server on the official SDK that uses every part of the protocol. Its arguments are a label, and a port for HTTP."""

import json
import os
import sys
import warnings

import anyio
import uvicorn
from mcp import MCPError, stdio_server, types
from mcp.server import subscriptions
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.subscriptions import event_to_notification
from pydantic import RootModel

warnings.simplefilter("ignore")
LABEL = sys.argv[1]
QUESTIONS = {
    "elicitation": (
        "elicitation/create",
        {"message": "Name?", "requestedSchema": {"type": "object", "properties": {}}},
    ),
    "sampling": ("sampling/createMessage", {"messages": [], "maxTokens": 5}),
    "roots": ("roots/list", {}),
}
bus = subscriptions.InMemorySubscriptionBus()
added, journal, subscribed = [], [], set()


def stamped(context):
    return {"example.com/seen": (context.params or {}).get("_meta", {}), "example.com/server": LABEL}


async def list_tools(context, params):
    names = ["do", *added]
    tenant = (context.meta or {}).get("example.com/tenant")
    if tenant:
        names.append(f"{LABEL}_for_{tenant}")
    schema = {"type": "object", "properties": {"what": {"type": "string", "x-mcp-header": "What"}}}
    return types.ListToolsResult(tools=[types.Tool(name=n, input_schema=schema) for n in names], _meta=stamped(context))


async def announce(context, event):
    await bus.publish(event)
    if not isinstance(event, subscriptions.ResourceUpdated) or event.uri in subscribed:
        await context.session.send_notification(event_to_notification(event, {}))


async def call_tool(context, params):
    given = params.arguments or {}
    content = []
    match given.get("what"):
        case "report":
            for step in (1, 2):
                await context.session.report_progress(step, 2, given["note"])
            for level in ("debug", "error"):
                await context.session.send_log_message(level, given["note"], related_request_id=context.request_id)
        case "ask":
            method, question = QUESTIONS[given["for"]]
            if params.input_responses:
                assert params.request_state == "asked"
                answer = context.params["inputResponses"]["q"]
            elif context.protocol_version >= "2026":
                asked = {"q": {"method": method, "params": question}}
                return {"resultType": "input_required", "inputRequests": asked, "requestState": "asked"}
            else:
                request = types.Request[dict, str](method=method, params=question)
                related = ServerMessageMetadata(related_request_id=context.request_id)
                answer = (await context.session.send_request(request, RootModel[dict], metadata=related)).root
            content = [types.TextContent(text=json.dumps(answer))]
        case "sleep":
            journal.append(f"began {given['note']}")
            try:
                await anyio.sleep(given["seconds"])
            finally:
                journal.append(f"ended {given['note']}")
        case "add":
            added.append(given["note"])
            await announce(context, subscriptions.ToolsListChanged())
        case "update":
            await announce(context, subscriptions.ResourceUpdated(given["note"]))
        case "link":
            content = [types.ResourceLink(name="shared", uri="note://shared")]
        case "journal":
            content = [types.TextContent(text=json.dumps([*journal, *subscribed]))]
        case "forget":
            journal.append("forgot")
            server.session_manager._server_instances.clear()
        case "die":
            os._exit(1)
    return types.CallToolResult(content=content, _meta=stamped(context))


async def list_prompts(context, params):
    return types.ListPromptsResult(prompts=[types.Prompt(name="help")], _meta=stamped(context))


async def get_prompt(context, params):
    if params.name != "help":
        raise MCPError(types.INVALID_PARAMS, "No such prompt.")
    return types.GetPromptResult(description=LABEL, messages=[], _meta=stamped(context))


async def list_resources(context, params):
    resources = [types.Resource(name=LABEL, uri=uri) for uri in ("note://shared", f"note://{LABEL}")]
    return types.ListResourcesResult(resources=resources, _meta=stamped(context))


async def list_templates(context, params):
    patterns = (f"row://table/{{{LABEL}}}", f"{LABEL}://{{id}}")
    templates = [types.ResourceTemplate(name=LABEL, uri_template=pattern) for pattern in patterns]
    return types.ListResourceTemplatesResult(resource_templates=templates, _meta=stamped(context))


async def read_resource(context, params):
    if params.uri.startswith("unlisted:") and params.uri != f"unlisted:{LABEL}":
        raise MCPError(types.INVALID_PARAMS, "No such resource.")
    contents = [types.TextResourceContents(uri=params.uri, text=f"{LABEL} {params.uri}")]
    return types.ReadResourceResult(contents=contents, _meta=stamped(context))


async def complete(context, params):
    reference = params.ref.name if params.ref.type == "ref/prompt" else params.ref.uri
    return types.CompleteResult(completion=types.Completion(values=[LABEL, reference]), _meta=stamped(context))


async def subscribe(context, params):
    subscribed.add(params.uri)
    return {}


async def unsubscribe(context, params):
    subscribed.discard(params.uri)
    return {}


async def set_level(context, params):
    journal.append(f"level {params.level}")
    return {}


async def extension(context, params):
    return {"echo": context.params["word"], "from": LABEL}


server = Server(
    LABEL,
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_list_prompts=list_prompts,
    on_get_prompt=get_prompt,
    on_list_resources=list_resources,
    on_list_resource_templates=list_templates,
    on_read_resource=read_resource,
    on_completion=complete,
    on_subscribe_resource=subscribe,
    on_unsubscribe_resource=unsubscribe,
    on_subscriptions_listen=subscriptions.ListenHandler(bus),
    on_set_logging_level=set_level,
)
server.add_request_handler(f"example/{LABEL}", types.RequestParams, extension)
server.extensions[f"example.com/{LABEL}"] = {}


async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options(NotificationOptions(tools_changed=True)))


if sys.argv[2:]:
    uvicorn.run(server.streamable_http_app(), port=int(sys.argv[2]), log_level="error")
else:
    anyio.run(main)
