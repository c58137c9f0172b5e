"""Traces, metrics and health. Nothing of OpenTelemetry is imported unless an exporter is named."""

import os
import threading
from typing import TYPE_CHECKING

from tailrace.errors import ConfigError

if TYPE_CHECKING:
    from tailrace.telemetry.tracer import Tracing

tracing: "Tracing | None" = None
"""The process's one exporter, once `start` has found that there is to be one."""

_starting = threading.Lock()
_has_looked = False


def start(service: str = "") -> "Tracing | None":
    """Obey the OTEL_* variables, the first time. `service` is empty in library mode."""
    global tracing, _has_looked
    if not _has_looked:
        with _starting:
            if not _has_looked and is_wanted():
                from tailrace.telemetry.tracer import Tracing

                tracing = Tracing(service)
            _has_looked = True
    return tracing


def flush() -> None:
    """Send the spans that are waiting. A process that exits normally does so by itself."""
    if tracing is not None:
        tracing.flush()


def is_wanted() -> bool:
    exporter = _variable("OTEL_TRACES_EXPORTER")
    if _variable("OTEL_SDK_DISABLED") == "true" or exporter == "none":
        return False
    if exporter not in ("", "otlp"):
        raise ConfigError(f"OTEL_TRACES_EXPORTER is {exporter!r}; Tailrace takes otlp or none.")
    if not (exporter or _otlp_variable("ENDPOINT")):
        return False
    if (protocol := _otlp_variable("PROTOCOL")) not in ("", "http/protobuf"):
        raise ConfigError(
            f"The OTLP protocol is {protocol!r}, and Tailrace sends only http/protobuf. Set "
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf, and name the collector's HTTP "
            "port (usually 4318) in OTEL_EXPORTER_OTLP_TRACES_ENDPOINT."
        )
    return True


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")
