"""Spans on their way out. A thread sends them, so a slow collector slows no run."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable

from tailrace.telemetry import wire
from tailrace.telemetry.metrics import Counter

MOST_WAITING_BYTES = 32 << 20
_BATCH_BYTES = 1 << 20

SPANS = Counter("tailrace_spans", "Tailrace's own spans, by what became of them.", "outcome")


class Outbox:
    def __init__(
        self,
        send: Callable[[bytes], bool],
        resource_of: Callable[[str], dict[str, wire.Value]],
        delay: float,
    ) -> None:
        self._send = send
        self._resource_of = resource_of
        self._delay = delay
        self.restart()

    def restart(self) -> None:
        """Also after a fork, which copies what is waiting but not the thread."""
        self._waiting: deque[tuple[str, bytes]] = deque()
        self._bytes_in = self._bytes_out = 0  # Apart, so that the two threads need no lock.
        self._sending = threading.Lock()
        self._hurry = threading.Event()
        threading.Thread(target=self._keep_sending, name="tailrace-spans", daemon=True).start()

    def add(self, service: str, span: bytes) -> None:
        waiting = self._bytes_in - self._bytes_out
        if waiting > MOST_WAITING_BYTES:
            SPANS.add(("dropped",))
            return
        self._bytes_in += len(span)
        self._waiting.append((service, span))
        if waiting > _BATCH_BYTES and not self._hurry.is_set():
            self._hurry.set()

    def flush(self) -> None:
        """Stops at the first failure, so that a dead collector delays an exit by one timeout."""
        with self._sending:
            batches = 1 + (self._bytes_in - self._bytes_out) // _BATCH_BYTES
            for _ in range(batches):
                if not (self._waiting and self._send_batch()):
                    return

    def _keep_sending(self) -> None:
        while True:
            self._hurry.wait(self._delay)
            self._hurry.clear()
            self.flush()

    def _send_batch(self) -> bool:
        by_service: defaultdict[str, list[bytes]] = defaultdict(list)
        size = 0
        while self._waiting and size < _BATCH_BYTES:
            service, span = self._waiting.popleft()
            by_service[service].append(span)
            size += len(span)
        self._bytes_out += size
        parts = [wire.resource_spans(self._resource_of(s), each) for s, each in by_service.items()]
        sent = self._send(b"".join(parts))
        SPANS.add(("sent" if sent else "failed",), sum(map(len, by_service.values())))
        return sent
