"""The monitoring of a standalone proxy: /metrics, /dashboard and the telemetry exporters."""

import asyncio
import threading
from importlib import import_module

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentspec.server.dashboard import Dashboard
from agentspec.state.store import Store
from agentspec.telemetry.exports import TelemetryExporters, WorkerIdentity
from agentspec.telemetry.observer import TelemetryObserver


class MonitoringRoutes:
    def __init__(self, store: Store, worker: WorkerIdentity | None) -> None:
        self._exporters = TelemetryExporters(worker)
        dashboard = Dashboard(store)
        self.observer = TelemetryObserver(store, self._exporters.tracers, self._exporters.meters)
        pages = {"/v1/metrics": self._metrics, "/v1/dashboard": dashboard.page, "/v1/dashboard/data": dashboard.data}
        self.routes = [Route(path, page) for path, page in pages.items()]

    def start(self) -> None:
        # Otherwise this slow import would block the event loop after the first reply.
        threading.Thread(target=import_module, args=["agentspec.telemetry.prices"], daemon=True).start()

    async def aclose(self) -> None:
        await self.observer.aclose()
        await asyncio.to_thread(self._exporters.close)

    async def _metrics(self, request: Request) -> Response:
        return Response(await asyncio.to_thread(self._exporters.for_prometheus), media_type="text/plain; version=0.0.4")
