"""Undo where it meets budgets, continuations, forks, business keys and edited approvals."""

from tailrace import Ask, Budget, Client, Decision, ToolRetry, tool
from tailrace.models.scripted import call
from tests.gateway.kit import Gate
from tests.gateway.test_delegation import REJECTED
from tests.gateway.test_undo import book, waits_at
from tests.gateway.travel import Travel, scripted, statuses
from tests.support.servers import TOKENS


async def test_a_call_in_doubt_that_the_budget_cannot_settle_stops_no_other_undo(stack):
    @tool(effect="idempotent", cost="0.60", trusted=True)
    async def insure() -> str:
        """Insure."""
        raise ConnectionError

    insure.undo(lambda: None)
    travel = Travel()
    await stack.up(travel.agent(book("inn"), call("insure"), tools=[insure], budget=Budget("1")))
    result = await stack.result(await stack.submit("travel"))
    assert result["error"]["code"] == "budget_exceeded"
    assert statuses(result["effects"]) == ["undone", "unknown"]


async def test_a_continuation_that_ends_at_once_undoes_what_its_origins_child_did(stack):
    travel, gate = Travel(), Gate()
    leaf = travel.agent(book("inn"), waits_at(gate))
    await stack.up(scripted("boss", call("travel", input="Go."), tools=[leaf]))
    run = await stack.submit("boss")
    await gate.reached()
    await stack.ok("POST", f"/v1/runs/{run}/fail")
    await stack.stop("runner")
    run = (await stack.ok("POST", f"/v1/runs/{run}/continue"))["run_id"]
    await stack.ok("POST", f"/v1/runs/{run}/cancel")
    await stack.start("runner")
    assert statuses((await stack.result(run))["effects"]) == ["undone"]
    assert travel.log == ["book inn", "cancel INN"]


async def test_a_fork_does_anew_what_a_child_of_its_origin_did_and_undid(stack):
    travel, endings = Travel(), ["Done.", REJECTED]

    async def ending(_):
        return endings.pop()

    leaf = travel.agent(book("inn"))
    await stack.up(scripted("boss", call("travel", input="Go."), ending, tools=[leaf]))
    await stack.result(run := await stack.submit("boss"))
    async with Client(stack.url, TOKENS["acme"]) as client:
        await client.result(await client.fork(run, 1))
    assert travel.log == ["book inn", "cancel INN", "book inn"]


async def test_an_edit_after_a_try_that_did_nothing_is_another_operation():
    tried = []

    @tool(key=lambda order: order, retries=1, trusted=True)
    async def refund(order: str) -> str:
        """Refund."""
        tried.append(order)
        if len(tried) == 1:
            raise ToolRetry
        return "Refunded."

    refund.authorize(lambda: not tried or Ask("It was refused once."))
    agent = scripted("clerk", call("refund", order="wrong"), tools=[refund])
    result = await agent.run("Go.", approve=lambda _: Decision("approve", {"order": "right"}))
    assert (tried, [each.key for each in result.effects]) == (["wrong", "right"], ["right"])
