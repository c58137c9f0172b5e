"""What telemetry costs a run: `python -m bench --tracing`."""

import threading
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from bench.measure import Figures
from tailrace.telemetry import served
from tailrace.telemetry.metrics import Counter, Histogram
from tailrace.telemetry.place import at_the_door, in_call, in_run
from tailrace_schemas.checks import Check, Verdict


class Sink(ThreadingHTTPServer):
    """A collector that only counts, so that what is measured is the sending."""

    received = 0

    @property
    def variables(self) -> dict[str, str]:
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}


class _Discarding(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.server.received += len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def collector() -> Iterator[Sink]:
    with Sink(("127.0.0.1", 0), _Discarding) as sink:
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
                served.answered("guardrail", "check", None, 0, asked, answers)
                counter.add(("acme", "reference"))
                histogram.observe(("reference",), 0.1)

    return min(timeit.repeat(one_run, number=1000, repeat=5))


def report(off: Figures, on: Figures, steps: int, sink: Sink) -> None:
    assert sink.received, "No span was exported."
    idle, base = idle_ms(steps), off.cpu_ms_per_run
    print("\n| Exporter | Runs/s | CPU ms a run | Telemetry's cost in CPU | Target |")
    print("|---|---|---|---|---|")
    print(f"| none | {off.runs_per_s:.1f} | {base:.2f} | {idle / base:.1%} | under 2% |")
    added = on.cpu_ms_per_run / base - 1
    print(f"| OTLP | {on.runs_per_s:.1f} | {on.cpu_ms_per_run:.2f} | {added:.1%} | under 25% |")
