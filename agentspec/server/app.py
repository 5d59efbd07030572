"""Builds the Starlette app and its routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute

from agentspec.adapters.wire import chat, completions, messages, responses
from agentspec.adapters.wire.fields import present
from agentspec.core.catalog import ModelCatalog
from agentspec.core.errors import ApiError
from agentspec.core.jsontext import Json, dumps
from agentspec.server.access import AccessControl
from agentspec.server.azure_routes import azure_routes
from agentspec.server.budgets import ClientBudgets
from agentspec.server.exchange import ApiEndpoint
from agentspec.server.handlers import RouteHandlers
from agentspec.server.middleware import AdmissionMiddleware, error_response
from agentspec.server.monitoring import MonitoringRoutes
from agentspec.server.recorder import EpisodeRecorder
from agentspec.server.refusals import RefusalRecorder
from agentspec.server.reloading import CatalogReloader
from agentspec.server.request_log import log_refusal
from agentspec.server.responses_socket import ResponsesSocketEndpoint
from agentspec.server.streaming import KeepAliveTimings
from agentspec.server.tool_gateway import McpGatewayInterface
from agentspec.state.store import Store
from agentspec.telemetry.exports import WorkerIdentity
from agentspec.telemetry.observer import TelemetryObserver


def create_app(
    catalog: ModelCatalog,
    store: Store,
    *,
    observer: TelemetryObserver | None = None,
    timings: KeepAliveTimings | None = None,
    tools: McpGatewayInterface | None = None,
    recorder: EpisodeRecorder | None = None,
    access: AccessControl | None = None,
    worker: WorkerIdentity | None = None,
    reloader: CatalogReloader | None = None,
) -> Starlette:
    """Build the app. With an `observer`, it is part of another application, and exports no telemetry itself."""
    access = access or AccessControl()
    monitoring = None
    dashboard = None
    if observer is None:
        monitoring = MonitoringRoutes(store, worker, access)
        observer = monitoring.observer
        dashboard = monitoring.dashboard
    refusals = RefusalRecorder(observer)
    budgets = ClientBudgets(access.clients, observer.spending)
    handlers = RouteHandlers(catalog, store, timings or KeepAliveTimings(), tools, recorder, budgets)

    async def health(request: Request) -> Response:
        if catalog.faults:
            return _json({"status": "failed", "reason": min(catalog.faults)}, 503)
        return _json({"status": "ok"})

    async def ready(request: Request) -> Response:
        # The port opens only once the models have loaded.
        return _json({"ready": not catalog.faults}, 503 if catalog.faults else 200)

    async def models(request: Request) -> Response:
        names = catalog.names
        page: Json = {"has_more": False, "first_id": None, "last_id": None}
        if names:
            page |= {"first_id": names[0], "last_id": names[-1]}
        described = await asyncio.gather(*(_describe_model(catalog, name) for name in names))
        return _json({"object": "list", "data": described, **page})

    async def model(request: Request) -> Response:
        return _json(await _describe_model(catalog, request.path_params["name"]))

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        if monitoring:
            monitoring.start()
        if reloader:
            reloader.start()
        async with tools.running() if tools else nullcontext():
            yield
        for part in (reloader, catalog, recorder, monitoring, store):
            if part is not None:
                await part.aclose()

    posts = [
        ("/chat/completions", chat.CODEC, handlers.complete),
        ("/completions", completions.CODEC, handlers.complete),
        ("/responses", responses.CODEC, handlers.respond),
        ("/responses/compact", responses.CODEC, handlers.compact),
        ("/messages", messages.CODEC, handlers.complete),
        ("/messages/count_tokens", messages.CODEC, handlers.count_tokens),
        ("/embeddings", chat.CODEC, handlers.embed),
    ]
    routes = [
        Route(f"/v1{path}", ApiEndpoint(codec, handler, observer), methods=["POST"]) for path, codec, handler in posts
    ]
    routes += [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    routes += [Route("/v1/health", health), Route("/v1/ready", ready)]
    if monitoring:
        routes += monitoring.routes
    if tools:
        routes += _mcp_routes(tools)

    azure_listings = [Route("/v1/openai/models", models), Route("/v1/openai/v1/models", models)]

    async def handle_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            known = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in routes)
            cause = f"There is no {request.method} {request.scope['path'][:200]}."
            error = ApiError(f"{cause} Routes: {known}.", error.status_code, cause=cause)
            if request.method == "POST":
                log_refusal(request.scope["path"], error)
                await refusals.record(request.scope, request.receive, error)
        assert isinstance(error, ApiError)
        return error_response(request.scope, error)

    sockets = ResponsesSocketEndpoint()
    app = Starlette(
        routes=[*routes, *azure_routes(posts, observer), *azure_listings, WebSocketRoute("/v1/responses", sockets)],
        middleware=[Middleware(AdmissionMiddleware, access, refusals, dashboard)],
        lifespan=lifespan,
        exception_handlers={HTTPException: handle_error, ApiError: handle_error},
    )
    app.state.before_drain = [tools.end_streams] if tools else []
    app.state.before_drain.append(sockets.drain)
    return app


def _mcp_routes(tools: McpGatewayInterface) -> list[Route]:
    async def status(request: Request) -> Response:
        return _json(tools.status())

    return [Route("/v1/mcp", tools, methods=["POST", "GET", "DELETE"]), Route("/v1/mcp/status", status)]


def _json(body: Json, status: int = 200) -> Response:
    return Response(dumps(body), status, media_type="application/json")


async def _describe_model(catalog: ModelCatalog, name: str) -> Json:
    """Describe a model in the forms of OpenAI, vLLM and Anthropic at once."""
    window = await catalog.context_window(name)
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    limits = present(max_model_len=window, max_input_tokens=window)
    return {"id": name, "object": "model", "created": 0, "owned_by": "agentspec"} | anthropic | limits
