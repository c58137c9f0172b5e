"""The operations port: /metrics, /healthz and /readyz.

Threads answer, so that they can tell an event loop that is busy from one that is frozen.
"""

import asyncio
import socket
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from tailrace.errors import ConfigError, Unavailable
from tailrace.telemetry.health import PROBE_SECONDS, Health
from tailrace.telemetry.metrics import ALL, Gauge

_TEXT = "text/plain; version=0.0.4; charset=utf-8"


@contextmanager
def operations_port(host: str, port: int, health: Health) -> Iterator[str]:
    """Yields its URL. With port 0 the system chooses a free one."""
    try:
        server = _Server(host, port, health)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"The operations port cannot listen on {host}:{port}: {error}. "
            "Change --ops-host or --ops-port."
        ) from None
    threading.Thread(target=server.keep_answering, name="operations", daemon=True).start()
    with server:
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
        finally:
            with suppress(OSError):
                server.socket.shutdown(socket.SHUT_RDWR)  # Ends the wait in `accept`.


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, health: Health) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.health = health
        super().__init__((host, port), _Handler)

    def keep_answering(self) -> None:
        """In place of `serve_forever`, which polls, and would hold up every exit."""
        while self.socket.fileno() != -1:
            with suppress(OSError):
                self.process_request(*self.get_request())

    def on_loop[T](self, work: Coroutine[Any, Any, T]) -> T:
        answer = asyncio.run_coroutine_threadsafe(work, self.health.loop)
        try:
            return answer.result(PROBE_SECONDS + 0.5)
        finally:
            answer.cancel()

    def metrics(self) -> bytes:
        from tailrace.telemetry.exposition import exposition

        gauges = {}
        for gauge in [each for each in ALL if isinstance(each, Gauge)]:
            with suppress(TimeoutError, Unavailable):  # Absent is truer than stale, or than zero.
                gauges[gauge] = self.on_loop(gauge.read())
        return exposition(gauges)

    def problems(self) -> list[str]:
        try:
            return self.on_loop(self.health.problems())
        except TimeoutError:
            return ["the event loop is blocked"]


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                self._answer(200, self.server.metrics())
            case "/healthz":
                self._judge([] if self.server.health.is_alive() else ["the event loop is frozen"])
            case "/readyz":
                self._judge(self.server.problems())
            case _:
                self._answer(404, b"There are /metrics, /healthz and /readyz.\n")

    def _judge(self, problems: list[str]) -> None:
        self._answer(503 if problems else 200, "\n".join([*(problems or ["ok"]), ""]).encode())

    def _answer(self, status: int, body: bytes) -> None:
        with suppress(ConnectionError):  # A prober that has given up.
            self.send_response(status)
            self.send_header("Content-Type", _TEXT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """A probe every few seconds is not news."""
