"""Each speed target beyond the reference workload's. Exits with 1 if any is missed."""

import argparse
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from bench import peers
from bench.stack import newest_debian_nats, version_of
from bench.targets import against_peers, at_rest, crowds, every_door, long_runs, soak
from bench.targets.trial import Row, Trial
from tailrace_cli.serve import allow_many_connections

GROUPS = {
    "latency": against_peers.latency,
    "tenants": crowds.tenants,
    "steps": against_peers.steps,
    "stored": long_runs.stored,
    "library": against_peers.library,
    "waiting": crowds.waiting,
    "resume": long_runs.resume,
    "idle": at_rest.idle,
    "start": at_rest.start,
    "doors": every_door.every_door,
    "soak": soak.soak,
}
_VERDICTS = {True: "met", False: "**missed**", None: ""}


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.targets", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; else all but the soak")
    parser.add_argument("--scripts", type=Path, default=peers.DEFAULT_SCRIPTS, help="the peers")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--soak-minutes", type=float, default=30)
    parser.add_argument("--nats-server", help="a binary; else Debian's newest, which fsyncs")
    args = parser.parse_args()
    if unknown := set(args.groups) - GROUPS.keys():
        parser.error(f"there is no group {min(unknown)}")
    return args


def rows_of(group: str, trial: Trial) -> Iterator[Row]:
    try:
        yield from GROUPS[group](trial)
    except Exception as error:
        traceback.print_exc()
        yield Row(f"The group `{group}`", f"failed with {type(error).__name__}", is_met=False)


def main() -> None:
    args, is_missed = options(), False
    if (server := args.nats_server or newest_debian_nats()) is None:
        sys.exit(1)
    print(f"On nats-server {version_of(server)}.\n")
    print("| Measure | Figure | Target | Verdict |\n|---|---|---|---|", flush=True)
    allow_many_connections()  # The model's process inherits it.
    with peers.model_server(args.scripts) as model_url:
        trial = Trial(args.scripts, model_url, server, args.scale, 60 * args.soak_minutes)
        for group in args.groups or [name for name in GROUPS if name != "soak"]:
            began = time.monotonic()
            for row in rows_of(group, trial):
                is_missed |= row.is_met is False
                cells = row.name, row.figure, row.target, _VERDICTS[row.is_met]
                print(f"| {' | '.join(cells)} |", flush=True)
            print(f"({group} took {time.monotonic() - began:.0f} s)", file=sys.stderr)
    sys.exit(is_missed)


if __name__ == "__main__":
    main()
