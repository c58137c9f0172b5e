"""The reference workload through each door, one run at a time, on a small and a large input."""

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

_LARGE_BYTES = 400_000


def every_door(trial: Trial) -> Iterator[Row]:
    words = random.Random(0).choices((INSTRUCTIONS + QUESTION).split(), k=_LARGE_BYTES)
    large = " ".join(words)[:_LARGE_BYTES]

    async def timed(stack: Stack, door, text: str, runs: int) -> Figures:
        async with door(text=text) as run:
            return await measure(run, "done after 4", runs=runs, concurrency=1, servers=[stack.pid])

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
            "the CLI": partial(doors.over_cli, stack, "reference"),
        }
        for name, door in ways.items():
            runs = trial.sized(4 if name == "the CLI" else 20)
            small, big = (uvloop.run(timed(stack, door, text, runs)) for text in (QUESTION, large))
            figure = f"{small.p50_ms:.0f} ms; {big.p50_ms:.0f} ms for {_LARGE_BYTES // 1000} KB"
            yield Row(f"One run through {name}", figure)
