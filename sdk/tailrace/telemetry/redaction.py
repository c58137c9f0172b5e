"""Redacting the spans that other code makes with OpenTelemetry's SDK."""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, Status

from tailrace.logs import redacted

_SHORTEST_IDENTIFIER = 10**8
_WITHHELD = "[REDACTED:labelled]"


class RedactingExporter(SpanExporter):
    """Hands `exporter` copies of spans, without secrets and personal identifiers."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._exporter.export([_span(span) for span in spans])

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._exporter.force_flush(timeout_millis)

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _span(span: ReadableSpan) -> ReadableSpan:
    said, scope = span.status.description, span.instrumentation_scope
    return ReadableSpan(
        redacted(str(span.name)),
        span.context,
        span.parent,
        span.resource,
        _attributes(span.attributes),
        [Event(redacted(str(e.name)), _attributes(e.attributes), e.timestamp) for e in span.events],
        [Link(link.context, _attributes(link.attributes)) for link in span.links],
        span.kind,
        status=Status(span.status.status_code, said and redacted(said)),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=scope
        and InstrumentationScope(
            redacted(scope.name), scope.version, scope.schema_url, _attributes(scope.attributes)
        ),
    )


def _attributes(given: Mapping[str, Any] | None) -> dict[str, Any]:
    return {redacted(key): _value(key, value) for key, value in (given or {}).items()}


def _value(key: str, value: Any) -> Any:
    match value:
        case str():
            return _text(key, value)
        case bytes():
            text = value.decode(errors="replace")
        case int() | float() if abs(value) >= _SHORTEST_IDENTIFIER:  # A card number, perhaps.
            text = f"{value:.0f}" if isinstance(value, float) else str(value)
        case Mapping():
            return _attributes(value)
        case Sequence():
            return [_value(key, each) for each in value]
        case _:
            return value
    return value if (clean := _text(key, text)) == text else clean


def _text(key: str, text: str) -> str:
    """With its key too, since only that shows a password to be one."""
    clean, label = redacted(text), f"{redacted(key)}: "
    labelled = redacted(label + clean)
    return labelled.removeprefix(label) if labelled.startswith(label) else _WITHHELD
