"""The reference workload through the whole path, beside the durable peers, in one run."""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from pathlib import Path

import uvloop

from bench import doors, peers, tracing
from bench.measure import Figures, measure
from bench.stack import dev_stack, newest_debian_nats, version_of
from tailrace_cli.dev.nats_server import find_nats_server

_PEER_RUNS = 300
_OWN_RUNS = 3000  # About as long as the peers' fewer runs take.


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--scripts", type=Path, default=peers.DEFAULT_SCRIPTS, help="the peers")
    parser.add_argument("--steps", type=int, default=4, help="tool calls a run")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of runs")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose names hold these")
    parser.add_argument("--current-nats", help="a current nats-server; else Debian's newest")
    parser.add_argument("--tracing", action="store_true", help="what tracing costs, off and on")
    return parser.parse_args()


def measure_tailrace(
    args, model_url: str, nats_server: str, door, agent: str, variables=()
) -> Figures:
    async def through(stack) -> Figures:
        async with door(stack, agent) as run:
            return await measure(
                run,
                f"done after {args.steps}",
                runs=int(_OWN_RUNS * args.scale),
                concurrency=args.concurrency,
                servers=[stack.pid],
                lingering=tracing.LAST_EXPORT_SECONDS if args.tracing else 0,
            )

    with dev_stack(
        model_url, f"steps-{args.steps}", nats_server, variables=dict(variables)
    ) as stack:
        return uvloop.run(through(stack))


def contenders(args, model_url: str) -> dict[str, Callable[[], Figures]]:
    load = {
        "steps": args.steps,
        "runs": int(_PEER_RUNS * args.scale),
        "concurrency": args.concurrency,
    }
    rows = {
        peer: partial(peers.measure_peer, args.scripts, peer, model_url, **load)
        for peer in peers.DURABLE_PEERS
    }
    for server in filter(
        None, [str(find_nats_server()), args.current_nats or newest_debian_nats()]
    ):
        version = version_of(server)
        synced = "" if version.startswith("2.9.") else ", fsynced"
        own = partial(measure_tailrace, args, model_url, server)
        name = f"tailrace, nats-server {version}{synced}"
        rows[f"{name}: NATS"] = partial(own, doors.over_nats, "reference")
        rows[f"{name}: HTTP"] = partial(own, doors.over_http, "reference")
        rows[f"{name}: NATS, a tool that waits"] = partial(own, doors.over_nats, "waiting-tool")
    return {name: row for name, row in rows.items() if any(part in name for part in args.only)}


def measure_tracing(args) -> None:
    server = args.current_nats or str(find_nats_server())
    with peers.model_server(args.scripts) as model_url, tracing.collector() as sink:
        row = partial(measure_tailrace, args, model_url, server, doors.over_nats, "reference")
        off, on = [], []
        for number in range(args.rounds):
            turns = [(off, {}), (on, sink.variables)]
            for rounds, variables in turns[:: -1 if number % 2 else 1]:  # Drift favours neither.
                rounds.append(row(variables))
    sink.require_whole(args.rounds * int(_OWN_RUNS * args.scale), args.steps)
    each = [b.cpu_ms_per_run / a.cpu_ms_per_run - 1 for a, b in zip(off, on, strict=True)]
    tracing.report(median(off), median(on), each, args.steps)


def main() -> None:
    args = options()
    if args.tracing:
        measure_tracing(args)
        return
    with peers.model_server(args.scripts) as model_url:
        rows = contenders(args, model_url)
        if rows.keys() & peers.DURABLE_PEERS:
            peers.install_peers()
        rounds: dict[str, list[Figures]] = {name: [] for name in rows}
        for number in range(1, args.rounds + 1):  # Interleaved, so that drift favours nobody.
            for name, row in rows.items():
                rounds[name].append(figures := row())
                print(f"round {number}: {name}: {figures.runs_per_s:.1f} runs/s", file=sys.stderr)
    report({name: median(each) for name, each in rounds.items()})


def median(rounds: list[Figures]) -> Figures:
    return Figures(*map(statistics.median, zip(*map(astuple, rounds), strict=True)))


def report(rows: dict[str, Figures]) -> None:
    best = max((rows[peer].runs_per_s for peer in peers.DURABLE_PEERS if peer in rows), default=0)
    print("\n| Contender | Runs/s | Against the faster peer | CPU ms a run | Median ms |")
    print("|---|---|---|---|---|")
    for name, row in rows.items():
        ratio = f"{row.runs_per_s / best:.1f}x" if best else ""
        cells = f"{row.runs_per_s:.1f}", ratio, f"{row.cpu_ms_per_run:.1f}", f"{row.p50_ms:.1f}"
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
