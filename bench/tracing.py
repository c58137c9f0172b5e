"""What telemetry costs a run: `python -m bench --tracing`."""

import statistics
import threading
import timeit
from collections import Counter as Tally
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from bench.measure import Figures
from tailrace.telemetry import served
from tailrace.telemetry.metrics import Counter, Histogram
from tailrace.telemetry.place import at_the_door, in_call, in_run
from tailrace_schemas.checks import Check, Verdict

LAST_EXPORT_SECONDS = 1.5
"""Spans are sent every second, so a run's last ones cost CPU after its result."""


class Sink(ThreadingHTTPServer):
    """A collector that reads nothing until the end, so that what is measured is the sending."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Keeping)
        self.requests: list[bytes] = []

    @property
    def variables(self) -> dict[str, str]:
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}

    def require_whole(self, runs: int, steps: int) -> None:
        """Dropping spans would be cheap."""
        sent = Tally(
            span.name.split()[0]
            for request in self.requests
            for resource in ExportTraceServiceRequest.FromString(request).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        )
        traced = sent["invoke_agent"]  # With those of the warm-up.
        each = {"accept": 1, "chat": steps + 1, "reserve": steps + 1, "execute_tool": steps}
        if traced < runs or any(sent[name] < count * traced for name, count in each.items()):
            raise AssertionError(f"Spans of {runs} runs are missing: {dict(sent)}")


class _Keeping(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.server.requests.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def collector() -> Iterator[Sink]:
    with Sink() as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        yield sink
        sink.shutdown()


def idle_ms(steps: int) -> float:
    """What a run does for telemetry when there is no exporter, metrics included.

    It is timed alone, since two rounds of the whole benchmark differ by more than it takes.
    """
    counter, histogram = Counter("bench", ""), Histogram("bench_seconds", "")
    asked, answers = [Check("acme", "reference", "output", "")], [Verdict("allow")]

    def one_run() -> None:
        with at_the_door("acme", "run", ""), in_run("acme", "run", ""):
            pass
        for _ in range(steps + 1):
            with in_call(1, 0):
                pass
            for _ in range(3):  # A hold and two checks, none sharing a message.
                served.asked(None, asked)
                served.answered("guardrail", "check", 0, asked, answers)
                counter.add(("acme", "reference"))
                histogram.observe(("reference",), 0.1)

    return min(timeit.repeat(one_run, number=1000, repeat=5))


def report(off: Figures, on: Figures, added: list[float], steps: int) -> None:
    """`added` is what the exporter added in each round, against the same round without it."""
    idle, base = idle_ms(steps), off.cpu_ms_per_run
    print("\n| Exporter | Runs/s | CPU ms a run | Telemetry's cost in CPU | Target |")
    print("|---|---|---|---|---|")
    print(f"| none | {off.runs_per_s:.1f} | {base:.2f} | {idle / base:.1%} | under 2% |")
    cost = f"{statistics.median(added):.1%} (rounds: {min(added):.1%} to {max(added):.1%})"
    print(f"| OTLP | {on.runs_per_s:.1f} | {on.cpu_ms_per_run:.2f} | {cost} | under 25% |")
