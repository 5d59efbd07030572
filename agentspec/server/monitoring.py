"""The monitoring of a standalone proxy: /metrics, /dashboard and the telemetry exporters."""

import asyncio
import threading
from importlib import import_module

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentspec.server.access import AccessControl
from agentspec.server.dashboard import Dashboard
from agentspec.state.store import Store
from agentspec.telemetry.exports import TelemetryExporters, WorkerIdentity
from agentspec.telemetry.observer import TelemetryObserver


class MonitoringRoutes:
    def __init__(self, store: Store, worker: WorkerIdentity | None, access: AccessControl) -> None:
        self._exporters = TelemetryExporters(worker)
        self.dashboard = Dashboard(store, access)
        self.observer = TelemetryObserver(store, self._exporters.tracers, self._exporters.meters)
        self.routes = [Route("/v1/metrics", self._metrics), *self.dashboard.routes]

    def start(self) -> None:
        # Otherwise this slow import would block the event loop after the first reply.
        threading.Thread(target=import_module, args=["agentspec.telemetry.prices"], daemon=True).start()

    async def aclose(self) -> None:
        await self.dashboard.aclose()
        await self.observer.aclose()
        await asyncio.to_thread(self._exporters.close)

    async def _metrics(self, request: Request) -> Response:
        return Response(await asyncio.to_thread(self._exporters.for_prometheus), media_type="text/plain; version=0.0.4")
