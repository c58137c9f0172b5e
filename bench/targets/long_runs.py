"""What a run of 1,000 steps stores, and how soon it goes on from a crowded journal."""

import asyncio
import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from bench import doors
from bench.stack import Stack
from bench.targets.trial import Row, Trial, caught_up, in_time, until
from bench.workload import QUESTION
from tailrace import Client
from tailrace.bus import Bus, connect_service
from tailrace.bus.extent import new_service_journal
from tailrace.bus.journal import JetStreamJournal
from tailrace_schemas import events
from tailrace_schemas.approvals import Approval

_RESUMES = 15
_FILLERS = 24
"""So many take about as long as the run does, which leaves its records all over the stream."""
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
            each[steps] = in_time(bytes_of(stack, steps)) / steps
    figure = "; ".join(f"{size:,.0f} a step at {steps:,} steps" for steps, size in each.items())
    short, long = each.values()
    yield Row("Bytes in all streams", figure, "linear, within 5%", long <= 1.05 * short)


def resume(trial: Trial) -> Iterator[Row]:
    steps, others = trial.sized(1000), trial.sized(1_000_000)
    with trial.stack(f"steps-{steps + _RESUMES}", more_config="[storage]\npartitions = 1\n") as up:
        approving, resuming = in_time(_resume(up, steps, others))
    name = f"Resuming {steps:,} steps among {others:,} events"
    yield Row(name, _spread(resuming), "under 250 ms", statistics.median(resuming) < 250)
    yield Row("Before that, the gateway reads the run to approve its call", _spread(approving))


def _spread(ms: list[float]) -> str:
    return f"median {statistics.median(ms):.0f} ms, longest {max(ms):.0f}"


async def _resume(stack: Stack, steps: int, others: int) -> tuple[list[float], list[float]]:
    """Milliseconds to store each approval, and from then to the run's next model request."""
    async with (
        Client(stack.gateway, stack.tenants["acme"]["token"]) as client,
        connect_service(stack.settings(), "gateway") as bus,
    ):
        run = await client.submit("pausing", QUESTION, context={"pause_from": steps})
        journal = JetStreamJournal(bus)

        async def first_result() -> events.Event | None:
            return _tool_result(await journal.read("acme", run))

        async def next_approval() -> Approval | None:
            pending = (await client.approvals.pending(run=run)).approvals
            last = await journal.last("acme", run)
            if last.events[-1].type in events.RESULT_TYPES.values():
                raise AssertionError(f"The run ended early: {last.events[-1].data}")
            return next(iter(pending), None)

        await _fill(bus, await until(first_result), others)
        await until(next_approval)
        await caught_up(stack, bus)  # Or it is their backlog that would be timed.
        approving = []
        for _ in range(_RESUMES):
            asked = await until(next_approval)
            began = time.perf_counter()
            await client.approvals.approve(asked.id)
            approving.append(1000 * (time.perf_counter() - began))
            await asyncio.sleep(0.5)  # Undisturbed.
        if (output := (await client.result(run)).output) != f"done after {steps + _RESUMES}":
            raise AssertionError(f"Unexpected answer: {output!r}")
        resuming, approved = [], None
        for entry in await journal.read("acme", run):
            for event in entry.events:
                if event.type == events.APPROVAL_CLOSED:
                    approved = event.time
                elif event.type == events.MODEL_REQUESTED and approved:
                    resuming.append(1000 * (event.time - approved).total_seconds())
                    approved = None
        return approving, resuming


def _tool_result(entries: Sequence) -> events.Event | None:
    every = (event for entry in entries for event in entry.events)
    return next((event for event in every if event.type == events.TOOL_FINISHED), None)


async def _fill(bus: Bus, sample: events.Event, wanted: int) -> None:
    """Other runs' events, of the usual size. Real runs would take minutes to write so many.

    They are in services' journals, since any other that began with no acceptance would be removed.
    """
    journal, data = JetStreamJournal(bus), replace(sample.data, content=sample.data.content[:200])

    async def fill(numbers: Iterator[int]) -> None:
        for _ in numbers:
            run, ordinals, position = new_service_journal(bus), count(1), 0
            for _ in range(_RECORDS_A_RUN):
                record = [
                    replace(sample, id=f"{run}.{n}", run=run, ordinal=n, data=data)
                    for _, n in zip(range(_EVENTS_A_RECORD), ordinals, strict=False)
                ]
                position = await journal.append(record, position)

    numbers = iter(range(-(-wanted // (_EVENTS_A_RECORD * _RECORDS_A_RUN))))
    await asyncio.gather(*(fill(numbers) for _ in range(_FILLERS)))
