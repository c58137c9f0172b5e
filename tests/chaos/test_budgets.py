"""A ceiling against the provider's own bill, when many runs want it at once."""

import asyncio

from tailrace_schemas.events import MODEL_REQUESTED
from tailrace_schemas.money import to_nanos, to_usd
from tests.chaos.sizes import sized
from tests.chaos.stack import ending
from tests.support.waiting import eventually

TALK = {"agent": "talker", "words": 200}


async def set_budget(stack, nanos):
    usd = stack.settings["tenants"]["acme"]["budget"]["usd"] = to_usd(nanos)
    await stack.operate("budget", "set", usd, "--tenant", "acme")


@sized("runs", short=150, full=500)
async def test_concurrent_runs_use_most_of_a_budget_for_fifty_and_never_pass_it(stack_with, runs):
    async with stack_with(tenants={"acme": {"max_running": runs}}) as stack:
        await stack.runners(2)
        await stack.acme.submit("task-one", **TALK)
        await stack.all_answered()
        one_run = stack.model.bill.nanos
        await set_budget(stack, 51 * one_run)

        tasks = [f"task-{number:03}" for number in range(runs)]
        stack.gates.arm(*((task, 0) for task in tasks))
        await asyncio.gather(*(stack.acme.publish(task, **TALK) for task in tasks))

        async def all_are_running():
            return len((await stack.acme.client.runs(status="running", limit=500)).runs) == runs

        await eventually(all_are_running, interval=0.2)
        stack.gates.remove_all()
        await stack.all_answered()

        used = (stack.model.bill.nanos - one_run) / (50 * one_run)
        await stack.audit(f"{runs} runs at once on a budget for 50", used=f"{used:.0%}")
        assert 0.9 <= used <= 1
        assert set(map(ending, stack.acme.results.values())) == {"completed", "budget_exceeded"}


async def test_after_a_failed_a_cancelled_and_a_killed_call_the_next_is_admitted(stack_with):
    async def leave_room_for_one_call():
        await set_budget(stack, await stack.spent("acme") + hold * 3 // 2)

    async def held_at_the_model(task):
        stack.gates.arm((task, 0))
        run = await product.submit(task, **TALK)
        await eventually(stack.gates.all_reached)
        return run

    async with stack_with(runner={"ack_wait": 2}) as stack:
        product, runner = stack.acme, await stack.serve("runner")
        events = product.client.events(await product.submit("first", **TALK))
        [hold] = [to_nanos(e.data.held.usd) async for e in events if e.type == MODEL_REQUESTED]

        # A call that was refused costs nothing, so its hold must come back whole.
        await leave_room_for_one_call()
        await product.submit("failed", error=400, **TALK)
        assert ending(await product.result("failed")) == "model_rejected"
        cancelled = await held_at_the_model("cancelled")

        # These two are charged in full. A hold that stayed as well would leave no room.
        await product.client.cancel(cancelled)
        await leave_room_for_one_call()
        await held_at_the_model("killed")
        runner.kill()
        await set_budget(stack, await stack.spent("acme") + hold * 5 // 2)
        stack.gates.open()
        await stack.serve("runner")
        assert ending(await product.result("killed")) == "completed"

        await leave_room_for_one_call()
        await product.submit("last", **TALK)
        assert ending(await product.result("last")) == "completed"
        await stack.audit("Failed, cancelled and killed calls on a budget with room for one")
