import asyncio
import itertools
import subprocess
import sys
from datetime import date

import pytest

import tailrace
from tailrace import Client, StillRunning
from tailrace_schemas.facts import RunResult, ToolFinished
from tests.client import agents
from tests.client.relay import relay
from tests.support.waiting import eventually

STAY = agents.Stay(firstNight=date(2027, 3, 1), nights=2)


@pytest.fixture
async def client(stack):
    async with Client(stack.gateway, stack.token()) as client:
        yield client


async def parked(client, account):
    run_id = await client.submit("payer", account)

    async def needs_a_person():
        return (await client.status(run_id)).status == "outcome_unknown"

    await eventually(needs_a_person)
    return run_id


def payments(stack, account):
    return (stack.folder / f"{account}.paid").read_text().count("paid")


async def test_a_remote_run_gives_what_a_local_one_does(client):
    remote = await client.run(agents.stay, STAY, context={"cart": 7})
    local = await agents.stay.run(STAY, context={"cart": 7})

    assert remote.output == local.output == STAY
    assert (remote.cost_usd, remote.usage, remote.context) == (
        local.cost_usd,
        local.usage,
        {"cart": 7},
    )


async def test_an_agent_known_only_by_name_gives_json_or_the_type_asked_for(client):
    typed = await client.run("stay", STAY, output=agents.Stay)

    assert typed.output == STAY
    assert (await client.result(typed.run_id)).output == {"firstNight": "2027-03-01", "nights": 2}
    with pytest.raises(tailrace.InvalidOutput, match="text"):
        await client.result(typed.run_id, agents.Note)


async def test_it_finds_the_dev_deployment(stack, monkeypatch):
    monkeypatch.chdir(stack.folder)
    async with Client(tenant="globex") as client:
        assert (await client.run("echo", "hello")).output == "hello"
        assert "echo" in {spec.name for spec in await client.agents()}


async def test_a_tasks_options_reach_its_journal(client):
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    options = {"id": "t-1", "source": "shop", "user": "ada", "session": "s", "project": "p"}
    run_id = await client.submit(
        "echo", "hi", **options, budget=0.5, timeout=600, untrusted=True, traceparent=trace
    )

    first, *_ = [event async for event in client.events(run_id)]

    assert (first.user, first.traceparent[:35]) == ("ada", trace[:35])
    task = first.data
    assert (task.task_id, task.task_source, task.session, task.project) == ("t-1", "shop", "s", "p")
    assert (task.budget_usd, bool(task.deadline), task.trusted) == ("0.50", True, False)


@pytest.mark.parametrize(
    ("agent", "input", "options", "error", "cause"),
    [
        ("nobody", "hi", {}, tailrace.NotFound, "nobody"),
        ("stay", {"nights": 2}, {}, tailrace.InvalidInput, "firstNight"),
        ("echo", object(), {}, tailrace.InvalidInput, "JSON"),
        ("echo", "\ud800", {}, tailrace.InvalidInput, "JSON"),
        ("echo", "x" * (1 << 20), {}, tailrace.RequestError, "limit"),
        ("echo", "hi", {"budget": "0.000001"}, tailrace.BudgetExceeded, "ceiling"),
        ("echo", "hi", {"usr": "ada"}, TypeError, "usr"),
    ],
    ids=["agent", "schema", "not-json", "surrogate", "size", "budget", "option"],
)
async def test_failures_are_typed_and_name_their_cause(client, agent, input, options, error, cause):
    with pytest.raises(error, match=cause):
        await client.run(agent, input, **options)


async def test_a_token_reaches_its_own_tenant_only(stack, client):
    run_id = (await client.run("echo", "ours")).run_id
    operator = stack.connection["operator_token"]

    async with Client(stack.gateway, operator, tenant="acme") as acting:
        assert (await acting.result(run_id)).output == "ours"
    for token, tenant, error in [
        (stack.token("globex"), None, tailrace.NotFound),
        (stack.token("globex"), "acme", tailrace.AccessDenied),
        ("wrong", None, tailrace.AccessDenied),
    ]:
        async with Client(stack.gateway, token, tenant=tenant) as other:
            with pytest.raises(error):
                await other.status(run_id)


async def test_a_run_id_cannot_name_another_path(client):
    with pytest.raises(tailrace.NotFound, match="not a run's id"):
        await client.status("../agents")


async def test_a_wait_that_times_out_leaves_the_run_going(stack, client):
    run_id = await client.submit("gated", "slow")
    with pytest.raises(StillRunning) as raised:
        await client.result(run_id, timeout=0.05)
    assert raised.value.pending.run_id == run_id

    (stack.folder / "slow").touch()

    assert (await client.result(run_id)).output == "open"


async def test_many_waits_do_not_block_a_cancel(client):
    run_id = await client.submit("gated", "never")
    waits = asyncio.gather(*(client.result(run_id) for _ in range(120)), return_exceptions=True)
    await client.status(run_id)

    assert (await client.cancel(run_id)).status == "cancelled"
    assert {type(ending) for ending in await waits} == {tailrace.RunCancelled}


async def test_a_parked_run_is_awaited_until_a_person_answers(stack, client):
    run_id = await parked(client, "lost-1")
    waiting = asyncio.create_task(client.result(run_id))
    with pytest.raises(StillRunning, match="outcome_unknown"):
        await client.result(run_id, timeout=0.05)

    await client.resolve(run_id, "happened", "receipt 9")

    assert (await waiting).output == "receipt 9"
    assert payments(stack, "lost-1") == 1


async def test_runs_come_in_pages(client):
    submitted = [(await client.run("echo", str(n), user="pager")).run_id for n in range(3)]

    async def indexed():
        return len((await client.runs(user="pager", status="completed")).runs) == 3

    await eventually(indexed)
    first = await client.runs(user="pager", limit=2)
    second = await client.runs(user="pager", limit=2, after=first.next)

    assert [run.run_id for run in first.runs + second.runs] == submitted[::-1]


async def test_an_event_may_be_megabytes(client):
    events = [event async for event in client.events(await client.submit("hoarder", "go"))]

    [finished] = [event.data for event in events if isinstance(event.data, ToolFinished)]
    assert finished.content == "word " * 600_000


async def test_without_follow_the_events_end_at_the_present(client):
    run_id = await client.submit("gated", "never")

    events = [event async for event in client.events(run_id, follow=False)]

    assert events[0].ordinal == 1
    assert (await client.cancel(run_id)).status == "cancelled"


async def test_lost_answers_make_no_second_run(stack):
    async with relay(stack.gateway, [0, 0, 20]) as bad, Client(bad.url, stack.token()) as client:
        await client.run("payer", "once")

    assert bad.sent.count(b"POST /v1/tasks") == 4
    assert payments(stack, "once") == 1


async def test_events_resume_with_no_gap_and_no_repeat(stack, client):
    run_id = (await client.run("quoter", "hello")).run_id
    whole = [event async for event in client.events(run_id)]

    cuts = itertools.chain([0, 300], itertools.repeat(1500))
    async with relay(stack.gateway, cuts) as bad, Client(bad.url, stack.token()) as unlucky:
        pieced = [event async for event in unlucky.events(run_id)]

    assert bad.connections > 4
    assert pieced == whole
    assert [event.ordinal for event in whole] == list(range(1, len(whole) + 1))
    assert isinstance(whole[-1].data, RunResult)


async def test_an_answer_that_may_have_arrived_is_not_sent_again(stack, client):
    run_id = await parked(client, "lost-2")

    async with relay(stack.gateway, [0]) as bad, Client(bad.url, stack.token()) as unlucky:
        with pytest.raises(tailrace.Unavailable):
            await unlucky.resolve(run_id, "happened")

    assert bad.connections == 1


async def test_an_outage_ends_in_a_typed_error_that_says_how_to_retry(stack):
    async with (
        relay(stack.gateway, itertools.repeat(0)) as bad,
        Client(bad.url, stack.token(), retry_for=0.3) as client,
    ):
        with pytest.raises(tailrace.Unavailable, match=r"(?s)Cannot reach.*id='mine'"):
            await client.submit("echo", "hi", id="mine")


def test_outputs_are_typed_for_the_type_checker(tmp_path):
    source = tmp_path / "typed.py"
    source.write_text("""
from typing import Any, assert_type
from tailrace import Agent, Client, Result

agent = Agent("a", input=int, output=float)

async def use(client: Client) -> None:
    assert_type(await client.run(agent, 1), Result[float])
    assert_type(await client.run("a", 1, output=bytes, user="ada"), Result[bytes])
    assert_type(await client.run("a", 1), Result[Any])
    assert_type(await client.result("run", agent), Result[float])
    assert_type(await client.result("run", bytes, timeout=1), Result[bytes])
    await client.run(agent, 1, usr="ada")  # type: ignore[call-overload]
""")
    command = [sys.executable, "-m", "mypy", source]  # Any other option would spoil the cache.
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
