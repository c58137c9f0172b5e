"""The reference workload through each door, one run at a time, on small and large inputs."""

import os
import random
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import uvloop

from bench import doors
from bench.measure import Figures, measure
from bench.stack import Stack
from bench.targets.trial import Row, Trial
from bench.workload import INSTRUCTIONS, QUESTION, reference

# The runs to time, by the input's bytes. Two large sizes show whether the cost is linear.
_RUNS = {len(QUESTION): 30, 40_000: 15, 400_000: 9}
_STEPS = 20, 200


def every_door(trial: Trial) -> Iterator[Row]:
    # An installed package has its bytecode, which here the command's warm-up writes.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with trial.stack("steps-4") as stack:
        settings = stack.settings()
        ways = {
            "the kit": lambda text: nullcontext(doors.in_process(reference, settings, text)),
            "NATS": partial(doors.over_nats, stack, "reference"),
            "HTTP": partial(doors.over_http, stack, "reference"),
            "SSE": partial(doors.over_sse, stack, "reference"),
            "MCP": partial(doors.over_mcp, stack, "reference"),
            "A2A": partial(doors.over_a2a, stack, "reference"),
            "NATS, on the model proxy": partial(doors.over_nats, stack, "proxying"),
            "the console": partial(doors.over_console, stack, "reference"),
            "the CLI": partial(doors.over_cli, stack, "reference"),
        }
        for name, door in ways.items():
            timed = []
            for size, runs in _RUNS.items():
                runs = trial.sized(5 if name == "the CLI" else runs)
                timed.append(_timed(stack, door(text=_text_of(size)), steps=4, runs=runs))
            yield Row(f"One run through {name}: a line; 40 KB; 400 KB", _said(timed))
    for steps in _STEPS:
        with trial.stack(f"steps-{steps}") as stack:
            timed = [
                _timed(stack, door(stack, "reference"), steps=steps, runs=1)
                for door in (doors.over_http, doors.stepped)
            ]
        yield Row(f"A run of {steps} steps over HTTP: free; stepped", _said(timed))


def _text_of(size: int) -> str:
    words = random.Random(0).choices((INSTRUCTIONS + QUESTION).split(), k=size)
    return f"{QUESTION} {' '.join(words)}"[:size]


def _timed(stack: Stack, door, *, steps: int, runs: int) -> Figures:
    async def through() -> Figures:
        async with door as run:
            expected = f"done after {steps}"
            return await measure(run, expected, runs=runs, concurrency=1, servers=[stack.pid])

    return uvloop.run(through())


def _said(timed: list[Figures]) -> str:
    medians = "; ".join(f"{each.p50_ms:.0f}" for each in timed)
    return f"{medians} ms ({'; '.join(f'{each.cpu_ms_per_run:.0f}' for each in timed)} of CPU)"
