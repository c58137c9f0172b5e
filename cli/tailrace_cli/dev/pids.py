"""The record of running processes, and the ending of any that outlived their `tailrace dev`."""

import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from tailrace_cli.dev.state import write_json

_SUPERVISOR = "dev"
_SERVERS = ("nats", "postgres")
_GRACE_SECONDS = 10


class Recorded(msgspec.Struct):
    pid: int
    started: float
    """Tells the process from a later one that was given the same id."""

    def running(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - self.started) < 1
            if same and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def record_pids(path: Path, children: Mapping[str, int]) -> None:
    recorded = {}
    for name, pid in {_SUPERVISOR: os.getpid(), **children}.items():
        with suppress(psutil.NoSuchProcess):
            recorded[name] = Recorded(pid, psutil.Process(pid).create_time())
    write_json(path, recorded)


def end_leftovers(path: Path) -> None:
    try:
        recorded = msgspec.json.decode(path.read_bytes(), type=dict[str, Recorded])
    except (FileNotFoundError, msgspec.DecodeError):
        return
    if (supervisor := recorded.get(_SUPERVISOR)) and supervisor.running():
        return  # This folder is a copy, and the processes belong to the original.
    for name, leftover in recorded.items():
        _end(leftover, signal.SIGINT if name in _SERVERS else signal.SIGKILL)
        _end(leftover, signal.SIGKILL)


def _end(leftover: Recorded, number: signal.Signals) -> None:
    if process := leftover.running():
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    deadline = time.monotonic() + _GRACE_SECONDS
    while leftover.running() and time.monotonic() < deadline:
        time.sleep(0.01)
