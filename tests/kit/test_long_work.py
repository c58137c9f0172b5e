"""Approvals, delegation and undo in library mode."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest

from tailrace import (
    AgentRef,
    ConfigError,
    Decision,
    LimitReached,
    ModelError,
    OutcomeUnknown,
    RunError,
    Waiting,
    ask_person,
    scatter,
)
from tailrace.models.scripted import call
from tests.gateway.kit import Gate
from tests.gateway.test_delegation import REJECTED
from tests.gateway.test_undo import book, waits_at
from tests.gateway.travel import Travel, scripted, statuses

PAY = call("pay", amount=50)


@pytest.mark.parametrize(
    ("verdict", "log", "told"),
    [
        (True, ["pay 50"], "Paid."),
        (False, [], "Denied by a person."),
        (Decision("approve", {"amount": 7}), ["pay 7"], '{"amount":7}'),
        (Decision("approve", {"amount": "x"}), [], "arguments are invalid"),
    ],
)
async def test_a_callback_decides(verdict, log, told):
    travel = Travel()
    assert told in (await travel.agent(PAY).run("Go.", approve=lambda _: verdict)).output
    assert travel.log == log


@pytest.mark.parametrize("verdict", [None, "no", 1])
async def test_a_callback_that_gives_no_decision_approves_nothing(verdict):
    travel = Travel()
    with pytest.raises(RunError, match="approve callback"):
        await travel.agent(book("inn"), PAY).run("Go.", approve=lambda _: verdict)
    assert travel.log == ["book inn", "cancel INN"]


async def test_a_silent_callback_meets_the_close_or_the_deadline(virtual_time):
    asked = []

    async def silent(approval):
        asked.append(approval)
        await asyncio.Event().wait()

    brief = Travel().agent(PAY, waiting=Waiting(close=0.01))
    assert "nobody answered" in (await brief.run("Go.", approve=silent)).output
    with pytest.raises(LimitReached):
        await Travel().agent(PAY).run("Go.", approve=silent, timeout=0.2)
    assert len(asked) == 2


async def test_callbacks_that_wait_for_people_do_not_wait_for_each_other():
    travel, everyone = Travel(), threading.Barrier(40)  # More than the loop's pool has threads.

    def once_all_are_asked(_):
        everyone.wait(timeout=30)
        return True

    runs = [travel.agent(PAY).run("Go.", approve=once_all_are_asked) for _ in range(40)]
    await asyncio.gather(*runs)
    assert travel.log == ["pay 50"] * 40


UNANSWERED = """
import asyncio, threading
from tailrace import Agent, ask_person
from tailrace.testing import ScriptedModel, call

async def main():
    asked, loop = asyncio.Event(), asyncio.get_running_loop()

    def nobody(_):
        loop.call_soon_threadsafe(asked.set)
        threading.Event().wait()

    model = ScriptedModel([call("ask_person", question="Which?")])
    run = asyncio.create_task(Agent("a", model=model, tools=[ask_person()]).run("", approve=nobody))
    await asked.wait()
    run.cancel()

asyncio.run(main())
"""


def test_a_prompt_left_unanswered_does_not_hold_up_the_exit(tmp_path):
    subprocess.run([sys.executable, "-c", UNANSWERED], cwd=tmp_path, timeout=60, check=True)


async def test_a_childs_question_reaches_the_callback():
    child = scripted("child", call("ask_person", question="Which?"), tools=[ask_person()])
    boss = scripted("boss", call("child", input="Go."), tools=[AgentRef("child")])
    result = await boss.run("Go.", agents=[child], approve=lambda asked: f"{asked.why} This.")
    assert result.output == "Which? This."
    assert "unknown_agent" in (await boss.run("Go.")).output


async def test_scatter_keeps_the_order_of_its_inputs():
    boss = scripted("boss", call("echo_each", inputs=["a", "b"]), tools=[scatter(scripted("echo"))])
    assert json.loads((await boss.run("Go.")).output) == [{"output": "a"}, {"output": "b"}]


async def test_a_vital_child_that_fails_has_its_siblings_and_its_parent_undone():
    travel, gate = Travel(), Gate()

    async def fail_later(_):
        await gate.reached()
        return REJECTED

    tools = [
        travel.agent(book("inn"), name="done"),
        travel.agent(book("car"), waits_at(gate), name="slow"),
        scripted("bad", fail_later).as_tool(on_failure="fail"),
    ]
    turns = call("done", input="."), [call("slow", input="."), call("bad", input=".")]
    with pytest.raises(RunError, match="model_rejected") as failure:
        await scripted("boss", *turns, tools=[tools[0].as_tool(trusted=True), *tools[1:]]).run(".")
    assert travel.log == ["book inn", "book car", "cancel CAR", "cancel INN"]
    assert statuses(failure.value.effects) == ["undone", "undone"]


async def test_a_cancelled_caller_waits_for_the_undoing():
    travel, gate = Travel(), Gate()
    child = travel.agent(book("car"), waits_at(gate), name="child")
    running = asyncio.create_task(
        travel.agent(book("inn"), call("child", input="."), tools=[child]).run("Go.")
    )
    await gate.reached()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert travel.log[2:] == ["cancel CAR", "cancel INN"]


async def test_an_unknown_outcome_stays_unknown_and_the_rest_is_undone():
    travel = Travel()

    async def break_on_car(what):
        assert what != "car"

    travel.before_booking_returns = break_on_car
    with pytest.raises(OutcomeUnknown) as failure:
        await travel.agent(book("inn"), book("car")).run("Go.")
    assert statuses(failure.value.effects) == ["undone", "unknown"]


async def test_a_failure_keeps_its_type_through_the_undoing():
    with pytest.raises(ModelError):
        await Travel().agent(book("inn"), REJECTED).run("Go.")


def test_mistakes_are_named_at_once():
    travel = Travel()

    def undo(price: int): ...

    for mistake, cause in [
        (lambda: travel.book.undo(undo), "already has an undo"),
        (lambda: travel.pay.undo(undo), "'price'"),
        (lambda: travel.pay.undo(cost="1")(undo), "takes only"),
        (lambda: Waiting(remind=10, close=5), "before close"),
        (lambda: Waiting(escalate_to="finance"), "with escalate="),
        (lambda: scatter(AgentRef("a"), at_most=65), "1 to 64"),
        (lambda: AgentRef("a").as_tool(on_failure="retry"), "on_failure"),
        (lambda: scripted("a", max_depth=17), "max_depth"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            mistake()
