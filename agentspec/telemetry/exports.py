"""The proxy's own providers: for /metrics, and for wherever the standard OTEL_* variables say."""

import logging
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.trace import NoOpTracerProvider, TracerProvider
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

log = logging.getLogger(__name__)

_FLUSH_SECONDS = _SHARE_SECONDS = 2
_QUIET_SECONDS = 60
_EXPORTERS = {"TRACES": ("trace_exporter", "OTLPSpanExporter"), "METRICS": ("metric_exporter", "OTLPMetricExporter")}
_TRANSPORTS = {"http/protobuf": "http", "grpc": "grpc"}


class WorkerIdentity(NamedTuple):
    """One of several processes behind one /metrics."""

    number: int
    folder: Path
    """Where each leaves its latest figures for the others."""


class TelemetryExporters:
    def __init__(self, worker: WorkerIdentity | None = None) -> None:
        own = {SERVICE_NAME: "agentspec"} | ({"worker": str(worker.number)} if worker else {})
        resource = Resource.create(own).merge(OTELResourceDetector().detect())
        self._registry = CollectorRegistry()
        self._worker = worker
        self._sharing = threading.Lock()
        readers: list[MetricReader] = [
            PrometheusMetricReader(
                True, scope_info_enabled=False, registry=self._registry, resource_attribute_filter="worker".__eq__
            )
        ]
        if exporter := _exporter("METRICS"):
            readers.append(PeriodicExportingMetricReader(exporter))
        self.meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        self.tracers: TracerProvider = NoOpTracerProvider()
        self._shutdowns: list[Any] = [self.meters.shutdown]
        if exporter := _exporter("TRACES"):
            from opentelemetry.sdk import trace  # slow to import
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            self.tracers = tracers = trace.TracerProvider(resource=resource, shutdown_on_exit=False)
            tracers.add_span_processor(BatchSpanProcessor(exporter))
            self._shutdowns.append(tracers.shutdown)
        if worker:
            threading.Thread(target=self._keep_sharing, args=[worker], daemon=True).start()

    def for_prometheus(self) -> bytes:
        if self._worker is None:
            return generate_latest(self._registry)
        self._share(self._worker)
        return generate_latest(_WorkerMetricsCollector(self._worker.folder))

    def _keep_sharing(self, worker: WorkerIdentity) -> None:
        while True:
            self._share(worker)
            time.sleep(_SHARE_SECONDS)

    def _share(self, worker: WorkerIdentity) -> None:
        with self._sharing, suppress(OSError):
            (part := worker.folder / f"{worker.number}.part").write_bytes(generate_latest(self._registry))
            part.replace(part.with_suffix(".txt"))

    def close(self) -> None:
        """Sends what is left, without waiting long for a collector that is down."""
        threads = [threading.Thread(target=shutdown, daemon=True) for shutdown in self._shutdowns]
        deadline = time.monotonic() + _FLUSH_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


class _WorkerMetricsCollector(Collector):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for path in sorted(self._folder.glob("*.txt")):
            for family in text_string_to_metric_families(path.read_text("utf-8")):
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        return families.values()


class ExportErrorLogFilter(logging.Filter):
    """Lets through one of OpenTelemetry's complaints a minute: it makes several for each batch that it cannot send."""

    _quiet_until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry."):
            return True
        if due := time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
        return due


def _exporter(signal: str) -> Any:
    """A wrong variable is no reason not to serve: it is often set for a whole cluster."""
    wanted = [one.strip() for one in os.environ.get(f"OTEL_{signal}_EXPORTER", "").lower().split(",") if one.strip()]
    if strays := set(wanted) - {"otlp", "none", "prometheus"}:
        log.warning("OTEL_%s_EXPORTER names %r, and agentspec has only otlp.", signal, min(strays))
    if not ("otlp" in wanted if wanted else _otlp_setting(signal, "ENDPOINT")):
        return None
    protocol = _otlp_setting(signal, "PROTOCOL") or "http/protobuf"
    module, name = _EXPORTERS[signal]
    try:
        return getattr(import_module(f"opentelemetry.exporter.otlp.proto.{_TRANSPORTS[protocol]}.{module}"), name)()
    except KeyError:
        problem = f"the OTLP protocol must be http/protobuf or grpc, not {protocol!r}"
    except ImportError:
        problem = "grpc needs `pip install opentelemetry-exporter-otlp-proto-grpc`"
    except ValueError as error:
        problem = f"an OTEL_EXPORTER_OTLP_ variable is wrong ({error})"
    log.warning("No %s are exported: %s.", signal.lower(), problem)
    return None


def _otlp_setting(signal: str, name: str) -> str:
    own, shared = (os.environ.get(f"OTEL_EXPORTER_OTLP_{one}", "").strip() for one in (f"{signal}_{name}", name))
    return own or shared
