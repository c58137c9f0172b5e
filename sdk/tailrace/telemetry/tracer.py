"""OpenTelemetry's SDK and exporter, set up from the OTEL_* variables."""

import atexit
import os
from contextlib import AbstractContextManager
from contextvars import Token
from functools import lru_cache
from typing import Any

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags

from tailrace.errors import ConfigError
from tailrace.telemetry.outbox import Outbox
from tailrace.telemetry.place import Place
from tailrace.telemetry.redaction import RedactingExporter
from tailrace_schemas.trace import callers_span

_FLAGS = TraceFlags(TraceFlags.DEFAULT), TraceFlags(TraceFlags.SAMPLED)


class Tracing:
    def __init__(self, service: str) -> None:
        self._resource = dict(Resource.create().attributes)
        given = str(self._resource[SERVICE_NAME])
        self._name = "tailrace" if given.startswith("unknown_service") else given
        self._is_library = not service
        delay = _delay_ms()

        # For the spans that the agents' own code makes.
        self._provider = TracerProvider(resource=Resource(self._resource_of(service)))
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            exporter = RedactingExporter(OTLPSpanExporter())
            self._provider.add_span_processor(BatchSpanProcessor(exporter, None, delay))
            trace.set_tracer_provider(self._provider)

        # The exporter has no public way to send bytes that are already encoded.
        self._client = OTLPSpanExporter()._client
        self._outbox = Outbox(self._send, self._resource_of, delay / 1000)
        self.add = self._outbox.add
        self.samples = lru_cache(maxsize=4096)(self._samples)
        atexit.register(self._outbox.flush)
        os.register_at_fork(after_in_child=self._outbox.restart)

    def flush(self) -> None:
        self._outbox.flush()
        self._provider.force_flush()

    def current(self, place: Place, span: bytes) -> AbstractContextManager[None]:
        """Make it the parent of spans that are started with OpenTelemetry's API."""
        ids = int(place.trace_id, 16), int.from_bytes(span)
        return _Attached(_context_of(SpanContext(*ids, False, _FLAGS[bool(place.span)])))

    @staticmethod
    def surrounding() -> str | None:
        """The traceparent of the span that the caller is in."""
        span = trace.get_current_span().get_span_context()
        ids = f"{span.trace_id:032x}-{span.span_id:016x}"
        return f"00-{ids}-{span.trace_flags:02x}" if span.is_valid else None

    def _samples(self, traceparent: str) -> bool:
        """The standard samplers decide by the trace's id and flags, so all processes agree."""
        trace_id, parent = int(traceparent[3:35], 16), context.Context()
        if caller := callers_span(traceparent):
            flags = _FLAGS[int(traceparent[53:55], 16) & 1]
            parent = _context_of(SpanContext(trace_id, int(caller, 16), True, flags))
        decision = self._provider.sampler.should_sample(parent, trace_id, "").decision
        return decision is Decision.RECORD_AND_SAMPLE

    def _resource_of(self, service: str) -> dict[str, Any]:
        name = self._name if self._is_library else f"{self._name}-{service}"
        return self._resource | {SERVICE_NAME: name}

    def _send(self, request: bytes) -> bool:
        # Or an instrumented HTTP library would make a span of every export.
        with _Attached(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True)):
            return self._client.export(request).success


class _Attached:
    __slots__ = ("_context", "_token")
    _token: Token[context.Context]

    def __init__(self, attached: context.Context) -> None:
        self._context = attached

    def __enter__(self) -> None:
        self._token = context.attach(self._context)

    def __exit__(self, *_: object) -> None:
        context.detach(self._token)


def _context_of(span: SpanContext) -> context.Context:
    return trace.set_span_in_context(NonRecordingSpan(span))


def _delay_ms() -> int:
    given = os.environ.get("OTEL_BSP_SCHEDULE_DELAY") or "1000"
    if not (given.isdecimal() and int(given)):
        raise ConfigError(f"OTEL_BSP_SCHEDULE_DELAY is {given!r}, not milliseconds above 0.")
    return int(given)
