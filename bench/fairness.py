"""One tenant's latency, with and without another tenant's backlog."""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import asyncpg
import msgspec
import nats
import uvloop

from bench import doors, peers
from bench.stack import Stack, dev_stack
from tailrace.config import TenantConfig

_AGENT = "reference"
_STEPS = 4
_PUBLISHERS = 64
_MOST_SLOWDOWN = 2
_CENSUS = """
SELECT count(*), count(*) FILTER (WHERE stage = 'ready') FROM gateway.runs WHERE tenant = 'noisy'
"""


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.fairness", description=__doc__)
    parser.add_argument("--scripts", type=Path, default=peers.DEFAULT_SCRIPTS, help="the model's")
    parser.add_argument("--backlog", type=int, default=20_000, help="the other tenant's tasks")
    parser.add_argument("--rounds", type=int, default=10, help="runs in a row, in a timed phase")
    parser.add_argument("--concurrency", type=int, default=8, help="of the timed tenant")
    parser.add_argument("--nats-server", help="a binary; else the installed one")
    return parser.parse_args()


async def census(stack: Stack) -> tuple[int, int]:
    """How many of the noisy tenant's tasks have been accepted, and how many of them wait."""
    settings = json.loads((stack.folder / ".tailrace/settings.json").read_text())
    db = await asyncpg.connect(settings["postgres_url"])
    try:
        return tuple(await db.fetchrow(_CENSUS))
    finally:
        await db.close()


def flood(stack: Stack, backlog: int) -> None:
    """For a process of its own, so that its work is not in the timed client's event loop."""
    uvloop.run(_flood(stack, backlog))


async def _flood(stack: Stack, backlog: int) -> None:
    connection = await nats.connect(stack.tenants["noisy"]["nats_url"])
    stream = connection.jetstream(timeout=60)

    async def publish(numbers) -> None:
        for _ in numbers:
            await stream.publish("tailrace.tasks", msgspec.json.encode(doors.task_event(_AGENT)))

    # Runs finish meanwhile, so it takes more tasks than `backlog` to have that many waiting.
    sent = accepted = waiting = 0
    while waiting < backlog:
        if (more := backlog + backlog // 10 - waiting - (sent - accepted)) > 0:
            numbers = iter(range(more))
            await asyncio.gather(*(publish(numbers) for _ in range(_PUBLISHERS)))
            sent += more
        await asyncio.sleep(1)
        accepted, waiting = await census(stack)
    while (await census(stack))[0] < sent:  # noqa: ASYNC110
        await asyncio.sleep(1)
    await connection.close()


async def latencies(run: doors.Run, concurrency: int, go_on: Callable[[int], bool]) -> list[float]:
    """Milliseconds of each run, from clients that make one after another."""
    timed = []

    async def client() -> None:
        for done in count():
            if not go_on(done):
                return
            began = time.perf_counter()
            if (answer := await run()) != f"done after {_STEPS}":
                raise AssertionError(f"Unexpected answer: {answer!r}")
            timed.append(1000 * (time.perf_counter() - began))

    await asyncio.gather(*(client() for _ in range(concurrency)))
    return timed


async def measure(stack: Stack, args: argparse.Namespace) -> dict[str, tuple[list[float], int]]:
    """Each phase's latencies, and the other tenant's waiting tasks at its end."""
    # The noisy tenant finishes about its share of runs in the time that one timed run takes.
    spare = TenantConfig().max_running * (args.rounds + 2)
    async with doors.over_nats(stack, _AGENT, "quiet") as run:

        async def phase(go_on: Callable[[int], bool]) -> tuple[list[float], int]:
            return await latencies(run, args.concurrency, go_on), (await census(stack))[1]

        await phase(lambda done: done < 1)  # Opens the connections.
        phases = {"no backlog": await phase(lambda done: done < args.rounds)}
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(int).result()
            flooding = process.submit(flood, stack, args.backlog + spare)
            phases["during the flood"] = await phase(lambda _: not flooding.done())
            flooding.result()
        phases["once queued"] = await phase(lambda done: done < args.rounds)
    return phases


def report(phases: dict[str, tuple[list[float], int]]) -> None:
    """Print the figures, and exit with 1 if any is above twice the calm one."""

    def figures(timed: list[float]) -> tuple[float, float]:
        return statistics.median(timed), statistics.quantiles(timed, n=20, method="inclusive")[-1]

    calm_p50, calm_p95 = figures(phases["no backlog"][0])
    print("| Phase | Other tenant's waiting tasks at its end | Runs | Median ms | p95 ms |")
    print("|---|---|---|---|---|")
    unfair = []
    for name, (timed, waiting) in phases.items():
        p50, p95 = figures(timed)
        if max(p50 / calm_p50, p95 / calm_p95) > _MOST_SLOWDOWN:
            unfair.append(name)
        print(
            f"| {name} | {waiting} | {len(timed)} | {p50:.0f} ({p50 / calm_p50:.2f}x) "
            f"| {p95:.0f} ({p95 / calm_p95:.2f}x) |"
        )
    if unfair:
        raise SystemExit(f"More than {_MOST_SLOWDOWN}x the calm latency: {', '.join(unfair)}.")


def main() -> None:
    args = options()
    model, tenants = f"steps-{_STEPS}-delay-200", ("quiet", "noisy")
    with (
        peers.model_server(args.scripts) as model_url,
        dev_stack(model_url, model, args.nats_server, tenants) as stack,
    ):
        report(uvloop.run(measure(stack, args)))


if __name__ == "__main__":
    main()
