"""A fork copies a run's past, and neither pays for it nor repeats an effect."""

import pytest

from tailrace import Agent, Client, Conflict, RequestError, RunError
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas.money import to_nanos
from tests.gateway.kit import kinds
from tests.gateway.test_delegation import REJECTED
from tests.gateway.travel import Travel, pending, statuses
from tests.support.fake_openai import FakeOpenAI
from tests.support.servers import TOKENS


@pytest.fixture
async def client(stack):
    async with Client(stack.url, TOKENS["acme"]) as client:
        yield client


async def test_a_fork_at_any_step_repeats_no_write_of_its_origin(stack, client):
    travel = Travel()
    await stack.up(travel.agent(call("book", what="inn"), call("book", what="car")))
    origin = await client.run("travel", "Go.")
    total = origin.cost_usd
    for step in (1, 2, 3):
        fork = await client.result(await client.fork(origin.run_id, step))
        assert "CAR" in fork.output and [each.reused for each in fork.effects] == [True, True]
        assert kinds(await stack.events(fork.run_id)).count("model.requested") == 4 - step
        total += fork.cost_usd
    again = await client.result(await client.fork(fork.run_id, 1))
    assert travel.log == ["book inn", "book car"]
    spent = (await stack.ok("GET", "/v1/usage"))["spent_usd"]
    assert to_nanos(spent) == (total + again.cost_usd) * 10**9


async def test_a_fork_takes_another_message_prompt_or_model(stack, client):
    def repeat(request):
        return " ".join([request.instructions, *(each.text for each in request.messages[::2])])

    async with FakeOpenAI(["From the other."]) as other:
        agent = Agent("talk", model=ScriptedModel(repeat), instructions="Old.")
        await stack.up(agent, models={"other": other.config()})
        run = (await client.run("talk", "One.")).run_id

        async def forked(*step, **changes):
            return (await client.result(await client.fork(run, *step, **changes))).output

        assert await forked(1, message="Uno.") == "Old. Uno."
        assert await forked(message="Two.") == "Old. One. Two."
        assert await forked(1, instructions="New.") == "New. One."
        assert await forked(1, model="other") == "From the other."
        for step, changes, cause in (
            (3, {}, "steps 1 to 2"),
            (2, {}, "Give a message"),
            (1, {"model": "none"}, "alias"),
        ):
            with pytest.raises(RequestError, match=cause):
                await client.fork(run, step, **changes)


async def test_a_fork_that_fails_undoes_only_its_own_effects(stack, client):
    travel = Travel()

    async def second(request):
        return call("book", what="car") if len(request.messages) > 3 else "Done."

    await stack.up(travel.agent(call("book", what="inn"), second, REJECTED))
    run = (await client.run("travel", "Go.")).run_id
    with pytest.raises(RunError) as failure:
        await client.result(fork := await client.fork(run, 2, message="And a car."))
    assert statuses(failure.value.effects) == ["done", "undone"]
    assert travel.log == ["book inn", "book car", "cancel CAR"]
    with pytest.raises(Conflict, match="undone"):
        await client.fork(fork, 3)


async def test_a_fork_does_not_make_a_call_that_its_origin_may_yet_make(stack, client):
    await stack.up(Travel().agent(call("pay", amount=5)))
    run = await client.submit("travel", "Go.")
    await pending(stack)
    assert "may yet" in (await client.result(await client.fork(run, 1))).output
    with pytest.raises(Conflict, match="not all ended"):
        await client.fork(run, message="Well?")
