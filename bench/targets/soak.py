"""Load that goes on, with runs leaving as fast as they come."""

import asyncio
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import asyncpg
import psutil
import uvloop

from bench import doors
from bench.measure import families
from bench.stack import Stack
from bench.targets.trial import Row, Trial

_PARTS = 10
_EARLY, _LATE = slice(1, 4), slice(7, 10)
_ONCE_FULL = slice(4, 7)
"""NATS keeps every result, and its id, for ten minutes whatever the retention."""
_DRIFT = 0.1
_PROCESSES = "runner-default", "services", "memory", "postgres", "nats"
_RATE, _NATS = "runs/s", "MiB of nats"
_GAUGE = "µs of the stand-in model's CPU a run"
"""Its work never changes, so this tells a slower machine from a slower Tailrace."""


def soak(trial: Trial) -> Iterator[Row]:
    """The first tenth is a warm-up. The next three are compared with the last three.

    NATS indexes each retained run in memory, so a steady state needs runs to leave as they come.
    They are kept for half of the warm-up, and removing them is part of the load.
    """
    seconds = trial.soak_seconds / _PARTS
    retention = f"[storage]\nretention_days = {seconds / 2 / 86_400:.9f}\n"
    with trial.stack("steps-4", more_config=retention) as stack:
        parts = uvloop.run(_parts(stack, seconds, _model_process(trial)))
    for key in parts[0]:
        spans = _ONCE_FULL if key == _NATS else _EARLY, _LATE
        early, late = (statistics.median(part[key] for part in parts[span]) for span in spans)
        worse = (early - late if key == _RATE else late - early) / early
        verdict = () if key == _GAUGE else (f"at most {_DRIFT:.0%} worse", worse <= _DRIFT)
        name = f"{trial.soak_seconds / 60:g} minutes of load: {key}"
        yield Row(name, f"{early:.0f}, then {late:.0f}", *verdict)


async def _parts(stack: Stack, seconds: float, model: psutil.Process) -> list[dict[str, float]]:
    async def client(run: doors.Run) -> None:
        nonlocal done
        while len(parts) < _PARTS:
            if (answer := await run()) != "done after 4":
                raise AssertionError(f"Unexpected answer: {answer!r}")
            done += 1

    done, parts = 0, []
    async with (
        doors.over_nats(stack, "reference") as run,
        asyncpg.create_pool(stack.settings().postgres_url.get_secret_value(), min_size=1) as db,
        asyncio.TaskGroup() as clients,
    ):
        for _ in range(64):
            clients.create_task(client(run))
        while len(parts) < _PARTS:
            done, began, used = 0, time.monotonic(), sum(model.cpu_times()[:2])
            await asyncio.sleep(seconds)
            part = {
                _RATE: done / (time.monotonic() - began),
                _GAUGE: 1e6 * (sum(model.cpu_times()[:2]) - used) / done,
                "runs retained": await db.fetchval("SELECT count(*) FROM gateway.runs"),
            }
            for name in _PROCESSES:
                part[f"MiB of {name}"] = _own_bytes(stack.process(name).pid) / 2**20
            parts.append(part)
            print(", ".join(f"{value:.0f} {key}" for key, value in part.items()), file=sys.stderr)
    return parts


def _own_bytes(pid: int) -> int:
    """With its children's. Mapped files and Postgres's shared buffers, which are fixed, are out."""
    total = 0
    for process in families([pid]):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def _model_process(trial: Trial) -> psutil.Process:
    script = str(trial.scripts / "model_server.py")
    return next(child for child in psutil.Process().children() if script in child.cmdline())
