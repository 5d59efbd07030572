"""Sets up the proxy's own OpenTelemetry providers: for /metrics, and for wherever the standard OTEL_* variables say."""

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

_FLUSH_SECONDS = 2
_SHARE_SECONDS = 2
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
        attributes = {SERVICE_NAME: "agentspec"}
        if worker:
            attributes["worker"] = str(worker.number)
        resource = Resource.create(attributes).merge(OTELResourceDetector().detect())
        self._registry = CollectorRegistry()
        self._worker = worker
        self._sharing = threading.Lock()
        readers: list[MetricReader] = [
            PrometheusMetricReader(
                True, scope_info_enabled=False, registry=self._registry, resource_attribute_filter="worker".__eq__
            )
        ]
        exporter = _exporter("METRICS")
        if exporter:
            readers.append(PeriodicExportingMetricReader(exporter))
        self.meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        self.tracers: TracerProvider = NoOpTracerProvider()
        self._shutdowns: list[Any] = [self.meters.shutdown]
        exporter = _exporter("TRACES")
        if exporter:
            from opentelemetry.sdk import trace  # slow to import
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            tracers = trace.TracerProvider(resource=resource, shutdown_on_exit=False)
            self.tracers = tracers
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
        """Write this worker's latest metrics to the folder that the other workers read."""
        with self._sharing, suppress(OSError):
            part = worker.folder / f"{worker.number}.part"
            part.write_bytes(generate_latest(self._registry))
            part.replace(part.with_suffix(".txt"))

    def close(self) -> None:
        """Send what is left, without waiting long for a collector that is down."""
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
                first = families.setdefault(family.name, family)
                if first is not family:
                    first.samples += family.samples
        return families.values()


class ExportErrorLogFilter(logging.Filter):
    """Lets through one of OpenTelemetry's complaints a minute: it makes several for each batch that it cannot send."""

    _quiet_until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry."):
            return True
        due = time.monotonic() >= self._quiet_until
        if due:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
        return due


def _exporter(signal: str) -> Any:
    """Return the OTLP exporter that the environment asks for, or None.

    A wrong variable is only logged, and is no reason not to serve: it is often set for a whole cluster.
    """
    listed = os.environ.get(f"OTEL_{signal}_EXPORTER", "").lower().split(",")
    wanted = [entry.strip() for entry in listed if entry.strip()]
    unknown = set(wanted) - {"otlp", "none", "prometheus"}
    if unknown:
        log.warning("OTEL_%s_EXPORTER names %r, and agentspec has only otlp.", signal, min(unknown))
    if wanted and "otlp" not in wanted:
        return None
    if not wanted and not _otlp_setting(signal, "ENDPOINT"):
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
    """Return an OTLP variable: the signal's own, or else the one that all signals share."""
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}", "").strip()
    shared = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()
    return own or shared
