"""Cancelling, deadlines, stalls, unknown outcomes, moving and continuing."""

import asyncio

import pytest

from tailrace import Agent, Budget, tool
from tailrace.config import Price
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas import subjects
from tailrace_schemas.money import to_nanos
from tests.gateway.kit import Gate, Inbox, echo, kinds, listed, payer, publish, stored
from tests.guards.samples import KEY
from tests.support.waiting import eventually


async def post(stack, run, verb, body=None):
    return await stack.http("POST", f"/v1/runs/{run}/{verb}", body)


async def work_drains(bus):
    async def is_empty():
        return await stored(bus, subjects.work_stream("default")) == 0

    await eventually(is_empty)


def effects(result):
    return [(effect["tool"], effect["status"]) for effect in result["effects"]]


class Bank:
    """The first payment is made or not, and its answer is lost."""

    def __init__(self):
        self.calls = 0

    async def pay(self):
        self.calls += 1
        if self.calls == 1:
            raise ConnectionResetError


async def test_cancelling_a_queued_run_needs_no_runner_and_gives_one_result(stack, bus):
    gate = Gate()
    await stack.up(gate.agent(), without=["runner"])
    inbox = await Inbox.on(await stack.nats())
    run = await stack.submit("held")
    first, *others = await asyncio.gather(*(post(stack, run, "cancel") for _ in range(8)))
    assert first.json["status"] == "cancelled" and all(o.json == first.json for o in others)
    assert (await inbox.take(1))[0]["data"] == first.json
    await stack.start("runner")
    await work_drains(bus)
    assert (gate.came, kinds(await stack.events(run))) == ([], ["run.accepted", "run.cancelled"])


async def test_cancelling_in_a_model_call_ends_it_and_charges_its_hold(stack, bus):
    gate = Gate()
    await stack.up(gate.agent())
    run = await stack.submit("held")
    await gate.reached()
    result = (await post(stack, run, "cancel")).json
    await work_drains(bus)
    usage = await stack.ok("GET", "/v1/usage")
    assert to_nanos(usage["spent_usd"]) == to_nanos(result["cost_usd"]) > 0
    assert to_nanos(usage["held_usd"]) == 0


async def test_cancelling_in_a_write_lists_it_as_unknown(stack, bus):
    gate = Gate()
    await stack.up(payer(lambda: gate.pass_through("pay")))
    run = await stack.submit("payer")
    await gate.reached()
    result = (await post(stack, run, "cancel")).json
    assert (result["status"], effects(result)) == ("cancelled", [("pay", "unknown")])
    gate.open()
    await work_drains(bus)
    assert await stack.view(run) == result

    continued = (await post(stack, run, "continue")).json["run_id"]
    await stack.reaches(continued, "outcome_unknown")
    assert gate.came == ["pay"]


async def test_nothing_changes_a_finished_run(stack):
    await stack.up(echo())
    run = await stack.submit("echo")
    result = await stack.result(run)
    for verb in ("cancel", "fail"):
        assert (await post(stack, run, verb)).json == result
    for verb, body in [("move", None), ("continue", None), ("resolve", {"outcome": "fail"})]:
        assert (await post(stack, run, verb, body)).problem == (409, "conflict")


async def test_a_cancel_that_races_the_run_leaves_one_result(stack, bus):
    await stack.up(echo())

    async def race():
        run = await stack.submit("echo")
        return (await post(stack, run, "cancel")).json

    results = await asyncio.gather(*(race() for _ in range(40)))
    await work_drains(bus)
    assert [await stack.view(result["run_id"]) for result in results] == results
    await listed(stack, 0, status="queued")
    await listed(stack, 0, status="running")
    await listed(stack, 40)
    assert await stored(bus, subjects.results_stream("acme")) == 40


@pytest.mark.settings(tenants={"acme": {"max_running": 1}})
async def test_a_deadline_ends_a_run_that_is_parked_running_or_queued(stack):
    await stack.up(payer(Bank().pay, timeout=0.2), Gate().agent(timeout=2))
    parked = await stack.submit("payer", timeout=2.5)
    await stack.reaches(parked, "outcome_unknown")
    running = await stack.submit("held")
    await stack.reaches(running, "running")
    queued = await stack.submit("held", timeout=0.1)
    for run in (parked, running, queued):
        assert (await stack.result(run))["error"]["code"] == "deadline_exceeded"
    assert effects(await stack.result(parked)) == [("pay", "unknown")]
    assert kinds(await stack.events(queued)) == ["run.accepted", "run.failed"]


async def test_a_deadline_needs_no_runner(stack):
    await stack.up(echo(timeout=0.1), without=["runner"])
    result = await stack.result(await stack.submit("echo", timeout=500))
    assert result["error"]["code"] == "deadline_exceeded"


@pytest.mark.settings(gateway={"stall_grace": 0.1})
async def test_a_run_that_stalls_under_a_live_runner_is_taken_from_it(stack):
    calls = []

    async def script(_):
        calls.append("call")
        if len(calls) == 1:
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:  # Its timeout is swallowed, as careless code does.
                await asyncio.Event().wait()
        return "Done."

    await stack.up(Agent("stuck", model=ScriptedModel(script, timeout=0.3)))
    run = await stack.submit("stuck")
    assert (await stack.result(run))["output"] == "Done."
    events = await stack.events(run)
    assert events[kinds(events).index("run.released")]["data"]["reason"] == "stalled"


@pytest.mark.parametrize(
    ("answer", "status", "output", "effect", "calls"),
    [
        ({"outcome": "happened", "result": {"id": 7}}, "completed", '{"id":7}', "done", 1),
        ({"outcome": "not_happened"}, "completed", "Paid.", "done", 2),
        ({"outcome": "fail"}, "failed", None, "unknown", 1),
    ],
    ids=["happened", "not_happened", "fail"],
)
async def test_a_person_resolves_an_unknown_outcome(
    stack, bus, answer, status, output, effect, calls
):
    bank = Bank()
    await stack.up(payer(bank.pay, timeout=0.5))
    run = await stack.submit("payer")
    assert "may or may not" in (await stack.reaches(run, "outcome_unknown"))["reason"]
    await listed(stack, 1, status="outcome_unknown")
    await work_drains(bus)

    async def taken():
        return (await post(stack, run, "resolve", answer)).status == 200

    await eventually(taken, interval=0.1)
    result = await stack.result(run)
    assert (result["status"], result["output"], bank.calls) == (status, output, calls)
    assert effects(result) == [("pay", effect)]
    assert (await post(stack, run, "resolve", answer)).problem == (409, "conflict")


async def test_not_happened_is_refused_while_the_call_may_still_take_effect(stack):
    await stack.up(payer(Bank().pay, timeout=600), without=["runner"])
    run = await stack.submit("payer")
    waiting = asyncio.create_task(stack.ok("GET", f"/v1/runs/{run}", wait=60))
    await stack.view(run)
    await stack.start("runner")
    assert (await waiting)["status"] == "outcome_unknown"
    early = await post(stack, run, "resolve", {"outcome": "not_happened"})
    assert early.problem == (409, "conflict") and "may still take effect" in early.json["detail"]
    await post(stack, run, "resolve", {"outcome": "happened", "result": f"Paid with {KEY}"})
    await stack.result(run)
    assert KEY not in str(await stack.events(run))


async def hand_over(stack, gate, successor):
    """Drain the runner while its runs are at the gate, and start one with another agent."""
    await stack.stop("runner")
    gate.open()
    await stack.start("runner", successor)


def versioned(gate, instructions, tool_name):
    @tool(effect="read", name=tool_name)
    async def look() -> str:
        """Look."""
        await gate.pass_through("look")
        return "Seen."

    def script(request):
        return call(tool_name) if len(request.messages) == 1 else request.instructions

    return Agent("agent", model=ScriptedModel(script), instructions=instructions, tools=[look])


async def test_a_run_keeps_its_prompt_on_a_compatible_version(stack):
    gate = Gate()
    await stack.up(versioned(gate, "Old.", "look"))
    run = await stack.submit("agent")
    await gate.reached()
    await hand_over(stack, gate, versioned(gate, "New.", "look"))
    assert (await stack.result(run))["output"] == "Old."
    assert (await stack.result(await stack.submit("agent")))["output"] == "New."


async def test_a_run_that_no_runner_fits_says_so_and_can_be_moved_or_failed(stack):
    gate = Gate()
    await stack.up(versioned(gate, "Old.", "look"))
    moved, failed, left = [await stack.submit("agent") for _ in range(3)]
    await gate.reached(3)
    assert (await post(stack, moved, "move")).problem == (409, "conflict")
    await hand_over(stack, gate, versioned(gate, "New.", "search"))
    for run in (moved, failed, left):
        assert "the tool look is gone" in (await stack.reaches(run, "waiting"))["reason"]

    async def is_moved():  # Not in the instant at which a runner has it on offer.
        return (await post(stack, moved, "move")).status == 200

    await eventually(is_moved)
    assert (await stack.result(moved))["output"] == "New."
    assert (await post(stack, failed, "fail")).json["error"]["code"] == "failed_by_operator"
    await hand_over(stack, gate, versioned(gate, "Old.", "look"))
    assert (await stack.result(left))["output"] == "Old."


async def test_a_run_out_of_budget_is_continued_once_and_repeats_no_effect(stack):
    paid = []

    async def pay():
        paid.append(5)
        return "Receipt. " * 500

    price = Price(input="1000", output="0")
    await stack.up(payer(pay, price=price, budget=Budget(10)))
    run = await stack.submit("payer", user="ann", context={"order": 7}, budget={"usd": "0.50"})
    failed = await stack.result(run)
    assert (failed["error"]["code"], effects(failed)) == ("budget_exceeded", [("pay", "done")])

    more = {"budget": {"usd": "5"}}
    answers = await asyncio.gather(*(post(stack, run, "continue", more) for _ in range(4)))
    [continued] = {answer.json["run_id"] for answer in answers}
    result = await stack.result(continued)
    assert (result["status"], result["context"], paid) == ("completed", {"order": 7}, [5])
    assert effects(result) == [("pay", "done")]
    first = (await stack.events(continued))[0]
    assert (first["data"]["origin"], first["user"]) == (run, "ann")
    spent = to_nanos((await stack.ok("GET", "/v1/usage"))["spent_usd"])
    assert spent == to_nanos(failed["cost_usd"]) + to_nanos(result["cost_usd"])
    assert await stack.view(run) == failed


async def test_a_run_cancelled_in_the_queue_can_be_continued_but_a_refusal_cannot(stack):
    await stack.up(echo(), without=["runner"])
    client = await stack.nats()
    inbox = await Inbox.on(client)
    await publish(client, b"{")
    [refused] = await inbox.take(1)
    assert (await post(stack, refused["run"], "continue")).problem == (409, "conflict")
    run = await stack.submit("echo", "Again.")
    await post(stack, run, "cancel")
    continued = (await post(stack, run, "continue")).json["run_id"]
    await stack.start("runner")
    assert (await stack.result(continued))["output"] == "Again."
