"""Timing runs, the way that the peers' script times theirs."""

import asyncio
import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from bench.doors import Run


@dataclass
class Figures:
    runs_per_s: float
    cpu_ms_per_run: float
    p50_ms: float


def cpu_seconds(servers: Sequence[int]) -> float:
    """Of this process, which sends the tasks, and of the servers with all their children."""
    own = time.process_time() + sum(os.times()[2:4])  # With the commands that it has run.
    return own + sum(sum(each.cpu_times()[:4]) for each in families(servers))


def families(pids: Sequence[int]) -> list[psutil.Process]:
    roots = [psutil.Process(pid) for pid in pids]
    return [*roots, *(child for root in roots for child in root.children(recursive=True))]


async def measure(
    run: Run,
    expected: str,
    *,
    runs: int,
    concurrency: int,
    servers: Sequence[int] = (),
    lingering: float = 0,
) -> Figures:
    """The CPU is counted for `lingering` seconds more, for work that follows a result."""
    slots = asyncio.Semaphore(concurrency)

    async def timed() -> float:
        async with slots:
            began = time.perf_counter()
            if (answer := await run()) != expected:
                raise AssertionError(f"Expected {expected!r}, got {answer!r}")
            return time.perf_counter() - began

    await asyncio.gather(*(timed() for _ in range(min(runs, concurrency + 2))))
    await asyncio.sleep(lingering)
    cpu, began = cpu_seconds(servers), time.perf_counter()
    latencies = await asyncio.gather(*(timed() for _ in range(runs)))
    wall = time.perf_counter() - began
    await asyncio.sleep(lingering)
    cpu = cpu_seconds(servers) - cpu
    return Figures(runs / wall, 1000 * cpu / runs, 1000 * statistics.median(latencies))
