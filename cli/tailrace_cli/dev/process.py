"""A child process that logs to a file, says there when it is ready, and dies with its parent."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tailrace.errors import Unavailable

_PR_SET_PDEATHSIG = 1
_QUOTED_LINES = 30


class Process:
    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        *,
        log: Path,
        stop_signal: signal.Signals = signal.SIGTERM,
        orphan_signal: signal.Signals = signal.SIGKILL,
        **options: Any,
    ) -> None:
        """Start `command`; `options` are those of `subprocess.Popen`.

        On Linux it gets `orphan_signal` when the calling *thread* ends, even by `kill -9`.
        """
        self.name = name
        self.log = log
        self._stop_signal = stop_signal
        self._reaped = False
        with log.open("ab") as output:
            self._log_start = self._log_seen = output.tell()
            try:
                self._child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    # Ctrl-C then reaches the parent alone, which stops its children in order.
                    start_new_session=True,
                    preexec_fn=_signal_when_orphaned(orphan_signal),
                    **options,
                )
            except OSError as error:
                raise Unavailable(f"Cannot start {name}: {error}") from error

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def exit_code(self) -> int | None:
        """None while it runs; minus the signal's number if one ended it."""
        return self._child.poll()

    def output(self) -> str:
        return self._read_log(self._log_start).decode(errors="replace")

    def new_lines(self) -> list[str]:
        """The whole lines that it has logged since the last call."""
        text, newline, _ = self._read_log(self._log_seen).rpartition(b"\n")
        self._log_seen += len(text + newline)
        return text.decode(errors="replace").split("\n") if newline else []

    def _read_log(self, start: int) -> bytes:
        try:
            with self.log.open("rb") as log:
                log.seek(start)
                return log.read()
        except FileNotFoundError:
            return b""

    def has_logged(self, text: str) -> bool:
        """Raise, quoting its log, if it has ended without doing so."""
        ended = self.exit_code is not None
        if text in self.output():
            return True
        if ended:
            raise self.failure("could not start")
        return False

    def wait_for(self, text: str, timeout: float = 120) -> None:
        deadline = time.monotonic() + timeout
        while not self.has_logged(text):
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready after {timeout:g} s")
            time.sleep(0.01)

    def wait(self, timeout: float | None = None) -> int:
        return self._child.wait(timeout)

    def failure(self, what: str) -> Unavailable:
        last_words = "\n".join(self.output().splitlines()[-_QUOTED_LINES:])
        return Unavailable(f"{self.name} {what}. From {self.log}:\n{last_words}")

    def signal(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def ask_to_stop(self) -> None:
        self.signal(self._stop_signal)
        self.signal(signal.SIGCONT)

    def stop(self, grace: float = 30) -> int:
        self.ask_to_stop()
        return self.kill(after=grace)

    def kill(self, after: float = 0) -> int:
        """Give it `after` seconds to end, then `kill -9` it and whatever it started."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self.wait(after)
        finally:
            # Once only: when the group is gone, its id may become another's.
            if not self._reaped:
                self._reaped = True
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
        return self.wait()


def _signal_when_orphaned(number: signal.Signals) -> Callable[[], None] | None:
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    parent = os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(number))
        if os.getppid() != parent:
            os._exit(1)

    return in_child
