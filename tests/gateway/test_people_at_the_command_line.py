"""Approvals and forks, at the command line."""

import asyncio
import json

import pytest

from tailrace import Ask, ask_person
from tailrace.errors import Conflict, RequestError
from tailrace.models.scripted import call
from tailrace_cli.commands import approvals, runs
from tailrace_cli.commands.shared import Common
from tests.gateway.travel import Travel, pending, scripted
from tests.support.servers import TOKENS
from tests.support.waiting import eventually


@pytest.fixture
def printed(stack, monkeypatch, tmp_path, capsys):
    """Returns what the commands have printed since it was last called."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TAILRACE_URL", stack.url)
    monkeypatch.setenv("TAILRACE_TOKEN", TOKENS["acme"])
    return lambda: capsys.readouterr().out


@pytest.fixture
def travel():
    travel = Travel()
    travel.pay.authorize(lambda amount: Ask("Money."))
    return travel


async def test_approvals_are_listed_edited_denied_and_answered(stack, printed, travel):
    asker = scripted("asker", call("ask_person", question="When?"), tools=[ask_person()])
    await stack.up(travel.agent(call("pay", amount=90)), asker)
    edited, denied, answered = [await stack.submit(name) for name in ("travel", "travel", "asker")]
    asked = {each["run_id"]: each["id"] for each in await pending(stack, 3)}

    await approvals.list_approvals(agent="travel")
    listed = printed()
    assert [asked[run] in listed for run in (edited, denied, answered)] == [True, True, False]
    with pytest.raises(RequestError, match="is a JSON object"):
        await approvals.approve(asked[edited], arguments="[20]")
    await approvals.approve(asked[edited], arguments='{"amount": 20}', user="ada")
    await approvals.deny(asked[denied], reason="Too dear.")
    await approvals.answer(asked[answered], "The 14th.")
    with pytest.raises(Conflict, match="already denied"):
        await approvals.approve(asked[denied])

    told = [(await stack.result(run))["output"] for run in (denied, answered, edited)]
    assert "Too dear." in told[0] and "The 14th." in told[1] and travel.log == ["pay 20"]
    printed()
    await approvals.show(asked[edited])
    shown = printed()
    assert "approved by ada" in shown and 'Changed to: {"amount":20}' in shown


async def test_whoever_follows_a_parent_learns_that_its_child_waits(stack, printed, travel):
    child = travel.agent(call("pay", amount=90))
    await stack.up(scripted("boss", call("travel", input="Go."), tools=[child]))
    run = await stack.submit("boss")
    [asked] = await pending(stack)
    advice = (
        'travel waits for a person: pay {"amount":90}\n  tailrace approvals show ' + asked["id"]
    )

    await runs.show(run)
    assert advice in printed()
    following, seen = asyncio.create_task(runs.show(run, follow=True)), []
    await eventually(lambda: seen.append(printed()) or advice in "".join(seen))
    await approvals.approve(asked["id"])
    await following
    assert ("".join(seen) + printed()).count(advice) == 1


async def test_a_fork_repeats_no_write(stack, printed, travel):
    await stack.up(travel.agent(call("book", what="rome")))
    await stack.result(run := await stack.submit("travel"))

    await runs.fork(run, step=1, message="Again.")
    assert "book: done by an earlier call, not repeated" in printed()
    await runs.fork(run, message="And then?", common=Common(json=True))
    assert json.loads(printed())["output"] == "And then?"
    with pytest.raises(RequestError, match="message"):
        await runs.fork(run)
    assert travel.log == ["book rome"]
