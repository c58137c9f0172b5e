"""Runs that wait for a person."""

import asyncio
import json
from datetime import UTC, datetime

import pytest

from tailrace import Agent, Ask, Client, Waiting, ask_person
from tailrace.models.scripted import call
from tailrace_gateway.approvals import Approvals
from tailrace_schemas import subjects
from tests.gateway.kit import Inbox, kinds, stored
from tests.gateway.travel import Travel, decide, pending, scripted
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

PAY = call("pay", amount=50)


async def key_with(stack, **wanted):
    token = (await stack.ok("POST", "/v1/keys", {"name": "test", **wanted}))["token"]
    return {"headers": {"Authorization": f"Bearer {token}"}}


async def test_approving_twice_while_no_runner_is_up_runs_the_tool_once(stack, bus):
    travel = Travel()
    await stack.up(travel.agent(PAY))
    inbox = await Inbox.on(await stack.nats(), "tailrace.approvals")
    run = await stack.submit("travel", user="ann")
    [asked] = await pending(stack)
    assert (asked["run_id"], asked["tool"], asked["arguments"]) == (run, "pay", {"amount": 50})
    assert asked["id"] in (await stack.reaches(run, "waiting"))["reason"]

    async def queue_is_empty():
        return await stored(bus, subjects.work_stream("default")) == 0

    await eventually(queue_is_empty)
    await stack.stop("runner")
    twice = await asyncio.gather(*(decide(stack, asked, user="bo") for _ in range(2)))
    contrary = await decide(stack, asked, "deny")
    assert [answer.json["decided_by"] for answer in twice] == ["bo (tenant:acme)"] * 2
    assert contrary.problem == (409, "conflict") and not travel.log

    await stack.start("runner")
    assert (await stack.result(run))["output"] == "Paid."
    assert travel.log == ["pay 50"]
    assert kinds(await inbox.take(2)) == ["approval.requested", "approval.closed"]
    await pending(stack, 0)


async def test_an_approval_outlives_a_restart_and_a_new_prompt_and_expires_on_time(stack):
    travel = Travel()

    @travel.pay.authorize
    def by_amount(amount):
        return Ask("Large.", waiting=Waiting(close=6) if amount == 9 else None)

    def agents(prompt):
        brief = travel.agent(call("pay", amount=9), name="brief", instructions=prompt)
        return travel.agent(PAY, instructions=prompt), brief

    await stack.up(*agents("Old."))
    kept, lapsing = await stack.submit("travel"), await stack.submit("brief")
    asked = {each["run_id"]: each for each in await pending(stack, 2)}
    await stack.down()
    await stack.up(*agents("New."))

    assert (await decide(stack, asked[kept])).status == 200
    assert (await stack.result(kept))["output"] == "Paid."
    assert (await stack.result(lapsing))["output"] == "Not run: nobody answered in time."
    [closed] = [e for e in await stack.events(lapsing) if "approval.closed" in e["type"]]
    assert datetime.fromisoformat(closed["time"]) >= datetime.fromisoformat(
        asked[lapsing]["expires_at"]
    )
    late = await decide(stack, asked[lapsing])
    assert late.problem == (409, "conflict") and "expired" in late.json["detail"]
    assert travel.log == ["pay 50"]


async def test_a_late_answer_is_refused_even_if_the_timer_is_behind(stack, monkeypatch):
    monkeypatch.setattr(Approvals, "pass_time", lambda *_: asyncio.sleep(0))
    await stack.up(Travel().agent(PAY, waiting=Waiting(close=0.2)))
    await stack.submit("travel")
    [asked] = await pending(stack)
    await eventually(lambda: datetime.now(UTC) > datetime.fromisoformat(asked["expires_at"]))
    assert (await decide(stack, asked)).problem == (409, "conflict")


async def test_edited_arguments_are_checked_authorized_anew_and_told_to_the_model(stack):
    travel = Travel()

    @travel.pay.authorize
    def by_amount(amount):
        return amount < 10_000 and Ask("Money.", scope="finance" if amount > 100 else None)

    await stack.up(travel.agent(PAY))
    lowered, raised, forbidden = [await stack.submit("travel") for _ in range(3)]
    asked = {each["run_id"]: each for each in await pending(stack, 3)}
    misfit = await decide(stack, asked[lowered], arguments={"amount": "many"})
    assert misfit.problem == (422, "invalid_input") and "arguments.amount" in misfit.json["detail"]
    for run, amount in ((lowered, 20), (raised, 500), (forbidden, 20_000)):
        assert (await decide(stack, asked[run], arguments={"amount": amount})).status == 200

    told = (await stack.result(lowered))["output"]
    assert '{"amount":20}' in told and told.endswith("Paid.")
    assert "not authorized" in (await stack.result(forbidden))["output"]

    async def asked_again():
        [again] = await pending(stack, run=raised)
        return again["scope"] == "finance" and again

    again = await eventually(asked_again)
    approver = await key_with(stack, roles=["approver"])
    assert again["arguments"] == {"amount": 500}
    assert (await decide(stack, again, **approver)).problem == (403, "forbidden")
    assert travel.log == ["pay 20"]
    assert "20000" not in json.dumps(await stack.ok("GET", "/v1/audit"))


async def test_one_approval_covers_one_call(stack):
    travel = Travel()
    await stack.up(travel.agent([PAY, PAY]))
    run = await stack.submit("travel")
    [first] = await pending(stack)
    await decide(stack, first)

    async def next_one():
        [asked] = await pending(stack)
        return asked["id"] != first["id"] and asked

    second = await eventually(next_one)
    await decide(stack, first)
    await decide(stack, second, "deny", reason="Once is enough.")
    assert (await stack.result(run))["output"] == "Denied by a person. Once is enough."
    assert travel.log == ["pay 50"]


async def test_only_a_permitted_person_decides(stack):
    asks = scripted(
        "asks", call("ask_person", question="Which?", options=["a", "b"]), tools=[ask_person()]
    )
    await stack.up(Travel().agent(PAY), asks)
    await stack.submit("travel", user="ann")
    run = await stack.submit("asks", user="ann")
    asked = {each["kind"]: each for each in await pending(stack, 2)}
    ann, bo = [await key_with(stack, roles=["user"], user=name) for name in ("ann", "bo")]
    observer = await key_with(stack, roles=["observer"])

    assert (await stack.ok("GET", "/v1/approvals", **bo))["approvals"] == []
    assert (await stack.ok("GET", "/v1/approvals", who="globex"))["approvals"] == []
    for stranger in (bo, {"who": "globex"}):
        assert (await decide(stack, asked["approval"], **stranger)).status == 404
    for onlooker in (ann, observer):
        assert (await decide(stack, asked["approval"], **onlooker)).status == 403
    assert (await decide(stack, asked["question"], "answer", answer="a", **observer)).status == 403
    assert (await decide(stack, asked["question"], **ann)).status == 400
    assert (await decide(stack, asked["question"], "answer", answer="c", **ann)).status == 400
    assert (await decide(stack, asked["question"], "answer", answer="b", **ann)).status == 200
    assert (await stack.result(run))["output"] == "b"


async def test_it_reminds_then_escalates_to_someone_who_could_not_decide_before(stack):
    travel = Travel()
    waiting = Waiting(remind=0.1, escalate=0.2, escalate_to="managers")
    never = Waiting(escalate=3600, escalate_to="managers")
    await stack.up(travel.agent(PAY, waiting=waiting), travel.agent(PAY, name="b", waiting=never))
    inbox = await Inbox.on(await stack.nats(), "tailrace.approvals")
    manager = await key_with(stack, scopes=["approvals:read", "managers"])
    run = await stack.submit("travel")
    events = await inbox.take(3)
    assert sorted(kinds(events)) == [
        "approval.escalated",
        "approval.reminded",
        "approval.requested",
    ]
    await stack.submit("b")
    [early] = await pending(stack, agent="b")
    assert (await decide(stack, early, **manager)).status == 403
    assert (await decide(stack, events[0]["data"], **manager)).status == 200
    assert (await stack.result(run))["status"] == "completed"


async def test_cancelling_withdraws_it_and_a_continuation_asks_anew(stack):
    travel = Travel()
    await stack.up(travel.agent(PAY))
    async with Client(stack.url, TOKENS["acme"]) as client:
        run = await client.submit("travel", "Go.")
        [asked] = await pending(stack)
        await client.cancel(run)
        assert (await client.approvals.get(asked["id"])).status == "withdrawn"
        assert (await decide(stack, asked)).problem == (409, "conflict")
        again = await client.continue_run(run)
        await pending(stack, run=again)
        [fresh] = (await client.approvals.pending(run=again)).approvals
        await client.approvals.approve(fresh.id)
        assert (await client.result(again)).output == "Paid."
    assert travel.log == ["pay 50"]


@pytest.mark.parametrize("agent", ["travel", "boss"])
async def test_a_tree_that_waits_for_a_person_holds_up_no_session(stack, agent):
    travel = Travel().agent(PAY)
    boss = scripted("boss", call("travel", input="Pay."), tools=[travel])
    said = Agent("said", model=type(travel.model)(lambda request: str(request.messages)))
    await stack.up(boss, said)
    run = await stack.submit(agent, session="s")
    [asked] = await pending(stack, run=run)
    meanwhile = await stack.result(await stack.submit("said", session="s"))
    assert "still waiting for a person" in meanwhile["output"]
    await decide(stack, asked)
    assert (await stack.result(run))["output"] == "Paid."
