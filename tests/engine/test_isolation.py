"""A run that is accused of killing runners has the process to itself."""

import asyncio

from tailrace import Agent, tool
from tailrace.driver.isolation import Floor
from tailrace.engine import decide
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas.events import RUN_ISOLATED
from tests.gateway.kit import Gate
from tests.support.waiting import eventually


async def test_the_floor_is_given_in_turn_and_a_cancelled_claim_frees_it():
    floor, order = Floor(), []

    async def alone(name):
        async with floor.alone():
            order.append(name)

    async def share():
        await floor.join()
        order.append("newcomer")
        floor.leave()

    await floor.join()
    waiting = [
        asyncio.create_task(each) for each in (alone("gone"), alone("a"), share(), alone("b"))
    ]
    await asyncio.sleep(0)
    waiting[0].cancel()
    await asyncio.wait(waiting[:1])
    assert order == []
    floor.leave()
    await asyncio.wait(waiting)
    assert order == ["a", "newcomer", "b"]


async def test_no_newcomers_tool_runs_beside_an_accused_runs(stack, monkeypatch):
    gate, ran = Gate(), []

    @tool(effect="read")
    async def work(who: str) -> None:
        if who == "accused":
            await gate.pass_through(who)
        ran.append(who)

    def script(request):
        return call("work", who=request.messages[0].text) if len(request.messages) == 1 else "Done."

    joins, join = [], Floor.join
    monkeypatch.setattr(Floor, "join", lambda floor: joins.append(1) or join(floor))
    monkeypatch.setattr(decide, "is_accused", lambda state: state.accepted.input == "accused")
    await stack.up(Agent("a", model=ScriptedModel(script), tools=[work]))
    accused = await stack.submit("a", "accused")
    await gate.reached()
    newcomer = await stack.submit("a", "newcomer")
    await eventually(lambda: joins)
    assert (await stack.view(newcomer))["status"] == "queued"
    gate.open()
    assert [(await stack.result(run))["output"] for run in (accused, newcomer)] == ["Done."] * 2
    assert ran == ["accused", "newcomer"]
    marks = [e["data"]["alone"] for e in await stack.events(accused) if e["type"] == RUN_ISOLATED]
    assert marks[:4] == [True, False, True, False]
