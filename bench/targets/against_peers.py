"""Latency, long runs and library mode, each beside its peers."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from bench import doors
from bench.measure import measure
from bench.peers import DURABLE_PEERS
from bench.stack import write_config
from bench.targets.trial import Row, Trial
from bench.workload import reference
from tailrace.config_loader import load_settings


def latency(trial: Trial) -> Iterator[Row]:
    load = {"steps": 4, "runs": trial.sized(150), "concurrency": 1}
    theirs = min(peer.p50_ms for peer in trial.peers(DURABLE_PEERS, **load))
    ours = trial.over_nats(**load).p50_ms
    figure = f"{ours:.1f} ms against {theirs:.1f}: {ours / theirs:.2f}x"
    yield Row("One run at a time, median", figure, "0.5x the faster peer's", ours <= theirs / 2)


def steps(trial: Trial) -> Iterator[Row]:
    # A peer takes about a second for each of these, and as many again to warm up.
    load = {"steps": 100, "concurrency": trial.sized(16)}
    theirs = max(p.runs_per_s for p in trial.peers(DURABLE_PEERS, runs=trial.sized(16), **load))
    ours = trial.over_nats(runs=trial.sized(128), **load).runs_per_s
    figure = f"{ours:.1f} runs/s against {theirs:.1f}: {ours / theirs:.1f}x"
    yield Row("100 steps a run", figure, "10x the faster peer's", ours >= 10 * theirs)


def library(trial: Trial) -> Iterator[Row]:
    load = {"runs": trial.sized(2000), "concurrency": 64}
    [bare] = trial.peers(["bare"], steps=4, **load)
    with TemporaryDirectory() as scratch:
        settings = load_settings(write_config(Path(scratch), trial.model_url, "steps-4"))
        ours = uvloop.run(measure(doors.in_process(reference, settings), "done after 4", **load))
    figure = (
        f"{ours.runs_per_s:.0f} runs/s against {bare.runs_per_s:.0f}; "
        f"{ours.cpu_ms_per_run:.1f} ms of CPU against {bare.cpu_ms_per_run:.1f}"
    )
    is_met = ours.runs_per_s > bare.runs_per_s
    yield Row("`agent.run()` in process", figure, "faster than `bare`", is_met)
