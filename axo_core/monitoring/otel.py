"""Sets up OpenTelemetry for a program that has not, from the standard OTEL_* variables."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from axo_core.extras import MissingExtraError, install_command, require_extra
from axo_core.monitoring.text import WarnOnce

EXIT_SECONDS = 3.0  # the most that the process's exit waits for a collector
_EXPORTERS = ("otlp", "console", "none")
_PROTOCOLS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}  # each with its exporter's entry point
# The exporters log every retry and the processors every dropped span. One warning says it all.
_NOISY = ("opentelemetry.exporter", "opentelemetry.sdk._shared_internal")


def configure_from_environment() -> None:
    """Install a tracer provider and a meter provider, unless the program has a tracer provider already.

    Both export from threads of their own, so a collector that is dead or slow costs one warning and no training time.
    """
    require_extra("opentelemetry.sdk", "tracing", "tracing")
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return
    span_exporters, metric_exporters = _exporters("TRACES"), _exporters("METRICS")
    resource = Resource.create()
    if str(resource.attributes.get("service.name")).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "axo"}))

    tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in span_exporters:
        tracers.add_span_processor(BatchSpanProcessor(exporter))
    readers = [PeriodicExportingMetricReader(exporter) for exporter in metric_exporters]
    meters = MeterProvider(readers, resource=resource, shutdown_on_exit=False)
    trace.set_tracer_provider(tracers)
    metrics.set_meter_provider(meters)

    warn = WarnOnce()
    for name in _NOISY:
        logging.getLogger(name).addHandler(_FirstFailure(warn))
        logging.getLogger(name).propagate = False
    _shut_down_at_exit([tracers.shutdown, meters.shutdown], warn)


def _exporters(signal: str) -> list[Any]:
    """The exporters that the environment asks for. `signal` is TRACES or METRICS."""
    variable = f"OTEL_{signal}_EXPORTER"
    names = [name.strip().lower() for name in (os.environ.get(variable, "").strip() or "otlp").split(",")]
    for name in names:
        if name not in _EXPORTERS:
            raise ValueError(f"{variable} names {name!r}. Choose from {', '.join(_EXPORTERS)}.")
    installed = entry_points(group=f"opentelemetry_{signal.lower()}_exporter")
    chosen = [_otlp_exporter(signal, installed.names) if name == "otlp" else name for name in {*names} - {"none"}]
    return [installed[name].load()() for name in sorted(chosen)]


def _otlp_exporter(signal: str, installed: set[str]) -> str:
    variables = (f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    variable = next((name for name in variables if os.environ.get(name, "").strip()), variables[-1])
    protocol = os.environ.get(variable, "").strip().lower() or "http/protobuf"
    if protocol not in _PROTOCOLS:
        raise ValueError(f"{variable} is {protocol!r}. Choose {' or '.join(_PROTOCOLS)}.")
    name = _PROTOCOLS[protocol]
    if name not in installed:
        raise MissingExtraError(
            f"Exporting over {protocol} ({variable}) needs a package that is not installed. "
            f"Run: {install_command('opentelemetry-exporter-' + name.replace('_', '-'))}"
        )
    return name


class _FirstFailure(logging.Handler):
    def __init__(self, warn: WarnOnce) -> None:
        super().__init__(logging.WARNING)
        self._warn = warn

    def emit(self, record: logging.LogRecord) -> None:
        self._warn(
            "The OpenTelemetry collector did not take an export, so traces or metrics may be missing. Training goes "
            f"on. Check OTEL_EXPORTER_OTLP_ENDPOINT. The exporter says: {record.getMessage()}"
        )


def _shut_down_at_exit(shutdowns: list[Callable[[], object]], warn: WarnOnce) -> None:
    """Export what is left at exit, but not for the SDK's own half minute."""
    exiting = threading.Event()

    def at_exit(shutdown: Callable[[], object]) -> None:
        exiting.wait()
        shutdown()

    def wait() -> None:
        exiting.set()
        deadline = time.monotonic() + EXIT_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads):
            warn("The OpenTelemetry collector does not answer, so the last traces or metrics may be missing.")

    # Started now, because Python starts no thread once it is exiting.
    threads = [threading.Thread(target=at_exit, args=(each,), name="axo-otel-exit", daemon=True) for each in shutdowns]
    for thread in threads:
        thread.start()
    atexit.register(wait)
