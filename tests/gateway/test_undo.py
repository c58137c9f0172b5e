"""Effects are undone when their run fails or is cancelled."""

import asyncio

from tailrace import Client, tool
from tailrace.models.scripted import call
from tests.gateway.kit import Gate
from tests.gateway.test_delegation import REJECTED
from tests.gateway.travel import Booking, Travel, scripted, statuses
from tests.support.servers import TOKENS


def book(what):
    return call("book", what=what)


def waits_at(gate):
    async def turn(_):
        await gate.pass_through("model")
        return "Done."

    return turn


async def test_a_failed_run_undoes_in_reverse_and_goes_past_an_undo_that_fails(stack):
    travel = Travel()
    await stack.up(travel.agent(book("flight"), [book("nonrefundable"), book("car")], REJECTED))
    result = await stack.result(run := await stack.submit("travel"))
    assert travel.log[3:] == ["cancel CAR", "cancel FLIGHT"]
    assert statuses(result["effects"]) == ["undone", "done", "undone"]
    assert result["error"]["code"] == "model_rejected"
    assert (await stack.http("POST", f"/v1/runs/{run}/continue")).problem == (409, "conflict")


async def test_a_cancel_with_no_runner_up_is_undone_when_one_comes(stack):
    travel, gate = Travel(), Gate()
    await stack.up(travel.agent(book("inn"), waits_at(gate)))
    run = await stack.submit("travel")
    await gate.reached()
    await stack.stop("runner")
    for _ in range(2):
        assert "Undoing" in (await stack.ok("POST", f"/v1/runs/{run}/cancel"))["reason"]
    await stack.start("runner")
    result = await stack.result(run)
    assert (result["status"], statuses(result["effects"])) == ("cancelled", ["undone"])
    assert travel.log == ["book inn", "cancel INN"]


async def test_undoing_outlasts_the_deadline(stack):
    travel = Travel()
    await stack.up(travel.agent(book("inn"), waits_at(Gate())))
    result = await stack.result(await stack.submit("travel", timeout=3))
    assert result["error"]["code"] == "deadline_exceeded"
    assert travel.log == ["book inn", "cancel INN"]


async def test_a_write_in_flight_at_a_cancel_is_reconciled_and_then_undone(stack):
    travel, gate = Travel(), Gate()
    travel.before_booking_returns = gate.pass_through

    @travel.book.reconcile
    async def find(what):
        return Booking(reference="FOUND")

    await stack.up(travel.agent(book("inn")))
    async with Client(stack.url, TOKENS["acme"]) as client:
        run = await client.submit("travel", "Go.")
        await gate.reached()
        assert statuses((await client.cancel(run)).effects) == ["undone"]
    assert travel.log == ["book inn", "cancel FOUND"]


async def test_an_undo_that_is_interrupted_is_put_to_a_person_and_not_repeated(stack):
    travel, gate = Travel(), Gate()

    async def hang_on_car(what):
        await (gate.pass_through(what) if what == "car" else asyncio.sleep(0))

    travel.before_cancelling = hang_on_car
    await stack.up(travel.agent(book("inn"), book("car"), REJECTED))
    for outcome, status in (("happened", "undone"), ("fail", "unknown")):
        run = await stack.submit("travel")
        await stack.reaches(run, "outcome_unknown")
        await stack.ok("POST", f"/v1/runs/{run}/resolve", {"outcome": outcome})
        result = await stack.result(run)
        assert statuses(result["effects"]) == ["undone", status]
        assert result["error"]["code"] == "model_rejected"
    assert gate.came == ["car", "car"]


async def test_a_tree_is_undone_from_its_latest_effect_to_its_first(stack):
    travel, gate = Travel(), Gate()
    leaf = travel.agent(book("car"), name="leaf")
    done = travel.agent(
        book("inn"), call("leaf", input="."), name="done", tools=[leaf.as_tool(trusted=True)]
    )
    live = travel.agent(book("boat"), waits_at(gate), name="live")
    turns = book("flight"), call("done", input="."), book("train"), call("live", input=".")
    await stack.up(travel.agent(*turns, tools=[done.as_tool(trusted=True), live]))
    run = await stack.submit("travel")
    await gate.reached()
    await stack.ok("POST", f"/v1/runs/{run}/cancel")
    result = await stack.result(run)
    booked = ["flight", "inn", "car", "train", "boat"]
    assert travel.log[:5] == [f"book {what}" for what in booked]
    assert travel.log[5:] == [f"cancel {what.upper()}" for what in reversed(booked)]
    assert (result["status"], statuses(result["effects"])) == ("cancelled", ["undone"] * 5)


async def test_an_operation_that_was_undone_can_be_done_anew_under_a_new_key(stack):
    travel = Travel(keyed=True)
    await stack.up(travel.agent(book("inn"), REJECTED, name="fails"), travel.agent(book("inn")))
    for agent in ("fails", "fails", "travel", "travel", "fails"):
        await stack.result(await stack.submit(agent))
    assert travel.log == ["book inn", "cancel INN"] * 2 + ["book inn"]
    assert len(set(travel.keys)) == 3


async def test_the_session_is_told_what_was_undone(stack):
    await stack.up(Travel().agent(book("inn"), REJECTED), scripted("said", "", lambda r: _said(r)))
    await stack.result(await stack.submit("travel", session="s"))
    assert "undone: book" in (await stack.result(await stack.submit("said", session="s")))["output"]


async def _said(request):
    return str(request.messages)


async def test_a_persons_answer_goes_to_the_undo_and_not_to_a_write_left_unknown(stack):
    travel, sending = Travel(), Gate()
    travel.before_cancelling = Gate().pass_through

    @tool
    async def send() -> None:
        """Send."""
        await sending.pass_through("send")

    await stack.up(travel.agent(book("inn"), call("send"), tools=[send]))
    run = await stack.submit("travel")
    await sending.reached()
    await stack.ok("POST", f"/v1/runs/{run}/cancel")
    await stack.reaches(run, "outcome_unknown")
    await stack.ok("POST", f"/v1/runs/{run}/resolve", {"outcome": "happened"})
    assert statuses((await stack.result(run))["effects"]) == ["undone", "unknown"]
