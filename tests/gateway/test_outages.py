"""While a service or a store is away nothing moves, and nothing is lost."""

import asyncio

import pytest

from tailrace.bus.remote import CHECK, RESERVE
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_server import PostgresServer
from tailrace_gateway import index
from tailrace_runner import waivers
from tailrace_schemas import subjects
from tests.gateway.kit import Gate, Inbox, echo, kinds, listed, payer, publish, stored
from tests.support.stack import task_event
from tests.support.waiting import eventually, impatient


async def test_without_the_guardrail_nothing_is_accepted_and_no_run_goes_on(
    stack, bus, caplog, monkeypatch
):
    monkeypatch.setattr(waivers, "WAIVER_SECONDS", 0)  # As when the last one has lapsed.
    gate = Gate()
    await stack.up(payer(lambda: gate.pass_through("pay")), echo(), without=["runner"])
    with impatient(CHECK):  # The runner adds these two up as it starts.
        await stack.start("runner", guards={"timeout": 0.3})
    client = await stack.nats()
    inbox = await Inbox.on(client)
    run = await stack.submit("payer")
    await gate.reached()
    await stack.stop("guardrail")
    with impatient(CHECK):
        gate.open()
        refused = await stack.offer(task_event("echo"))
        assert refused.problem == (503, "unavailable") and "guardrail" in refused.json["detail"]
        assert refused.headers["Retry-After"] == "1"
        await publish(client, task_event("echo"))
        await eventually(lambda: "Still waiting: The guardrail" in caplog.text)
    assert kinds(await stack.events(run))[-1] == "tool.started"
    assert await stored(bus, subjects.intake_stream("acme")) == 1

    await stack.start("guardrail")
    assert [event["data"]["status"] for event in await inbox.take(2)] == ["completed"] * 2
    assert gate.came == ["pay"]


async def test_without_the_ledger_no_model_is_called(stack, caplog):
    gate = Gate()
    gate.open()
    await stack.up(gate.agent(), without=["ledger"])
    with impatient(RESERVE):
        run = await stack.submit("held")
        await eventually(lambda: "Still waiting: The ledger" in caplog.text)
    assert gate.came == []
    assert (await stack.http("GET", "/v1/usage")).problem == (503, "unavailable")
    await stack.start("ledger")
    assert (await stack.result(run))["status"] == "completed"


@pytest.mark.settings(tenants={"acme": {"max_running": 4}})
async def test_a_second_gateway_serves_at_once_and_leads_when_the_first_stops(stack, bus):
    gate = Gate()
    await stack.up(gate.agent())
    client = await stack.nats()
    inbox = await Inbox.on(client)
    await stack.submit("held")
    await gate.reached()  # So the first one leads.
    port = free_port()
    await stack.start("gateway 2", gateway={"port": port})
    stack.url = f"http://127.0.0.1:{port}"
    for _ in range(20):
        await stack.submit("held")
        await publish(client, task_event("held"))
    await gate.reached(4)

    gate.open()
    await stack.stop("gateway")
    await listed(stack, 41, status="completed")
    assert len({event["run"] for event in await inbox.take(41)}) == 41
    assert len(gate.came) == await stored(bus, subjects.results_stream("acme")) == 41


async def test_a_leader_that_dies_between_publishing_and_saving_repeats_no_result(
    stack, bus, monkeypatch
):
    save, died_at = index.save, set()

    async def dying(db, changes, cursors):
        if first_time := {(change.id, change.status) for change in changes} - died_at:
            died_at.update(first_time)
            db.terminate()
        return await save(db, changes, cursors)

    monkeypatch.setattr(index, "save", dying)
    gate = Gate()
    await stack.up(gate.agent())
    inbox = await Inbox.on(await stack.nats())
    await asyncio.gather(*(stack.submit("held") for _ in range(5)))
    await listed(stack, 5, status="running")
    gate.open()
    await listed(stack, 5, status="completed")
    await inbox.take(5)
    assert len(gate.came) == await stored(bus, subjects.results_stream("acme")) == 5
    assert len(inbox.messages) == 5


@pytest.fixture
def own_postgres(tmp_path):
    with PostgresServer(tmp_path, port=free_port(), password="password", durable=False) as server:
        yield server


@pytest.mark.settings(tenants={"globex": {"rate": {"tasks": 100}}})
async def test_without_postgres_tasks_are_accepted_and_run_when_it_is_back(own_postgres, stack):
    gate = Gate()
    await stack.up(gate.agent(), postgres_url=own_postgres.url)
    inbox = await Inbox.on(await stack.nats())
    before = await stack.submit("held")
    await gate.reached()
    await asyncio.to_thread(own_postgres.stop)
    try:
        gate.open()
        during = await stack.submit("held")
        await stack.reaches(before, "completed")
        assert (await stack.view(during))["status"] == "queued"
        assert (await stack.http("GET", "/v1/runs")).problem == (503, "unavailable")
        assert (await stack.offer(task_event("held"), "globex")).problem == (503, "unavailable")
    finally:
        await asyncio.to_thread(own_postgres.start)
    assert {event["run"] for event in await inbox.take(2)} == {before, during}
    await listed(stack, 2, status="completed")


async def test_without_nats_http_says_so_and_all_goes_on_when_it_is_back(stack, nats_server):
    gate = Gate()
    await stack.up(gate.agent(), echo())
    run = await stack.submit("held")
    await gate.reached()
    await asyncio.to_thread(nats_server.stop)
    gate.open()
    assert (await stack.offer(task_event("echo"))).problem == (503, "unavailable")
    assert (await stack.http("GET", f"/v1/runs/{run}")).problem == (503, "unavailable")
    await asyncio.to_thread(nats_server.start)
    await publish(await stack.nats(), task_event("echo"))
    await listed(stack, 2, status="completed")
    assert len(gate.came) == 1
