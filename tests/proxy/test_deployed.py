"""The model proxy in a deployment: the ledger, handovers, the stop switch and cancelling."""

import asyncio
from contextlib import suppress

import pytest

from tailrace import Program, step
from tailrace_schemas.money import to_nanos
from tests.proxy.clients import STATUS_ERRORS, lending
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.waiting import eventually


async def up(stack, fake, *agents):
    stack.models = {"smart": fake.config()}
    await stack.up(*agents, models=stack.models)


async def spent(stack):
    async def settled():
        usage = await stack.ok("GET", "/v1/usage")
        assert to_nanos(usage["held_usd"]) == 0
        return to_nanos(usage["spent_usd"])

    return await eventually(settled)


async def test_a_parents_budget_stops_the_client_and_the_ledger_is_the_bill(stack):
    async def work(client, _):
        while True:
            await client.say("More.", stream=True)

    child = lending(work)

    def steps(given):
        return (yield from step("foreign", given))

    parent = Program("parent", steps, tools=[child.as_tool(on_failure="fail")])
    async with FakeAnthropic(lambda _: "word " * 100) as fake:
        await up(stack, fake, parent, child)
        result = await stack.result(await stack.submit("parent", budget="0.04"))
    assert result["error"]["code"] == "budget_exceeded" and fake.bill.calls > 1
    assert await spent(stack) == to_nanos(result["cost_usd"]) == fake.bill.nanos <= 40_000_000


async def test_a_lost_runner_loses_no_cost(stack):
    async def script(_):
        return await asyncio.Event().wait() if len(fake.requests) == 2 else "Done."

    async def work(client, _):
        await client.say("One.")
        return await client.say("Two.")

    async with FakeAnthropic(script) as fake:
        await up(stack, fake, lending(work))
        run = await stack.submit("foreign")
        await eventually(lambda: len(fake.requests) == 2)
        await stack.stop("runner")
        await stack.start("runner", models=stack.models)
        result = await stack.result(run)
    charges = [e["data"]["charge"] for e in await stack.events(run) if ".answered" in e["type"]]
    exact = [to_nanos(each["usd"]) for each in charges if not each.get("estimated")]
    assert (result["output"], len(charges), sum(exact)) == ("Done.", 4, fake.bill.nanos)
    assert await spent(stack) == to_nanos(result["cost_usd"]) > fake.bill.nanos


async def test_the_stop_switch_revokes_the_token_and_the_run_goes_on_later(stack):
    refusals = []

    async def work(client, _):
        while not refusals:
            try:
                await client.say("More.")
            except STATUS_ERRORS as error:
                refusals.append(error.status_code)
                raise
        return "Resumed."

    async with FakeAnthropic(lambda _: "Yes.") as fake:
        await up(stack, fake, lending(work, retries=0))
        run = await stack.submit("foreign")
        await eventually(lambda: fake.requests)
        await stack.ok("POST", "/v1/switches", {}, who="operator")
        await stack.reaches(run, "waiting")
        await stack.ok("DELETE", "/v1/switches", who="operator")
        result = await stack.result(run)
    assert (refusals, result["output"]) == ([403], "Resumed.")
    assert await spent(stack) == fake.bill.nanos


async def test_no_call_follows_a_cancel_even_if_the_tool_ignores_it(stack):
    lent, ended = [], asyncio.Event()

    async def work(client, _):
        await client.say("One.")
        lent.append(client)
        while not ended.is_set():
            with suppress(asyncio.CancelledError):
                await ended.wait()

    async with FakeAnthropic(lambda _: "Yes.") as fake:
        await up(stack, fake, lending(work))
        run = await stack.submit("foreign")
        (client,) = await eventually(lambda: lent)
        try:
            result = await stack.ok("POST", f"/v1/runs/{run}/cancel", {})
            # Said from here, since the cancel may reach the tool's own task at any time.
            with pytest.raises(Exception, match=r"revoked|Connection"):
                await client.say("Two.")
        finally:
            ended.set()
    assert len(fake.requests) == 1
    assert await spent(stack) == to_nanos(result["cost_usd"]) >= fake.bill.nanos
