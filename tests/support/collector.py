"""An OTLP/HTTP receiver, which reads requests with the protocol's own generated classes."""

import gzip
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    raw: object

    def __repr__(self):
        return f"<{self.service}: {self.name}>"


def value_of(value):
    held = getattr(value, kind := value.WhichOneof("value"))
    return [value_of(each) for each in held.values] if kind == "array_value" else held


def as_dict(pairs):
    found = {pair.key: value_of(pair.value) for pair in pairs}
    assert len(found) == len(pairs), "an attribute is repeated"
    return found


def spans_in(body):
    return [
        Span(
            as_dict(resource.resource.attributes)["service.name"],
            span.name,
            *(each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id)),
            as_dict(span.attributes),
            span,
        )
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


class _Receiving(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.requests.append((self.headers, body))  # First, as tests wait for the spans.
        self.server.spans += spans_in(body)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Receiving)
        self.spans, self.requests = [], []
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace == trace_id]

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def parent_of(self, span):
        found = [other for other in self.trace(span.trace) if other.id == span.parent]
        assert len(found) == 1, (span.name, found)  # It ends later, so it may be on its way.
        return found[0]

    def root_of(self, trace_id, name="invoke_agent"):
        """The one span from which all the trace's others descend.

        Processes export in any order, so only its name tells it from the first span to arrive.
        """
        spans = self.trace(trace_id)
        ids = {span.id for span in spans}
        assert len(ids) == len(spans), "a span was sent twice"
        roots = [span for span in spans if span.parent not in ids]
        assert len(roots) == 1 and roots[0].name.startswith(name), roots
        return roots[0]
