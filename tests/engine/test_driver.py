"""Corners of the driver that the simulation's well-behaved tools do not reach."""

import asyncio

import pytest

from tailrace import Agent, Budget, ToolContext, ToolFailed, tool
from tailrace.budget import RunCeiling
from tailrace.config import Price
from tailrace.errors import OutcomeUnknown
from tailrace.models.scripted import ScriptedModel, call


def free_model(*tools):
    """Makes the given calls in one turn, and then answers."""
    script = [[call(name) for name in tools], "Done."]
    return ScriptedModel(script, price=Price(input="0", output="0"))


async def test_a_tool_that_swallows_a_cancel_does_not_keep_its_run_going():
    started, writes = asyncio.Event(), []

    @tool(effect="read")
    async def stubborn() -> str:
        started.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "Carried on."

    @tool
    async def write() -> None:
        writes.append(1)

    agent = Agent("agent", model=free_model("stubborn", "write"), tools=[stubborn, write])
    running = asyncio.create_task(agent.run("Go."))
    await started.wait()
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled() and not writes


@pytest.mark.parametrize("gives_up", [True, False], ids=["returns", "never-ends"])
async def test_a_write_that_swallows_its_timeout_has_an_unknown_outcome(gives_up, virtual_time):
    test_is_over = asyncio.Event()

    @tool(timeout=0.05)
    async def write() -> str:
        while not test_is_over.is_set():
            try:
                await test_is_over.wait()
            except asyncio.CancelledError:
                if gives_up:
                    break
        return "Could not reach the bank."

    with pytest.raises(OutcomeUnknown) as raised:
        await Agent("agent", model=free_model("write"), tools=[write]).run("Go.")
    test_is_over.set()
    assert [effect.status for effect in raised.value.effects] == ["unknown"]


async def test_false_from_reconcile_is_no_answer(virtual_time):
    @tool(timeout=0.01)
    async def write() -> str:
        raise OSError

    @write.reconcile
    async def find():
        return False

    with pytest.raises(OutcomeUnknown, match="returned False"):
        await Agent("agent", model=free_model("write"), tools=[write]).run("Go.")


async def test_a_cost_reported_by_a_free_tool_is_an_error_and_not_dropped(caplog):
    @tool(effect="read")
    async def look(ctx) -> str:
        ctx.report_cost("50")
        return "Seen."

    await Agent("agent", model=free_model("look"), tools=[look]).run("Go.")
    assert "report_cost needs a tool with cost=" in caplog.text


async def test_a_write_that_was_cut_short_cannot_assert_that_nothing_happened(virtual_time):
    @tool(timeout=0.05)
    async def write() -> None:
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise ToolFailed("No answer.") from None

    with pytest.raises(OutcomeUnknown) as raised:
        await Agent("agent", model=free_model("write"), tools=[write]).run("Go.")
    assert [effect.status for effect in raised.value.result.effects] == ["unknown"]


async def test_a_paid_read_waits_for_the_hold_of_the_read_beside_it():
    refused = asyncio.Event()

    class Watched(RunCeiling):
        async def reserve(self, hold):
            grant = await super().reserve(hold)
            if grant.decision == "refused":
                refused.set()
            return grant

    @tool(effect="read", cost="0.10")
    async def search(ctx: ToolContext) -> str:
        await refused.wait()
        ctx.report_cost("0.01")
        return "Found."

    agent = Agent("agent", model=free_model("search", "search"), tools=[search])
    result = await agent.run("Go.", budget=Budget("0.15"), budget_policy=Watched())
    assert str(result.cost_usd) == "0.02"


async def test_a_failure_in_a_tools_own_task_group_is_only_that_tools_failure():
    """Before Python 3.13 it leaves the tool's task looking as if it were being cancelled."""

    async def fail():
        raise ValueError

    @tool(effect="read")
    async def fan_out() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    result = await Agent("agent", model=free_model("fan_out"), tools=[fan_out]).run("Go.")
    assert result.output == "Done."
    assert asyncio.current_task().cancelling() == 0
