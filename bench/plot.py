"""The reference workload at rising numbers of runs in flight, beside the peers, as a picture."""

import argparse
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from bench import peers
from bench.measure import Figures
from bench.stack import ROOT, newest_debian_nats, version_of
from bench.targets.trial import Trial

_IN_FLIGHT = (1, 4, 16, 64, 256)
_PEER_NAMES = ("DBOS", "LangGraph")
_AXES = {"runs_per_s": "Runs a second", "cpu_ms_per_run": "CPU ms a run"}


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("--scripts", type=Path, default=peers.DEFAULT_SCRIPTS, help="the peers")
    parser.add_argument("--to", type=Path, default=ROOT / "docs/performance.svg")
    parser.add_argument("--nats-server", help="a binary; else Debian's newest, which fsyncs")
    return parser.parse_args()


def measured(trial: Trial, in_flight: int) -> list[Figures]:
    load = {"steps": 4, "concurrency": in_flight}
    ours = trial.over_nats(runs=min(200 * in_flight, 2000), **load)
    return [ours, *trial.peers(peers.DURABLE_PEERS, runs=max(128, in_flight), **load)]


def draw(lines: dict[str, tuple[Figures, ...]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (field, label) in zip(figure.subplots(1, 2), _AXES.items(), strict=True):
        for name, points in lines.items():
            axes.plot(_IN_FLIGHT, [getattr(each, field) for each in points], marker="o", label=name)
        axes.set(xscale="log", xticks=_IN_FLIGHT, xlabel="Runs in flight", ylim=(0, None))
        axes.set_title(label, loc="left")
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(lines))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    args = options()
    if (server := args.nats_server or newest_debian_nats()) is None:
        sys.exit(1)
    names = f"Tailrace, on nats-server {version_of(server)}", *_PEER_NAMES
    with peers.model_server(args.scripts) as model_url:
        trial = Trial(args.scripts, model_url, server, scale=1, soak_seconds=0)
        rounds = [measured(trial, in_flight) for in_flight in _IN_FLIGHT]
    lines = dict(zip(names, zip(*rounds, strict=True), strict=True))
    for name, points in lines.items():
        print(
            name, *(f"{p.runs_per_s:.0f}/s at {p.cpu_ms_per_run:.1f} ms" for p in points), sep="; "
        )
    draw(lines, args.to)


if __name__ == "__main__":
    main()
