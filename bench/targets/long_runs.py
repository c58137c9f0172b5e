"""What a run of 1,000 steps stores, and how soon it goes on from a crowded journal."""

import asyncio
import secrets
import statistics
from collections.abc import Iterator, Sequence
from itertools import count

import uvloop
from msgspec.structs import replace

from bench import doors
from bench.stack import Stack
from bench.targets.trial import Row, Trial
from bench.workload import QUESTION
from tailrace import Client
from tailrace.bus import Bus, connect_service
from tailrace.bus.journal import JetStreamJournal
from tailrace_schemas import events

_RESUMES = 5
_FILLERS = 64
_EVENTS_A_RECORD = 20
_RECORDS_A_RUN = 2


def stored(trial: Trial) -> Iterator[Row]:
    async def bytes_of(stack: Stack, steps: int) -> int:
        async with doors.over_nats(stack, "waiting-tool") as run:
            if (answer := await run()) != f"done after {steps}":
                raise AssertionError(f"Unexpected answer: {answer!r}")
        async with connect_service(stack.settings(), "gateway") as bus:
            streams = (await bus.api("STREAM.NAMES"))["streams"]
            return sum([(await bus.stream_state(stream))["bytes"] for stream in streams])

    each = {}
    for steps in trial.sized(100), trial.sized(1000):
        with trial.stack(f"steps-{steps}") as stack:
            each[steps] = uvloop.run(bytes_of(stack, steps)) / steps
    figure = "; ".join(f"{size:,.0f} a step at {steps:,} steps" for steps, size in each.items())
    short, long = each.values()
    yield Row("Bytes in all streams", figure, "linear, within 5%", long <= 1.05 * short)


def resume(trial: Trial) -> Iterator[Row]:
    steps, others = trial.sized(1000), trial.sized(1_000_000)
    with trial.stack(f"steps-{steps + _RESUMES}", more_config="[storage]\npartitions = 1\n") as up:
        timed = uvloop.run(_resume(up, steps, others))
    name = f"Resuming {steps:,} steps among {others:,} events"
    figure = f"median {statistics.median(timed):.0f} ms, longest {max(timed):.0f}"
    yield Row(name, figure, "under 250 ms", statistics.median(timed) < 250)


async def _resume(stack: Stack, steps: int, others: int) -> list[float]:
    """Milliseconds from each stored approval to the run's next model request."""
    async with (
        Client(stack.gateway, stack.tenants["acme"]["token"]) as client,
        connect_service(stack.settings(), "gateway") as bus,
    ):
        run = await client.submit("pausing", QUESTION, context={"pause_from": steps})
        journal = JetStreamJournal(bus)
        while not (sample := _tool_result(await journal.read("acme", run))):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await _fill(bus, sample, others)  # Meanwhile, so that the run's records lie among them.
        decided = set()
        while len(decided) < _RESUMES:
            await asyncio.sleep(0.5)
            for asked in (await client.approvals.pending(run=run)).approvals:
                if asked.id not in decided:
                    decided.add(asked.id)
                    await client.approvals.approve(asked.id)
        if (output := (await client.result(run)).output) != f"done after {steps + _RESUMES}":
            raise AssertionError(f"Unexpected answer: {output!r}")
        timed, approved = [], None
        for entry in await journal.read("acme", run):
            for event in entry.events:
                if event.type == events.APPROVAL_CLOSED:
                    approved = event.time
                elif event.type == events.MODEL_REQUESTED and approved:
                    timed.append(1000 * (event.time - approved).total_seconds())
                    approved = None
        return timed


def _tool_result(entries: Sequence) -> events.Event | None:
    every = (event for entry in entries for event in entry.events)
    return next((event for event in every if event.type == events.TOOL_FINISHED), None)


async def _fill(bus: Bus, sample: events.Event, wanted: int) -> None:
    """Other runs' events, of the usual size. Real runs would take minutes to write so many."""
    journal, data = JetStreamJournal(bus), replace(sample.data, content=sample.data.content[:200])

    async def fill(numbers: Iterator[int]) -> None:
        for _ in numbers:
            run, ordinals, position = f"run_{secrets.token_hex(16)}", count(1), 0
            for _ in range(_RECORDS_A_RUN):
                record = [
                    replace(sample, id=f"{run}.{n}", run=run, ordinal=n, data=data)
                    for _, n in zip(range(_EVENTS_A_RECORD), ordinals, strict=False)
                ]
                position = await journal.append(record, position)

    numbers = iter(range(-(-wanted // (_EVENTS_A_RECORD * _RECORDS_A_RUN))))
    await asyncio.gather(*(fill(numbers) for _ in range(_FILLERS)))
