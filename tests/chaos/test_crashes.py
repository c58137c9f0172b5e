"""A runner dies or freezes at each point of a step, and another takes its runs."""

import asyncio
import signal
import time
from functools import partial
from itertools import product
from typing import NamedTuple

import pytest

from tailrace.errors import Conflict
from tailrace_schemas.events import MODEL_REPLIED
from tests.chaos.product import step
from tests.chaos.sizes import sized
from tests.chaos.stack import ending
from tests.support.waiting import eventually

QUICK = {"ack_wait": 2}
TOOLS = [
    "read",
    *map("".join, product(["idempotent", "write", "irreversible"], ["", "_reconciled"])),
]
POINTS = [
    "model",  # The reply that asks for the call is on its way.
    "authorize",  # The intent is not yet recorded.
    "before",  # It is, and nothing has been sent.
    "during",  # The receiver has the call, and acts on it after the runner has gone.
    "overdue",  # The receiver has the call, and gets to it only after the run has gone on.
    "after",  # The receiver has answered, and the answer is not yet recorded.
]


class Case(NamedTuple):
    tool: str
    point: str

    @property
    def task(self):
        return f"{self.tool}-{self.point}"

    @property
    def gate(self):
        if self.point == "model":
            return self.task, 0
        return ("during", self.task) if self.point in ("during", "overdue") else self.task

    @property
    def needs_a_person(self):
        return self.tool in ("write", "irreversible") and self.point not in ("model", "authorize")


CASES = [Case(tool, point) for tool in TOOLS for point in POINTS]


async def see_through(stack, case, run):
    """Play the person, who looks at the receiver. Return whether one was needed."""
    client, parked = stack.acme.client, False

    async def has_ended():
        nonlocal parked
        status = (await client.status(run)).status
        if status == "outcome_unknown":
            parked = True
            happened = "applied" in stack.receiver.fates(case.task)
            try:
                await client.resolve(run, "happened" if happened else "not_happened", "By hand.")
            except Conflict:  # Until its deadline, the call may yet land.
                assert not happened
        return status in ("completed", "failed")

    await eventually(has_ended, timeout=90, interval=0.2)
    return parked


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
async def test_a_write_happens_once_wherever_its_runner_is_lost(stack_with, fault):
    async with stack_with(runner=QUICK, tool_timeout=6) as stack:
        receiver, gates = stack.receiver, stack.gates
        first = await stack.serve("runner")
        await stack.acme.submit("warm")
        await stack.all_answered()
        gates.arm(*(case.gate for case in CASES))
        runs = await asyncio.gather(
            *(stack.acme.submit(c.task, step(c.tool, c.task, hold=c.point)) for c in CASES)
        )
        await eventually(gates.all_reached)
        for case, run in zip(CASES, runs, strict=True):
            if case.point == "authorize":  # A reply waits a moment to share the intent's append.
                await eventually(partial(stack.acme.facts, run, MODEL_REPLIED))
        first.signal(signal.Signals[fault])
        gates.open(*(case.gate for case in CASES if case.point == "during"))

        await stack.serve("runner")
        parked = await asyncio.gather(*map(see_through, [stack] * len(CASES), CASES, runs))
        await stack.all_answered()
        asked = stack.model.asked.copy()
        gates.open()
        # Calls that come now: those that the receiver sat on, and those that a thawed runner sends.
        stragglers = ["overdue", "before"] if fault == "SIGSTOP" else ["overdue"]
        first.signal(signal.SIGCONT)
        await eventually(
            lambda: all(len(receiver.fates(c.task)) > 1 for c in CASES if c.point in stragglers)
        )
        assert first.stop() == (0 if fault == "SIGSTOP" else -signal.SIGKILL)

        await stack.audit(
            f"{fault} at {len(POINTS)} points of {len(TOOLS)} tools", parked=sum(parked)
        )
        assert stack.model.asked == asked
        assert stack.model.repeated() == {(c.task, 0) for c in CASES if c.point == "model"}
        for case, was_parked in zip(CASES, parked, strict=True):
            result = stack.acme.results[case.task]
            assert (ending(result), was_parked) == ("completed", case.needs_a_person), case
            if case.tool != "read":
                assert receiver.fates(case.task).count("applied") == 1, case
                assert [effect["status"] for effect in result["effects"]] == ["done"], case


@sized("suite, runs", short=(None, 10), trixie=("trixie", 200), sid=("sid", 200))
async def test_another_runner_finishes_a_killed_one_s_runs_and_repeats_no_completed_step(
    stack_with, use_debian_nats, suite, runs
):
    if suite:
        use_debian_nats(suite)
    async with stack_with(**{"nodes": 3} if suite else {"runner": QUICK}) as stack:
        first = await stack.serve("runner")
        tasks = [f"task-{number}" for number in range(runs)]
        in_flight = {(task, 2) for task in tasks}
        stack.gates.arm(*in_flight)
        for task in tasks:
            calls = [step(tool, f"{task}.{n}") for n, tool in enumerate(["read", "write", "write"])]
            await stack.acme.publish(task, *calls)
        await eventually(stack.gates.all_reached)
        await stack.serve("runner")

        first.kill()
        killed = time.monotonic()
        stack.gates.open()
        await eventually(lambda: stack.model.repeated() >= in_flight)
        resumed = time.monotonic() - killed

        await stack.audit(
            f"A runner killed under {runs} runs, on {stack.servers}",
            **{"seconds until all had resumed": round(resumed, 1)},
        )
        assert set(map(ending, stack.acme.results.values())) == {"completed"}
        assert stack.model.repeated() == in_flight
        assert len(stack.receiver.log) == 3 * runs
        assert not suite or resumed < 10


async def test_a_business_key_holds_across_concurrent_resubmitted_and_killed_tasks(stack_with):
    def pay(task, order, **arguments):
        return stack.acme.submit(task, step("write_keyed_reconciled", order, **arguments))

    async with stack_with(runner=QUICK, tool_timeout=3) as stack:
        first = await stack.serve("runner")
        points = ["before", "after"]
        stack.gates.arm(*points)
        await asyncio.gather(*(pay(f"killed-{point}", point, hold=point) for point in points))
        await eventually(stack.gates.all_reached)
        first.kill()
        await stack.runners(2)
        orders = [*points, "calm"]
        await asyncio.gather(*(pay(f"{order}-{n}", order) for order in orders for n in range(10)))
        await stack.all_answered()
        await asyncio.gather(*(pay(f"{order}-again", order) for order in orders))

        await stack.audit("Three business keys, each wanted by a dozen tasks")
        assert sorted(write.operation for write in stack.receiver.writes()) == sorted(orders)
        for task, result in stack.acme.results.items():
            [effect] = result["effects"]
            assert (ending(result), effect["status"]) == ("completed", "done")
            assert effect.get("reused") or not task.endswith("again")
