"""Starts processes in stages, restarts any that die, and stops them in the reverse order."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

from tailrace_cli.dev.pids import record_pids
from tailrace_cli.dev.process import Process

_START_SECONDS = 120
_LONGEST_PAUSE = 10.0
_STEADY_SECONDS = 5
_CALM_SECONDS = 0.5
"""How late a log's line may be shown. A death, an edit and a signal are seen at once."""


class Interrupted(Exception):
    """A signal asked the supervisor to stop."""


@dataclass(frozen=True, slots=True)
class Job:
    name: str
    launch: Callable[[], Process]
    ready_line: str | None
    """None for a job that is meant to finish."""
    stop_seconds: float = 30
    is_server: bool = False
    """A server's log is not shown, and an impatient user cannot cut its shutdown short."""
    reloads: bool = False
    """It holds the user's code, and two of it can run side by side."""


class _Child:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.pause = 0.0
        self.successor: Process | None = None
        self.leaving: dict[Process, float] = {}
        """Those that were replaced and still drain, with when their time is up."""
        self.launch()

    def launch(self) -> None:
        self.process = self.job.launch()
        self.launched_at = time.monotonic()
        self.restart_at: float | None = None

    def is_ready(self) -> bool:
        if self.job.ready_line is not None:
            return self.process.has_logged(self.job.ready_line)
        if self.process.exit_code not in (None, 0):
            raise self.process.failure("failed")
        return self.process.exit_code == 0

    def relay(self) -> None:
        if not self.job.is_server:
            for line in self.process.new_lines():
                say(f"{self.job.name} | {line}")

    def begin_reload(self) -> None:
        """The process goes on working until its successor is ready, which may be never."""
        self.dismiss_successor()
        self.successor = self.job.launch()

    def dismiss_successor(self) -> None:
        if self.successor is not None:
            self._dismiss(self.successor)
            self.successor = None

    def advance_reload(self) -> bool:
        """Whether a process came or went."""
        now = time.monotonic()
        gone = [p for p, due in self.leaving.items() if p.exit_code is not None or due < now]
        for process in gone:
            process.kill()
            del self.leaving[process]
        if (new := self.successor) is None:
            return bool(gone)
        if new.exit_code is not None:
            new.kill()
            self.relay()  # They share a log.
            kept = "the code from before goes on running"
            outcome = kept if self.process.exit_code is None else "it is not running"
            say(f"{self.job.name} could not reload; {outcome}.")
        elif self.job.ready_line and self.job.ready_line in new.output():
            new.new_lines()
            self.relay()
            self._dismiss(self.process)
            self.process, self.launched_at, self.restart_at = new, now, None
            say(f"{self.job.name} has reloaded.")
        else:
            return bool(gone)
        self.successor = None
        return True

    def _dismiss(self, process: Process) -> None:
        process.ask_to_stop()
        self.leaving[process] = time.monotonic() + self.job.stop_seconds

    def is_settled(self) -> bool:
        return self.successor is None and not self.leaving and self.restart_at is None

    def processes(self) -> dict[str, Process]:
        others = filter(None, [self.successor, *self.leaving])
        return {self.job.name: self.process} | {f"{p.name} {p.pid}": p for p in others}

    def plan_restart(self) -> None:
        """At once, unless it keeps dying."""
        code = self.process.kill()
        now = time.monotonic()
        if now - self.launched_at > _STEADY_SECONDS:
            self.pause = 0.0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        say(f"{self.job.name} {how}; starting it again. Its log is {self.process.log}")
        self.restart_at = now + self.pause
        self.pause = min(max(2 * self.pause, 0.25), _LONGEST_PAUSE)


class Supervisor:
    def __init__(self, pids: Path) -> None:
        self._pids = pids
        self._stages: list[list[_Child]] = []
        self._signals = 0
        self._edited = threading.Event()
        self._nudges: SimpleQueue[None] = SimpleQueue()  # Unlike an Event, safe in a handler.

    def __enter__(self) -> Self:
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGCHLD, lambda *_: self._nudges.put(None))
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under `nohup`.
            signal.signal(signal.SIGHUP, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for stage in reversed(self._stages):
            self._stop(stage)
        self._pids.unlink(missing_ok=True)

    def start(self, jobs: Sequence[Job]) -> None:
        """Start these side by side, and return when all are ready."""
        stage: list[_Child] = []
        self._stages.append(stage)
        for job in jobs:
            stage.append(_Child(job))
            self._record()
        deadline = time.monotonic() + _START_SECONDS
        while starting := [child for child in stage if not child.is_ready()]:
            if time.monotonic() > deadline:
                raise starting[0].process.failure(f"was not ready after {_START_SECONDS} s")
            self._sleep(0.01)
        for child in stage:
            child.relay()
        stage[:] = [child for child in stage if child.job.ready_line is not None]
        self._record()

    def reload(self) -> None:
        """Have `watch` replace the jobs that reload. Any thread may call it."""
        self._edited.set()
        self._nudges.put(None)

    def watch(self) -> None:
        """Keep everything running, until a signal raises Interrupted."""
        while True:
            is_calm = all(child.is_settled() for child in self._children())
            self._sleep(_CALM_SECONDS if is_calm else 0.1)
            if self._edited.is_set():
                self._edited.clear()
                for child in self._children():
                    if child.job.reloads:
                        child.begin_reload()
                self._record()
            for child in self._children():
                if child.advance_reload():
                    self._record()
                ended = child.process.exit_code is not None
                child.relay()
                if child.successor is not None:
                    continue  # It takes the place of one that has died, too.
                if ended and child.restart_at is None:
                    child.plan_restart()
                if child.restart_at is not None and child.restart_at <= time.monotonic():
                    child.launch()
                    self._record()

    def _stop(self, stage: list[_Child]) -> None:
        began = time.monotonic()
        for child in stage:
            child.dismiss_successor()
            child.process.ask_to_stop()
        for child in stage:
            deadline = began + child.job.stop_seconds
            for process in child.processes().values():
                while process.exit_code is None and time.monotonic() < deadline:
                    if self._signals > 1 and not child.job.is_server:
                        break
                    time.sleep(0.01)
                process.kill()
            if self._signals:  # Otherwise a start has failed, and its error quotes the log.
                child.relay()

    def _children(self) -> list[_Child]:
        return [child for stage in self._stages for child in stage]

    def _record(self) -> None:
        named = (each for child in self._children() for each in child.processes().items())
        record_pids(self._pids, {name: process.pid for name, process in named})

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        self._nudges.put(None)

    def _sleep(self, seconds: float) -> None:
        with suppress(Empty):
            self._nudges.get(timeout=seconds)
        if self._signals:
            raise Interrupted


def say(line: str) -> None:
    with suppress(OSError):  # A closed terminal must not get in the way of stopping.
        print(line, file=sys.stderr, flush=True)
