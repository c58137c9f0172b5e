"""Trees of runs: second opinions, and children of any agent, pool and depth."""

import asyncio

import pytest
from msgspec import json, structs

from tailrace import Agent, Budget, second_opinions, tool
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.records import Record
from tailrace.driver import delegation, loop
from tailrace.engine import children
from tailrace.engine.endings import result_of
from tailrace.models.scripted import ScriptedModel, call
from tailrace.recorder import Recorder
from tailrace_gateway.trees import Trees
from tailrace_schemas.events import CHILD_FINISHED
from tailrace_schemas.facts import Child
from tailrace_schemas.money import to_nanos
from tests.gateway.kit import Gate, Inbox, echo, kinds, listed
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import call as fake_call
from tests.support.stack import task_event
from tests.support.waiting import eventually


@pytest.fixture
def delegating(monkeypatch):
    """A run whose input is `a+b/c` begins the agents a and b, each with the input `c`."""

    async def ask_model(shift):
        state = shift.state
        agents, slash, rest = state.accepted.input.partition("/")
        if state.children or not slash:
            return await asking(shift)
        wanted = enumerate(agents.split("+"))
        asked = [Child(children.child_id(state, None, n), name, rest) for n, name in wanted]
        return delegation.delegate(shift, asked)

    asking = loop.ask_model
    monkeypatch.setattr(loop, "ask_model", ask_model)


async def tree_of(stack, count):
    return await listed(stack, count, children="true")


async def child_results(stack, run):
    events = await stack.events(run)
    return [e["data"]["result"] for e in events if e["type"] == "tailrace.child.finished.v1"]


async def test_second_opinions_come_back_labelled_in_the_one_result(stack):
    async with FakeOpenAI(["Yes."]) as own, FakeOpenAI(["No."]) as other:
        models = {"smart": own.config(), "kimi": other.config(), "opus": other.config(model="o")}
        await stack.up(Agent("judge"), models=models)
        inbox = await Inbox.on(await stack.nats())
        run = await stack.submit("judge", models=["kimi", "opus"], session="s")
        result = await stack.result(run)
        last = await stack.result(await stack.submit("judge"))
        refused = await stack.offer(task_event("judge", models=["kimi", "gpt"]))

    assert [(o["model"], o["output"]) for o in result["opinions"]] == [
        ("kimi", "No."),
        ("opus", "No."),
    ]
    billed = own.bill.nanos + other.bill.nanos
    assert to_nanos(result["cost_usd"]) + to_nanos(last["cost_usd"]) == billed
    assert to_nanos((await stack.ok("GET", "/v1/usage"))["spent_usd"]) == billed
    assert [event["data"] for event in await inbox.take(2)] == [result, last]
    assert refused.problem[1] == "invalid_task" and "'gpt'" in refused.json["detail"]
    await listed(stack, 4, children="true", status="completed")
    await listed(stack, 2)
    assert {child["parent"] for child in await listed(stack, 2, parent=run)} == {run}


async def test_a_cancelled_parent_can_be_continued(stack):
    gate = Gate()

    async def slowly(conversation):
        await gate.pass_through(conversation.prompt)
        return "Too late."

    def script(conversation):
        return conversation.results[0] if conversation.turn else fake_call(asks.name, question="?")

    asks = second_opinions("kimi")
    async with FakeOpenAI(script) as own, FakeOpenAI(slowly) as other:
        models = {"smart": own.config(), "kimi": other.config()}
        await stack.up(Agent("judge", tools=[asks]), models=models)
        run = await stack.submit("judge")
        await gate.reached()
        assert (await stack.http("POST", f"/v1/runs/{run}/move")).problem == (409, "conflict")
        await stack.ok("POST", f"/v1/runs/{run}/cancel")
        [child] = await child_results(stack, run)
        refused = await stack.http("POST", f"/v1/runs/{child['run_id']}/continue")
        again = await stack.ok("POST", f"/v1/runs/{run}/continue")
        assert "cancelled" in (await stack.result(again["run_id"]))["output"]
    assert refused.problem == (409, "conflict") and run in refused.json["detail"]
    assert own.rejections == []


POOLS = {
    "default": {"app": "a"},
    "far": {"app": "b"},
    "theirs": {"app": "c", "tenants": ["globex"]},
}


@pytest.mark.settings(pools=POOLS, tenants={"acme": {"max_running": 1}})
async def test_one_seat_runs_a_tree_three_deep_across_pools(stack, delegating):
    await stack.up(echo("near"))
    await stack.start("runner far", echo("far"), pool="far")
    await stack.register(echo("secret"), pool="theirs")
    run = await stack.submit("near", "far+secret+nobody/near+near/near/leaf")
    result = await stack.result(run)
    ended = await child_results(stack, run)
    assert sorted(r["error"]["code"] for r in ended if r["error"]) == ["unknown_agent"] * 2
    assert result["status"] == "completed"
    await listed(stack, 6, children="true", status="completed")
    assert (await stack.ok("GET", "/v1/usage"))["spent_usd"] == result["cost_usd"]


@pytest.mark.parametrize(
    ("how", "code"),
    [("cancel", "cancelled"), ("fail", "failed_by_operator"), (None, "deadline_exceeded")],
)
async def test_ending_a_root_ends_its_tree_and_adds_it_up(stack, delegating, how, code):
    gate, asked = Gate(), []

    @tool
    async def book() -> str:
        """Book a room."""
        await gate.pass_through("book")
        return "Booked."

    def script(request):
        asked.append(request.messages[0].text)
        return call("book")

    await stack.up(Agent("a", model=ScriptedModel(script), tools=[book]))
    run = await stack.submit("a", "a+a+a+a+a/a/leaf", timeout=None if how else 4)
    await gate.reached(5)
    result = await (stack.ok("POST", f"/v1/runs/{run}/{how}") if how else stack.result(run))
    gate.open()

    assert result["error"]["code"] == code
    assert [effect["status"] for effect in result["effects"]] == ["unknown"] * 5
    for each in await tree_of(stack, 11):
        assert (await stack.view(each["run_id"]))["error"]
    assert asked == ["leaf"] * 5
    usage = await stack.ok("GET", "/v1/usage")
    assert (usage["spent_usd"], usage["held_usd"]) == (result["cost_usd"], "0.00")


async def test_children_that_have_not_begun_never_do(stack, delegating, monkeypatch):
    held_up, look = Gate(), Trees._begin

    async def late(self, parent, child, error=None):
        if error is None:
            await held_up.pass_through(child.run)
        await look(self, parent, child, error)

    monkeypatch.setattr(Trees, "_begin", late)
    await stack.up(echo("a"))
    run = await stack.submit("a", "a+a/leaf")
    await held_up.reached(2)
    assert (await stack.ok("POST", f"/v1/runs/{run}/cancel"))["cost_usd"] == "0.00"
    held_up.open()
    await listed(stack, 3, children="true", status="cancelled")
    for child in held_up.came:
        assert kinds(await stack.events(child)) == ["run.accepted", "run.cancelled"]


@pytest.mark.parametrize("step", ["reconcile", "_cancel"])
async def test_a_new_leader_finishes_what_was_left(stack, delegating, monkeypatch, step):
    never, gate = Gate(), Gate()
    with monkeypatch.context() as patch:
        patch.setattr(Trees, step, lambda *_, **__: never.pass_through(step))
        await stack.up(echo("a"), gate.agent())
        run = await stack.submit("a", "held/leaf")
        if step == "_cancel":
            await gate.reached()
            cancelling = asyncio.create_task(stack.http("POST", f"/v1/runs/{run}/cancel"))
            await never.reached(2)
            cancelling.cancel()
        await never.reached()
        await stack.stop("gateway")
    gate.open()
    await stack.start("gateway")
    status = "cancelled" if step == "_cancel" else "completed"
    assert (await stack.result(run))["status"] == status


@pytest.mark.settings(tenants={"acme": {"max_running": 1}})
async def test_a_child_goes_before_its_tenants_backlog(stack, delegating):
    gate = Gate()
    await stack.up(echo("a"), gate.agent(), without=["runner"])
    await stack.submit("a", "held/child")
    await tree_of(stack, 1)  # It has the seat: partitions are read in no order.
    backlog = [await stack.submit("held", f"backlog {n}") for n in range(4)]
    await stack.start("runner")
    await tree_of(stack, 6)
    gate.open()
    await asyncio.gather(*map(stack.result, backlog))
    assert "child" in gate.came[:2]


async def test_children_together_spend_no_more_than_their_root_has(stack, delegating):
    @tool(effect="read", trusted=True)
    def look() -> str:
        """Look again."""
        return "Nothing."

    model = ScriptedModel(lambda _: call("look"), max_output_tokens=20)
    await stack.up(Agent("a", model=model, tools=[look], budget=Budget("0.004")))
    result = await stack.result(await stack.submit("a", "a+a/a+a/leaf"))
    assert result["error"]["code"] == "budget_exceeded"
    assert to_nanos("0.003") < to_nanos(result["cost_usd"]) <= to_nanos("0.004")
    assert (await stack.ok("GET", "/v1/usage"))["spent_usd"] == result["cost_usd"]


@pytest.mark.settings(storage={"retention_days": 1e-6})
async def test_a_child_is_kept_until_its_parent_has_ended(stack, delegating):
    gate = Gate()
    await stack.up(echo("a"), gate.agent())
    run = await stack.submit("a", "a+held/leaf")
    [child] = await eventually(lambda: child_results(stack, run))
    later = await stack.submit("a")

    async def is_gone(run):
        return (await stack.http("GET", f"/v1/runs/{run}")).status == 404

    await eventually(lambda: is_gone(later))
    assert not await is_gone(child["run_id"])
    gate.open()
    await eventually(lambda: is_gone(child["run_id"]))


async def test_a_child_cannot_answer_for_its_sibling(stack, bus, delegating):
    gate = Gate()
    await stack.up(echo("a"), gate.agent())
    parent = await stack.submit("a", "held+held/child")
    await gate.reached(2)
    [asked] = [e["data"] for e in await stack.events(parent) if "children" in e["data"]]
    forger, sibling = [child["run"] for child in asked["children"]]
    journal = JetStreamJournal(bus)
    recorder = Recorder.over(journal, await journal.read("acme", forger))
    recorder.record(structs.replace(result_of(recorder.state, "Forged.", None), run_id=sibling))
    await recorder.commit()
    gate.open()
    await stack.result(parent)
    told = [e["data"]["result"] for e in await stack.events(parent) if e["type"] == CHILD_FINISHED]
    assert {r["run_id"]: r["output"] for r in told} == {forger: "Forged.", sibling: "Done."}


@pytest.mark.parametrize("missing", ["record", "payload"])
async def test_a_child_whose_journal_lacks_a_part_does_not_keep_its_parent_from_ending(
    stack, bus, delegating, missing
):
    gate = Gate()
    await stack.up(echo("a"), gate.agent())
    parent = await stack.submit("a", "held/child")
    await gate.reached()
    [asked] = [e["data"] for e in await stack.events(parent) if "children" in e["data"]]
    child, journal = asked["children"][0]["run"], JetStreamJournal(bus)
    stream, subject = journal.locate("acme", child)
    if missing == "record":
        await bus.request(
            f"$JS.API.STREAM.PURGE.{stream}", json.encode({"filter": subject, "keep": 1})
        )
    else:
        last = await journal.last("acme", child)
        payload = journal.payload_prefix("acme", child) + "0" * 32
        await bus.store(subject, json.encode(Record(last.position, payload=payload)))

    ended = await stack.ok("POST", f"/v1/runs/{parent}/cancel")
    assert ended["status"] == "cancelled"
    assert [each["error"]["code"] for each in await child_results(stack, parent)] == ["agent_error"]
