"""What a runner does with each kind of message in its queue."""

import asyncio
import time

import msgspec
import pytest

from tailrace import Agent, tool
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.seals import Bounds, Permit
from tailrace.bus.work import Wake
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas import subjects
from tailrace_schemas.events import RUN_CLAIMED
from tests.support.waiting import eventually


class Waiter:
    """An agent whose one tool waits to be let go."""

    def __init__(self):
        self.inside = self.most_inside = self.entered = 0
        self.go = asyncio.Event()

        @tool(effect="read")
        async def wait() -> str:
            """Wait."""
            self.entered += 1
            self.inside += 1
            self.most_inside = max(self.most_inside, self.inside)
            try:
                await self.go.wait()
            finally:
                self.inside -= 1
            return "Went."

        self.agent = Agent("waiter", model=ScriptedModel([call("wait"), "Done."]), tools=[wait])


@pytest.fixture
def waiter():
    return Waiter()


async def enqueue(bus, message):
    payload = message if isinstance(message, bytes) else msgspec.json.encode(message)
    await bus.store(subjects.work("default"), payload)


async def queue_shrinks_to(bus, count):
    async def has_shrunk():
        return (await bus.stream_state(subjects.work_stream("default")))["messages"] == count

    await eventually(has_shrunk)


async def deliveries_of(stack, run):
    return [e["data"]["delivery"] for e in await stack.events(run) if e["type"] == RUN_CLAIMED]


@pytest.mark.settings(runner={"slots": 3})
async def test_a_runner_takes_no_more_runs_than_it_has_slots(stack, bus, waiter):
    await stack.up(waiter.agent)
    runs = [await stack.submit("waiter") for _ in range(10)]
    await eventually(lambda: waiter.inside == 3)
    await queue_shrinks_to(bus, 10)
    assert (await bus.api("CONSUMER.INFO.WORK_default.default"))["num_pending"] == 7
    waiter.go.set()
    assert [(await stack.result(run))["output"] for run in runs] == ["Done."] * 10
    assert waiter.most_inside == 3
    await queue_shrinks_to(bus, 0)


def permit(bus, run):
    return bus.sealer.permit("acme", run, Bounds(agent="waiter"), time.time() + 900)


async def test_a_second_wake_for_a_held_run_evicts_nobody(stack, bus, waiter):
    await stack.up(waiter.agent)
    run = await stack.submit("waiter")
    await eventually(lambda: waiter.inside)
    await enqueue(bus, Wake("acme", run, 1, permit(bus, run)))
    await queue_shrinks_to(bus, 1)
    waiter.go.set()
    assert (await stack.result(run))["output"] == "Done."
    assert (waiter.entered, await deliveries_of(stack, run)) == (1, [1])


@pytest.mark.settings(runner={"ack_wait": 0.3})
@pytest.mark.parametrize(
    "message", [b"not a wake", Wake("acme", "run_" + "0" * 32, 1, Permit())], ids=["junk", "absent"]
)
async def test_a_message_that_leads_to_no_run_is_dropped_in_the_end(stack, bus, waiter, message):
    waiter.go.set()
    await stack.up(waiter.agent)
    await enqueue(bus, message)
    await queue_shrinks_to(bus, 0)
    assert (await stack.result(await stack.submit("waiter")))["output"] == "Done."


@pytest.mark.settings(runner={"ack_wait": 0.5})
async def test_a_read_that_misses_the_run_does_not_spend_its_wake(stack, waiter, monkeypatch):
    read, stale = JetStreamJournal.read, [[]]

    async def from_a_deposed_leader(*arguments):
        return stale.pop() if stale else await read(*arguments)

    waiter.go.set()
    await stack.up(waiter.agent)
    monkeypatch.setattr(JetStreamJournal, "read", from_a_deposed_leader)
    await stack.submit("waiter", "Too large to ride in the wake. " * 2000)
    await eventually(lambda: waiter.entered)
    assert not stale


@pytest.mark.settings(runner={"slots": 1, "ack_wait": 600})
async def test_a_cancel_stops_the_step_and_frees_the_slot(stack, bus, waiter):
    await stack.up(waiter.agent)
    run = await stack.submit("waiter")
    await eventually(lambda: waiter.inside)
    await stack.ok("POST", f"/v1/runs/{run}/cancel")
    await eventually(lambda: not waiter.inside)
    await queue_shrinks_to(bus, 0)
    waiter.go.set()
    assert (await stack.result(await stack.submit("waiter")))["output"] == "Done."


@pytest.mark.settings(runner={"ack_wait": 600})
async def test_a_step_that_outlasts_the_drain_goes_to_another_runner_at_once(stack, waiter):
    # Longer than a pull request lives: nats-server 2.9 loses a NAK to an abandoned one.
    await stack.up(waiter.agent, runner={"drain": 3})
    run = await stack.submit("waiter")
    await eventually(lambda: waiter.inside)
    await stack.stop("runner")
    waiter.go.set()
    await stack.start("runner")
    assert (await stack.result(run))["output"] == "Done."
    assert await deliveries_of(stack, run) == [1, 2]


@pytest.mark.settings(runner={"ack_wait": 600})
async def test_no_wake_is_stranded_by_runners_that_come_and_go(stack, waiter):
    runs, churning = [], True

    async def keep_submitting():
        while churning:
            runs.append(await stack.submit("waiter"))

    waiter.go.set()
    await stack.up(waiter.agent, runner={"drain": 60})
    async with asyncio.TaskGroup() as group:
        for _ in range(4):
            group.create_task(keep_submitting())
        for _ in range(8):
            await eventually(lambda before=waiter.entered: waiter.entered > before)
            await stack.stop("runner")
            await stack.start("runner", runner={"drain": 60})
        churning = False
    assert {(await stack.result(run))["output"] for run in runs} == {"Done."}
    assert waiter.entered == len(runs)
