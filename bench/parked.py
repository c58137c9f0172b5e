"""What runs that wait for a person cost their runner and its queue, and how soon one wakes."""

import argparse
import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass

import asyncpg
import msgspec
import nats
import psutil
import uvloop

from bench.doors import task_event
from bench.stack import Stack, dev_stack
from tailrace import Client
from tailrace.bus.connection import Bus
from tailrace.config import Settings
from tailrace_schemas import subjects

_POOL = "default"
_PUBLISHERS = 64
_MOST_AHEAD = 4000
_WARM_UP = 2000
_PATIENCE_SECONDS = 60
_MOST_GROWTH_MIB = 16
_MOST_WAKE_MS = 100


@dataclass
class Figures:
    parked: int
    per_second: float
    warm: int
    runner_mib: tuple[float, float]
    """After the first `warm` runs, which fill its caches and its slots; and after all."""
    queued: int
    wake_ms: list[float]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.parked", description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000, help="to park")
    parser.add_argument("--wakes", type=int, default=100, help="to time, one after another")
    parser.add_argument("--nats-server", help="a binary; else the installed one")
    args = parser.parse_args()
    if not 2 <= args.wakes <= args.runs:
        parser.error("--wakes is from 2 to --runs")
    return args


async def park(stack: Stack, db: asyncpg.Connection, total: int) -> None:
    """Send tasks, a little ahead of the runner, until so many are parked."""
    connection = await nats.connect(stack.tenants["acme"]["nats_url"])
    stream = connection.jetstream(timeout=60)

    async def publish(numbers) -> None:
        for _ in numbers:
            await stream.publish("tailrace.tasks", msgspec.json.encode(task_event("payer")))

    async def census() -> int:
        return await db.fetchval("SELECT count(*) FROM gateway.runs WHERE stage = 'asking'")

    sent = parked = await census()
    progressed = time.monotonic()
    while parked < total:
        numbers = iter(range(sent, sent := min(total, parked + _MOST_AHEAD)))
        await asyncio.gather(*(publish(numbers) for _ in range(_PUBLISHERS)))
        await asyncio.sleep(0.5)
        if parked != (parked := await census()):
            progressed = time.monotonic()
        elif time.monotonic() - progressed > _PATIENCE_SECONDS:
            raise SystemExit(f"Only {parked:,} of {total:,} runs parked.")
    await connection.close()


def runner_mib(stack: Stack) -> float:
    pids = json.loads((stack.folder / ".tailrace/pids.json").read_text())
    return psutil.Process(pids[f"runner-{_POOL}"]["pid"]).memory_info().rss / 2**20


async def queued(nats_url: str) -> int:
    """The work queue keeps a wake until it is acknowledged, so this counts those in hand too."""
    bus = Bus(Settings(nats_url=nats_url), "bench")
    await bus.open()
    try:
        return (await bus.stream_state(subjects.work_stream(_POOL)))["messages"]
    finally:
        await bus.close()


async def wake_ms(client: Client, run: str) -> float:
    """From sending the approval to the tool's first line."""
    [asked] = (await client.approvals.pending(run=run)).approvals
    began = time.time()
    await client.approvals.approve(asked.id)
    return 1000 * (float((await client.result(run)).output) - began)


async def measure(stack: Stack, runs: int, wakes: int) -> Figures:
    settings = json.loads((stack.folder / ".tailrace/settings.json").read_text())
    db = await asyncpg.connect(settings["postgres_url"])
    warm, began = min(_WARM_UP, runs // 2), time.monotonic()
    await park(stack, db, warm)
    warm_mib = runner_mib(stack)
    for quarter in (1, 2, 3, 4):
        await park(stack, db, parked := runs * quarter // 4)
        print(f"{parked:,} parked: {runner_mib(stack):.0f} MiB", flush=True)
    per_second, memory = runs / (time.monotonic() - began), (warm_mib, runner_mib(stack))
    ids = [row["id"] for row in await db.fetch("SELECT id FROM gateway.runs ORDER BY id")]
    await db.close()
    lag = await queued(settings["nats_url"])
    async with Client(stack.gateway, stack.tenants["acme"]["token"]) as client:
        timed = [await wake_ms(client, run) for run in random.Random(0).sample(ids, wakes)]
    return Figures(runs, per_second, warm, memory, lag, timed)


def report(figures: Figures) -> None:
    """Print the figures, and exit with 1 if a promise is broken."""
    (before, after), timed = figures.runner_mib, figures.wake_ms
    p50, p95 = statistics.median(timed), statistics.quantiles(timed, n=20, method="inclusive")[-1]
    rows = {
        "Parked runs": f"{figures.parked:,}, at {figures.per_second:.0f} a second",
        f"Runner's memory with {figures.warm:,} parked": f"{before:.0f} MiB",
        "Runner's memory with all parked": f"{after:.0f} MiB",
        "Messages in the work queue": figures.queued,
        f"Approval to tool, {len(timed)} times": (
            f"median {p50:.0f} ms, p95 {p95:.0f} ms, longest {max(timed):.0f} ms"
        ),
    }
    print("| Measure | Result |\n|---|---|")
    print(*(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")
    promises = {
        f"the runner grew by over {_MOST_GROWTH_MIB} MiB": after - before > _MOST_GROWTH_MIB,
        "the queue is not empty": figures.queued > 0,
        f"the p95 of a wake is over {_MOST_WAKE_MS} ms": p95 > _MOST_WAKE_MS,
    }
    if broken := [promise for promise, is_broken in promises.items() if is_broken]:
        raise SystemExit(f"Missed: {'; '.join(broken)}.")


def main() -> None:
    args = options()
    # The agent has its own model, so the configured one is never called.
    with dev_stack(
        "http://127.0.0.1/unused", "none", args.nats_server, app="bench.parking"
    ) as stack:
        report(uvloop.run(measure(stack, args.runs, args.wakes)))


if __name__ == "__main__":
    main()
