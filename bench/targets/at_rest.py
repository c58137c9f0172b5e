"""Starting up, and doing nothing."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from bench.measure import families
from bench.stack import TAILRACE, dev_in, write_config
from bench.targets.trial import Row, Trial

_SETTLING_SECONDS = 15
"""Until then Postgres's own writers are awake, and the runner is not yet at rest."""


def start(trial: Trial) -> Iterator[Row]:
    # An installed package has its bytecode, which here the first of each command writes.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    commands = {
        "`import tailrace`": ([sys.executable, "-c", "import tailrace"], 150),
        "`from tailrace import Agent, tool`": (
            [sys.executable, "-c", "from tailrace import Agent, tool"],
            None,
        ),
        "`tailrace --help`": ([TAILRACE, "--help"], 250),
    }
    for name, (command, most) in commands.items():
        ms = statistics.median(_ms_of(command) for _ in range(trial.sized(9, least=3)))
        verdict = (f"{most} ms", ms <= most) if most else ()
        yield Row(f"{name}, with Python's own start", f"{ms:.0f} ms", *verdict)
    with TemporaryDirectory(prefix="tailrace-bench-") as scratch:
        write_config(Path(scratch), trial.model_url, "steps-4")
        seconds = []
        for _ in range(1 + trial.sized(3, least=1)):
            with dev_in(Path(scratch), trial.nats_server) as stack:
                seconds.append(stack.ready_after)
    again = statistics.median(seconds[1:])
    figure = f"{again:.1f} s; the first, {seconds[0]:.1f}"
    yield Row("`tailrace dev` ready, second start", figure, "3 s", again <= 3)


def _ms_of(command: list) -> float:
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return 1000 * (time.perf_counter() - began)


def idle(trial: Trial) -> Iterator[Row]:
    seconds = trial.sized(60, least=10)  # Postgres and nats-server have chores once a minute.
    with trial.stack("steps-4") as stack:
        time.sleep(_SETTLING_SECONDS)
        before = _seconds_run(stack.pid)
        time.sleep(seconds)
        share = (_seconds_run(stack.pid) - before) / seconds
    yield Row("Idle, with NATS and Postgres", f"{share:.2%} of a core", "under 1%", share < 0.01)


def _seconds_run(pid: int) -> float:
    """With threads and children that have ended. The usual counts are in hundredths of a second."""
    ran = 0.0
    for process in families([pid]):
        with suppress(OSError, psutil.NoSuchProcess):  # It has just ended.
            clock = ~process.pid << 3 | 2  # Linux's clock_getcpuclockid, which Python lacks.
            ran += time.clock_gettime(clock) + sum(process.cpu_times()[2:4])
    return ran
