"""What each part costs for a reference run, and how much each part that is single can take."""

import argparse
import asyncio
import itertools
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from bench import doors, peers
from bench.measure import families, measure
from bench.stack import Stack, dev_in, newest_debian_nats, served, version_of, write_config
from tailrace.bus import connect_service
from tailrace.bus.connection import FENCE_HEADER
from tailrace.bus.remote import RemoteBudget
from tailrace.bus.streams import declare_stream
from tailrace_cli.dev.ports import free_port
from tailrace_schemas.spending import Hold

_GOAL = 10_000
_APPENDS_A_RUN = 7
_HOLDS_A_RUN = 5
_RECORD = b"x" * 2000
_IN_FLIGHT = 256


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.capacity", description=__doc__)
    parser.add_argument("--scripts", type=Path, default=peers.DEFAULT_SCRIPTS, help="the model")
    parser.add_argument("--runs", type=int, default=3000)
    parser.add_argument("--seconds", type=float, default=4, help="for each ceiling")
    parser.add_argument("--nats-server", help="a binary; else Debian's newest, which fsyncs")
    return parser.parse_args()


async def cpu_ms_a_run(stack: Stack, parts: dict[str, int], runs: int) -> dict[str, float]:
    def used() -> list[float]:
        return [sum(sum(p.cpu_times()[:4]) for p in families([pid])) for pid in parts.values()]

    done = 0
    async with doors.over_http(stack, "reference") as run:

        async def counted() -> object:
            nonlocal done
            done += 1
            return await run()

        await measure(run, "done after 4", runs=runs // 10, concurrency=64)
        before = used()
        await measure(counted, "done after 4", runs=runs, concurrency=64)
    return {name: 1000 * (b - a) / done for name, a, b in zip(parts, before, used(), strict=True)}


async def per_second(step: Callable[[int], Awaitable[None]], seconds: float) -> float:
    """`step` is given the number of its lane, which waits for each step before the next."""
    began, done = time.perf_counter(), 0

    async def lane(number: int) -> None:
        nonlocal done
        while time.perf_counter() < began + seconds:
            await step(number)
            done += 1

    await asyncio.gather(*map(lane, range(_IN_FLIGHT)))
    return done / (time.perf_counter() - began)


async def ceilings(stack: Stack, seconds: float) -> tuple[float, float]:
    """Fenced appends a second to one stream, and holds a second against one tenant's budget."""
    async with connect_service(stack.settings(), "gateway") as bus:
        await declare_stream(bus, "CEILING", ["ceiling.*"])
        positions, budget, numbers = [0] * _IN_FLIGHT, RemoteBudget(bus), itertools.count()

        async def append(lane: int) -> None:
            fence = {FENCE_HEADER: str(positions[lane])}
            positions[lane] = await bus.store(f"ceiling.{lane}", _RECORD, fence)

        async def hold(lane: int) -> None:
            run = f"run_{lane:032x}"
            asked = Hold(f"{run}.{next(numbers)}", "acme", "", "reference", run, 1, 0, 1, "w", 0)
            if (grant := await budget.reserve(asked)).decision != "granted":
                raise AssertionError(grant.reason)

        return await per_second(append, seconds), await per_second(hold, seconds)


def main() -> None:
    args, port = options(), free_port()
    if (server := args.nats_server or newest_debian_nats()) is None:
        sys.exit(1)
    with ExitStack() as up:
        folder = Path(up.enter_context(TemporaryDirectory(prefix="tailrace-bench-")))
        write_config(folder, up.enter_context(peers.model_server(args.scripts)), "steps-4")
        stack = up.enter_context(dev_in(folder, server, without=("ledger", "guardrail")))
        # The tasks go to a second gateway, so that the first does nothing but lead.
        door = served(folder, "gateway", {"TAILRACE_GATEWAY__PORT": str(port)})
        parts = {
            "runner": stack.process("runner-default").pid,
            "nats-server": stack.process("nats").pid,
            "gateway, serving HTTP": up.enter_context(door),
            "gateway, leading": stack.process("services").pid,
            "ledger": up.enter_context(served(folder, "ledger")),
            "Postgres": stack.process("postgres").pid,
            "guardrail": up.enter_context(served(folder, "guardrail")),
            "memory": stack.process("memory").pid,
        }
        by_the_door = replace(stack, gateway=f"http://127.0.0.1:{port}")
        costs = uvloop.run(cpu_ms_a_run(by_the_door, parts, args.runs))
        appends, holds = uvloop.run(ceilings(stack, args.seconds))

    print(f"On nats-server {version_of(server)}.\n")
    print(f"| Part | CPU ms a run | Cores at {_GOAL:,} runs/s |\n|---|---|---|")
    for name, cost in costs.items():
        print(f"| {name} | {cost:.2f} | {cost * _GOAL / 1000:.1f} |")
    print("\n| What there is one of | Takes | Runs/s |\n|---|---|---|")
    print(f"| A journal stream | {appends:,.0f} appends/s | {appends / _APPENDS_A_RUN:,.0f} |")
    print(f"| A tenant's budget row | {holds:,.0f} holds/s | {holds / _HOLDS_A_RUN:,.0f} |")
    print(f"| The leading gateway | one core | {1000 / costs['gateway, leading']:,.0f} |")


if __name__ == "__main__":
    main()
