"""A stepped run takes one step each time that it is advanced, whoever advances it."""

import asyncio
from dataclasses import replace

import pytest

from tailrace import Client, Conflict, tool
from tailrace.bus.journal import JetStreamJournal
from tailrace.engine import fold
from tailrace.models.scripted import call
from tailrace.replay import replay
from tailrace.replay.recording import Recording
from tailrace_runner.paused import PausedRuns
from tests.gateway.kit import Gate, echo, kinds
from tests.gateway.test_delegation import REJECTED
from tests.gateway.travel import Travel, scripted
from tests.support.servers import TOKENS


@pytest.fixture
async def client(stack):
    async with Client(stack.url, TOKENS["acme"]) as client:
        yield client


async def stop(client, run):
    return await client.position(run, wait=30)


async def walk(client, run):
    """The states that it is advanced from, and last the one that no advance leaves."""
    states = []
    while (at := await stop(client, run)).is_paused:
        states.append(at.state)
        await client.advance(at)
    return [*states, at.state]


async def test_each_advance_is_one_step_however_often_it_is_sent(stack, client):
    @tool(effect="read", trusted=True)
    def look(what: str) -> str:
        """Look."""
        return what

    travel, reads = Travel(), [call("look", what="a"), call("look", what="b")]
    agent = travel.agent([*reads, call("book", what="inn")], tools=[look])
    await stack.up(agent)
    run = await client.submit("travel", "Go.", stepped=True)
    seen, passed = [], []
    while (at := await stop(client, run)).is_paused:
        for earlier in passed:
            await client.advance(earlier)
        assert await client.position(run) == at
        with pytest.raises(Conflict, match="not waiting to be advanced"):
            await client.advance(replace(at, ordinal=at.ordinal + 1))
        done = kinds(await stack.events(run))
        seen.append((at.state, done.count("model.requested"), done.count("tool.finished")))
        await asyncio.gather(client.advance(at), client.advance(at))
        passed.append(at)
    assert seen == [
        ("model_step", 0, 0),
        ("tool_step", 1, 0),
        ("tool_step", 1, 2),
        ("model_step", 1, 3),
    ]
    assert (at.state, travel.log) == ("completed", ["book inn"])
    events = [event async for event in client.events(run)]
    (await replay(Recording({run: events}), agent, settings=stack.settings)).assert_identical()


async def test_a_step_reads_only_what_is_new_and_goes_on_from_the_journals_state(
    stack, client, monkeypatch
):
    read, resume, records, states = JetStreamJournal.read, PausedRuns.resume, [], []

    async def counting(self, *which):
        records.extend(entries := await read(self, *which))
        return entries

    async def comparing(self, tenant, run):
        if recorder := await resume(self, tenant, run):
            whole = await read(self._journal, tenant, run)
            states.append(recorder.state == fold.replay(e for each in whole for e in each.events))
        return recorder

    monkeypatch.setattr(JetStreamJournal, "read", counting)
    monkeypatch.setattr(PausedRuns, "resume", comparing)
    await stack.up(Travel().agent(*(call("book", what=f"inn {n}") for n in range(8))))
    *steps, ending = await walk(client, await client.submit("travel", "Go.", stepped=True))
    assert (len(steps), ending) == (17, "completed")
    assert states == [True] * len(steps)
    assert len(records) < 3 * len(steps)


async def test_a_step_that_loses_its_runner_goes_on_with_no_second_advance(stack, client):
    gate = Gate()
    await stack.up(gate.agent())
    run = await client.submit("held", "Go.", stepped=True)
    await client.advance(await stop(client, run))
    await gate.reached()
    await stack.stop("runner")
    gate.open()
    await stack.start("runner")
    assert await walk(client, run) == ["completed"]


async def test_a_paused_run_keeps_its_turn_and_its_deadline_and_undoes_unasked(stack, client):
    travel = Travel()
    await stack.up(travel.agent(call("book", what="inn")), echo())
    run = await client.submit("travel", "Go.", stepped=True, session="s", timeout=5)
    for _ in range(2):
        await client.advance(await stop(client, run))
    assert (await stop(client, run)).state == "model_step"
    following = await client.submit("echo", "Next.", session="s")
    assert await walk(client, following) == ["completed"]
    assert (await client.position(run)).error_code == "deadline_exceeded"
    assert travel.log == ["book inn", "cancel INN"]


async def test_an_approved_call_is_a_step_and_children_are_stepped(stack, client):
    travel = Travel()
    child = travel.agent(call("pay", amount=5))
    await stack.up(scripted("top", call("travel", input="."), tools=[child]))
    run = await client.submit("top", "Go.", stepped=True)
    assert await walk(client, run) == ["model_step", "tool_step", "children"]
    [below] = (await client.position(run)).children
    assert await walk(client, below) == ["model_step", "tool_step", "approval"]
    asking = await client.position(below)
    with pytest.raises(Conflict):
        await client.advance(asking)
    await client.approvals.approve(asking.approval)
    assert ((await stop(client, below)).state, travel.log) == ("tool_step", [])
    assert await walk(client, below) == ["tool_step", "model_step", "completed"]
    assert await walk(client, run) == ["model_step", "completed"]


async def test_ordinary_runs_forks_and_continuations_never_pause(stack, client):
    await stack.up(scripted("fails", REJECTED), echo())
    failed = await client.submit("fails", "Go.", stepped=True)
    assert await walk(client, failed) == ["model_step", "failed"]
    assert await walk(client, await client.continue_run(failed)) == ["failed"]
    assert await walk(client, await client.fork(failed, 1)) == ["failed"]
    await stack.stop("runner")
    ordinary = await client.submit("echo", "Go.")
    with pytest.raises(Conflict):
        await client.advance(await client.position(ordinary))
    await stack.start("runner")
    assert await walk(client, ordinary) == ["completed"]
    assert not {"run.released", "run.advanced"} & set(kinds(await stack.events(ordinary)))
