"""Run many schedules, and count what they met."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.chance import RATES
from tests.simulation.world import simulate

_BATCH = 500


def run_batch(seeds):
    faults, seen, failures = Counter(), Counter(), []
    for seed in seeds:
        report = simulate(seed)
        faults.update(report.faults)
        seen.update(report.seen)
        if report.broken:
            failures.append((seed, list(report.broken)))
    return faults, seen, failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="the first; each schedule adds one")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    if min(options.schedules, options.jobs) < 1:
        parser.error("--schedules and --jobs are at least 1")

    began = time.monotonic()
    seeds = range(options.seed, options.seed + options.schedules)
    batches = (seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH))
    faults, seen, failures = Counter(dict.fromkeys(RATES, 0)), Counter(), []
    with ProcessPoolExecutor(options.jobs) as pool:
        for more_faults, more_seen, more_failures in pool.map(run_batch, batches):
            faults.update(more_faults)
            seen.update(more_seen)
            failures += more_failures

    for title, counts in ("Faults", faults), ("Outcomes", seen):
        print(title, *(f"{count:10,}  {name}" for name, count in sorted(counts.items())), sep="\n")
    if failures:
        print(simulate(failures[0][0]))
    for seed, promises in failures[:20]:
        print(f"Seed {seed}: {'; '.join(promises)}")
    runs = sum(count for name, count in seen.items() if name.startswith("run ended"))
    print(
        f"{len(seeds):,} schedules, {runs:,} runs, {faults.total():,} faults, "
        f"{time.monotonic() - began:.0f} s: {len(failures):,} broke a promise."
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
