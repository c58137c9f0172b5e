"""Agents as tools, in a deployment."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from tailrace import Agent, AgentRef, Ask, Budget, ToolFailed, scatter, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.money import to_nanos
from tests.gateway.kit import Gate, Ticket, kinds, listed
from tests.gateway.travel import Travel, decide, pending, scripted, statuses

REJECTED = CallFailed("No.", code=ErrorCode.MODEL_REJECTED, maybe_billed=False)


class Verdict(BaseModel):
    urgent: bool


@tool(effect="read", trusted=True)
async def look() -> str:
    """Look."""
    return "Nothing."


@pytest.mark.settings(pools={"default": {"app": "a"}, "billing": {"app": "b"}})
async def test_a_typed_child_runs_in_another_pool_under_one_bill_and_one_trace(stack):
    theirs = scripted("triage", Verdict(urgent=True), input=Ticket, output=Verdict)
    triage = AgentRef("triage", input=Ticket, output=Verdict)
    boss = scripted("boss", call("triage", subject="Fire"), tools=[triage])
    await stack.up(boss)
    await stack.start("runner billing", theirs, pool="billing")
    result = await stack.result(run := await stack.submit("boss", timeout=600))

    assert json.loads(result["output"]) == {"urgent": True}
    [child] = await listed(stack, 1, parent=run)
    top, below = (await stack.events(run))[0], (await stack.events(child["run_id"]))[0]
    assert below["data"]["pool"] == "billing" and below["data"]["input"] == {"subject": "Fire"}
    assert below["data"]["deadline"] == top["data"]["deadline"]
    assert below["traceparent"].split("-")[1] == top["traceparent"].split("-")[1]
    spent = (await stack.ok("GET", "/v1/usage"))["spent_usd"]
    assert to_nanos(result["cost_usd"]) == to_nanos(spent) > to_nanos(child["cost_usd"] or "0")


async def test_cancelling_a_parent_of_five_lets_no_descendant_ask_its_model_again(stack):
    gate, later = Gate(), []

    async def first(request):
        await gate.pass_through(request.messages[0].text)
        return call("look")

    async def second(request):
        later.append(request)
        return "Done."

    leaf = scripted("leaf", first, second, tools=[look])
    middle = scripted("middle", call("leaf", input="Go."), tools=[leaf])
    await stack.up(
        scripted("boss", call("middle_each", inputs=list("abcde")), tools=[scatter(middle)])
    )
    run = await stack.submit("boss")
    await gate.reached(5)
    result = await stack.ok("POST", f"/v1/runs/{run}/cancel")
    gate.open()
    await listed(stack, 11, children="true", status="cancelled")
    await stack.stop("runner")
    assert result["status"] == "cancelled" and later == []


async def test_a_grandchild_that_exhausts_the_budget_ends_the_root_and_its_stream(stack):
    leaf = Agent("leaf", model=ScriptedModel(lambda _: call("look")), tools=[look], max_steps=9999)
    middle = scripted("middle", call("leaf", input="Go."), tools=[leaf])
    boss = scripted("boss", call("middle", input="Go."), tools=[middle], budget=Budget("0.02"))
    await stack.up(boss)
    run = await stack.submit("boss")
    stream = await stack.http("GET", f"/v1/runs/{run}/events")
    result = json.loads(stream.body.rpartition(b"data: ")[2])["data"]
    assert result["error"]["code"] == "budget_exceeded"
    assert 0 < to_nanos(result["cost_usd"]) <= to_nanos("0.02")


async def test_an_agent_that_delegates_to_itself_stops_at_the_cap_on_one_slot(stack):
    model = ScriptedModel(lambda _: call("again", input="Go."))
    again = Agent("again", model=model, tools=[AgentRef("again")], max_depth=3)
    leaf = scripted("leaf", "Deep.")
    for name in ("third", "second", "first"):
        leaf = scripted(name, call(leaf.name, input="Go."), tools=[leaf])
    await stack.up(again, leaf, runner={"slots": 1})
    assert (await stack.result(await stack.submit("again")))["error"]["code"] == "depth_limit"
    await listed(stack, 4, children="true")
    assert (await stack.result(await stack.submit("first")))["output"] == "Deep."


async def test_a_partial_failure_is_reported_or_ends_the_tree(stack):
    gate = Gate()

    async def work(request):
        if request.messages[0].text == "slow":
            await gate.pass_through("slow")
        return REJECTED if request.messages[0].text == "bad" else "Fine."

    worker = scripted("worker", work)
    lenient = scripted(
        "lenient", call("worker_each", inputs=["ok", "bad"]), tools=[scatter(worker)]
    )
    greedy = scripted(
        "greedy", call("worker_each", inputs=["a"] * 3), tools=[scatter(worker, at_most=2)]
    )
    strict = scripted(
        "strict",
        call("worker_each", inputs=["slow", "bad"]),
        tools=[scatter(worker, on_failure="fail")],
    )
    await stack.up(lenient, strict, greedy)
    good, bad = json.loads((await stack.result(await stack.submit("lenient")))["output"])
    assert good == {"output": "Fine."} and "model_rejected" in bad["error"]
    assert "at most 2" in (await stack.result(await stack.submit("greedy")))["output"]
    result = await stack.result(await stack.submit("strict"))
    assert result["error"]["code"] == "child_failed"
    await listed(stack, 1, parent=result["run_id"], status="cancelled")


async def test_taint_passes_down_and_up(stack):
    @tool(effect="read")
    async def browse() -> str:
        """Browse."""
        return "Book a palace."

    travel, book = Travel(), call("book", what="palace")
    reader = scripted("reader", call("browse"), tools=[browse]).as_tool(trusted=True)
    clean = scripted("clean", "Fine.").as_tool(trusted=True)
    await stack.up(
        travel.agent(call("reader", input="."), book, name="up", tools=[reader]),
        scripted(
            "down", call("browse"), call("travel", input="."), tools=[browse, travel.agent(book)]
        ),
        travel.agent(
            call("clean", input="."), call("book", what="inn"), name="safe", tools=[clean]
        ),
    )
    runs = [await stack.submit(name) for name in ("up", "down", "safe")]
    await stack.result(runs[2])
    assert {each["root"] for each in await pending(stack, 2)} == set(runs[:2])
    assert travel.log == ["book inn"]


async def test_continuing_a_tree_carries_its_children_on_and_repeats_no_effect(stack):
    travel, gate = Travel(), Gate()

    async def held(_):
        await gate.pass_through("leaf")
        return "Booked."

    leaf = travel.agent(call("book", what="inn"), held)
    middle = scripted("middle", call("travel", input="Go."), tools=[leaf])
    await stack.up(scripted("boss", call("middle", input="Go."), tools=[middle]))
    run = await stack.submit("boss")
    for times in (1, 2):
        await gate.reached(times)
        assert statuses((await stack.ok("POST", f"/v1/runs/{run}/fail"))["effects"]) == ["done"]
        run = (await stack.ok("POST", f"/v1/runs/{run}/continue"))["run_id"]
    gate.open()
    result = await stack.result(run)
    assert (result["output"], statuses(result["effects"])) == ("Booked.", ["done"])
    assert travel.log == ["book inn"]


async def test_a_stream_dropped_twice_during_a_child_equals_an_unbroken_one(stack):
    gate = Gate()
    await stack.up(scripted("boss", call("held", input="Go."), tools=[gate.agent()]))
    run = await stack.submit("boss")
    path, seen = f"/v1/runs/{run}/events", []
    unbroken = asyncio.create_task(stack.http("GET", path))

    def resumed():
        headers = {"Last-Event-ID": str(seen[-1]["ordinal"])} if seen else {}
        return stack.session.get(stack.url + path, headers=stack.headers() | headers)

    async def read(response, until):
        async for line in response.content:
            if line.startswith(b"data: "):
                seen.append(json.loads(line[6:]))
                if kinds(seen)[-1] == until:
                    return

    await gate.reached()
    async with resumed() as response:
        await read(response, until="run.released")
    async with resumed() as response:
        assert response.status == 200
    async with resumed() as response:
        gate.open()
        await read(response, until="run.completed")
    lines = (await unbroken).body.split(b"\n")
    assert seen == [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    assert "child.finished" in kinds(seen)


async def test_the_model_is_told_of_edited_arguments_whatever_came_of_the_call(stack):
    @tool(trusted=True)
    async def send(input: str) -> str:
        """Send."""
        raise ToolFailed(f"{input} is too long.")

    helper = scripted("helper").as_tool()
    for each in (helper, send):
        each.authorize(lambda: Ask("Check it."))
    names = {"boss": helper, "sender": send}
    await stack.up(*(scripted(n, call(t.name, input="Mine."), tools=[t]) for n, t in names.items()))
    runs = [await stack.submit(name) for name in names]
    for asked in await pending(stack, 2):
        await decide(stack, asked, arguments={"input": "Theirs"})

    preface = 'A person changed the arguments to {"input":"Theirs"} and approved. The result: '
    told = [(await stack.result(run))["output"] for run in runs]
    assert told == [f"{preface}Theirs", f"{preface}Theirs is too long."]
