"""Programs: agents whose steps are chosen by code."""

import itertools
from types import SimpleNamespace
from typing import Literal

import pytest
from pydantic import BaseModel

from tailrace import (
    Agent,
    ConfigError,
    InvalidOutput,
    RunError,
    ToolFailed,
    ask_person,
    scatter,
    tool,
)
from tailrace.models.scripted import ScriptedModel
from tailrace.ports import ModelRequest
from tailrace.program import Program
from tailrace.replay import Recording, replay
from tailrace.steps import StepFailed, step, together
from tailrace_schemas.conversation import ToolResult, UserMessage


class Order(BaseModel):
    id: str
    cents: int


@tool(effect="read", trusted=True)
async def find(order_id: str) -> Order:
    if order_id == "none":
        raise ToolFailed("No such order.")
    return Order(id=order_id, cents=100 * len(order_id))


@tool(effect="read")
def read_page() -> Literal["pay", "stop"]:
    return "pay"


def paying(**options):
    paid = []

    @tool(trusted=True, **options)
    def pay(order: Order) -> int:
        paid.append(order.id)
        return order.cents

    @pay.undo
    def take_back(order: Order) -> None:
        paid.remove(order.id)

    return pay, paid


async def test_steps_get_typed_results_and_cost_nothing():
    pay, paid = paying()

    def steps(ids):
        orders = yield from together(*(step(find, order_id=each) for each in ids))
        total = 0
        for order in orders:
            total += yield from step(pay, order=order)
        return Order(id="all", cents=total)

    program = Program("payer", steps, tools=[find, pay], input=list[str], output=Order)
    result = await program.run(["a", "bb"])
    assert (result.output, paid, result.cost_usd) == (Order(id="all", cents=300), ["a", "bb"], 0)


async def test_a_failed_step_is_raised_and_uncaught_it_undoes_the_run():
    pay, paid = paying()

    def steps(_):
        with pytest.raises(StepFailed, match="No such order"):
            yield from step(find, order_id="none")
        yield from step(pay, order=Order(id="a", cents=1))
        yield from step("missing")

    with pytest.raises(RunError, match="no such tool") as raised:
        await Program("payer", steps, tools=[find, pay]).run("go")
    assert paid == [] and [e.status for e in raised.value.result.effects] == ["undone"]


async def test_untrusted_text_taints_a_program_as_it_does_a_model():
    pay, paid = paying()

    def steps(_):
        if (yield from step(read_page)) == "pay":
            yield from step(pay, order=Order(id="a", cents=1))
        return "done"

    program = Program("payer", steps, tools=[read_page, pay])
    with pytest.raises(RunError, match="untrusted text"):
        await program.run("go")
    assert paid == []
    assert (await program.run("go", approve=lambda _: True)).output == "done" and paid == ["a"]


async def test_an_operation_that_was_done_earlier_gives_its_value():
    pay, paid = paying(key=lambda order: order.id, name="pay_once")

    def steps(_):
        return (yield from step(pay, order=Order(id="once", cents=7)))

    program = Program("payer", steps, tools=[pay], output=int)
    assert [(await program.run("go", session="s")).output for _ in range(2)] == [7, 7]
    assert paid == ["once"]


async def test_children_and_people_answer_steps():
    child = Agent(
        "child", model=ScriptedModel([{"id": "c", "cents": 5}]), input=Order, output=Order
    )
    each, ask = scatter(child), ask_person()

    def steps(_):
        one = yield from step(child, Order(id="a", cents=1))
        many = yield from step(each, [one, one])
        word = yield from step(ask, question="Well?")
        return f"{word} {one.cents + sum(order.cents for order in many)}"

    result = await Program("p", steps, tools=[child, each, ask]).run("go", approve=lambda _: "yes")
    assert result.output == "yes 15" and result.cost_usd > 0


async def test_a_resumed_program_gets_the_recorded_results_unless_it_diverges():
    counter = itertools.count()

    def steady(text):
        return (yield from step(find, order_id=text)).id

    def drifting(_):
        return (yield from step(find, order_id=str(next(counter)))).id

    async def resumed(steps):
        model, messages = Program("p", steps, tools=[find]).model, [UserMessage("a")]
        reply = (await model.prepare(ModelRequest("t", "", messages, task_at=0)).send()).reply
        messages += [reply, ToolResult(reply.calls[0].id, "find", '{"id": "kept", "cents": 1}')]
        return (await model.prepare(ModelRequest("t", "", messages, task_at=0)).send()).reply.text

    assert await resumed(steady) == "kept"
    with pytest.raises(RunError, match=r"diverged at step 1.*other arguments"):
        await resumed(drifting)


async def test_mistakes_are_named():
    def bare(_):
        yield step(find, order_id="a")

    def wrong(_):
        yield from together()
        return 5

    with pytest.raises(RunError, match="yield from"):
        await Program("p", bare, tools=[find]).run("go")
    with pytest.raises(InvalidOutput, match="expected text"):
        await Program("p", wrong).run("go")
    with pytest.raises(ConfigError, match="plain `def`"):
        Program("p", lambda text: text)
    with pytest.raises(ConfigError, match="instructions is only for a model"):
        Program("p", wrong, instructions="Be brief.")


async def test_replay_runs_the_steps_again_and_finds_a_change():
    def looking_for(order_id):
        def steps(_):
            return (yield from step(find, order_id=order_id)).id

        return Program("p", steps, tools=[find])

    events = []
    await looking_for("a").run("go", tracer=SimpleNamespace(record=events.append))
    (await replay(Recording.of(events), looking_for("a"))).assert_identical()
    [divergence] = (await replay(Recording.of(events), looking_for("b"))).divergences
    assert '\\"a\\"' in divergence.recorded and '\\"b\\"' in divergence.now
