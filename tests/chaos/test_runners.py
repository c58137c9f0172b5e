"""Runners that are slow, are replaced, or are taken down by their own runs."""

import pytest

from tailrace_schemas.events import RUN_CLAIMED
from tests.chaos.product import step
from tests.chaos.sizes import sized
from tests.chaos.stack import ending
from tests.support.waiting import eventually


@sized("ack_wait", short=2, default=6)
async def test_a_tool_that_outlasts_three_ack_deadlines_runs_once(stack_with, ack_wait):
    async with stack_with(runner={"ack_wait": ack_wait}) as stack:
        await stack.runners(2)
        runs = {}
        for tool in ("slow_async", "slow_blocking", "slow_on_the_loop"):
            runs[tool] = await stack.acme.submit(tool, step(tool, tool, seconds=3.5 * ack_wait))
            await eventually(lambda tool=tool: stack.receiver.fates(tool))

        await stack.audit(f"Three tools that take {3.5 * ack_wait:g} s, with two runners")
        for tool, run in runs.items():
            assert ending(stack.acme.results[tool]) == "completed"
            assert stack.receiver.fates(tool) == ["applied"]
            assert len(await stack.acme.facts(run, RUN_CLAIMED)) == 1


@sized("runs", short=40, full=200)
async def test_replacing_every_runner_repeats_no_model_call(stack_with, runs):
    # So long an ack_wait that no run could be saved by a redelivery.
    async with stack_with(runner={"ack_wait": 600}) as stack:
        old = await stack.runners(2)
        tasks = [f"task-{number}" for number in range(runs)]
        # Half are held in a model call, and half in a write.
        stack.gates.arm(*((task, 1) for task in tasks[::2]))
        stack.gates.arm(*(("during", f"{task}.1") for task in tasks[1::2]))
        ids = [
            await stack.acme.submit(task, *(step("write", f"{task}.{n}") for n in range(3)))
            for task in tasks
        ]
        await eventually(stack.gates.all_reached)
        await stack.runners(2)
        for runner in old:
            runner.ask_to_stop()
        await eventually(lambda: all("Draining" in runner.output() for runner in old))
        stack.gates.open()
        await eventually(lambda: [runner.exit_code for runner in old] == [0, 0])

        await stack.audit(f"Every runner replaced under {runs} live runs")
        assert set(map(ending, stack.acme.results.values())) == {"completed"}
        assert not stack.model.repeated()
        assert len(stack.receiver.log) == 3 * runs
        assert await stack.spent("acme") == stack.model.bill.nanos
        for run in ids:
            assert [claim.delivery for claim in await stack.acme.facts(run, RUN_CLAIMED)] == [1, 1]


async def test_a_run_that_keeps_killing_its_runner_fails_and_its_neighbours_complete(stack_with):
    async with stack_with(runner={"ack_wait": 1}, tool_timeout=2) as stack:
        runners = [await stack.serve("runner")]
        neighbours = [f"neighbour-{number}" for number in range(10)]
        stack.gates.arm(*((task, 0) for task in neighbours[::2]), *neighbours[1::2])
        for task in neighbours:
            await stack.acme.submit(task, step("write_reconciled", task, hold="after"), seconds=0.2)
        await eventually(stack.gates.all_reached)
        await stack.acme.submit("poison", ("misbehave", {"how": "kill"}))

        def is_over():
            if runners[-1].exit_code is not None:
                runners.append(stack.deployment.spawn("serve", "runner"))
            return not stack.unanswered()

        await eventually(is_over, timeout=100)
        await stack.audit("A run that kills its runner", **{"runners killed": len(runners) - 1})
        endings = {task: ending(result) for task, result in stack.acme.results.items()}
        assert endings == {"poison": "runner_crashed", **dict.fromkeys(neighbours, "completed")}
        assert "misbehave" in stack.acme.results["poison"]["error"]["message"]


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_steady_stream_of_killers_does_not_fail_a_slow_neighbour(stack_with):
    async with stack_with(runner={"ack_wait": 1}) as stack:
        runners, killers = [await stack.serve("runner")], []
        await stack.acme.submit("slow", step("slow_read", "slow", seconds=3))

        async def is_over():
            if runners[-1].exit_code is not None:
                runners.append(stack.deployment.spawn("serve", "runner"))
            if len(killers) < len(stack.receiver.fates("slow")):  # One for each try of its tool.
                poison = "misbehave", {"how": "kill"}
                killers.append(await stack.acme.submit(f"poison-{len(killers)}", poison))
            return "slow" in stack.acme.copies

        await eventually(is_over, timeout=400)
        print(f"\nA slow neighbour outlived {len(killers)} killers and {len(runners) - 1} runners")
        assert ending(stack.acme.results["slow"]) == "completed" and len(killers) > 2


@pytest.mark.parametrize("how", ["block", "hold the interpreter"])
async def test_a_runner_whose_event_loop_is_frozen_exits_and_says_where(stack_with, how):
    async with stack_with(runner={"ack_wait": 1, "frozen_after": 2}) as stack:
        first = await stack.serve("runner")
        stack.gates.arm(("neighbour", 0))
        await stack.acme.submit("neighbour")
        await eventually(stack.gates.all_reached)
        culprit = await stack.acme.submit("culprit", ("misbehave", {"how": how}))
        await eventually(lambda: first.exit_code)
        assert "in misbehave" in first.output()

        await stack.acme.client.cancel(culprit)
        await stack.serve("runner")
        assert ending(await stack.acme.result("neighbour")) == "completed"
