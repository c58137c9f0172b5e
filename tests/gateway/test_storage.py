"""Retention, and stores that are full."""

import pytest

from tailrace.bus.journal import JetStreamJournal
from tailrace_gateway import reaper
from tailrace_schemas import subjects
from tailrace_schemas.money import to_nanos
from tests.gateway.kit import Gate, Inbox, echo, listed, payer, publish, stored, valid_event
from tests.support.stack import task_event
from tests.support.waiting import eventually

AT_ONCE = {"retention_days": 1e-9}
LARGE = "x " * 450_000


async def is_removed(stack, run):
    async def gone():
        return (await stack.http("GET", f"/v1/runs/{run}")).status == 404

    await eventually(gone)


async def fill(stack, agent, input, **task):
    """Submit until a task is refused. Return the runs, and the refusal."""
    runs = []
    while (answer := await stack.offer(task_event(agent, input, **task))).status == 202:
        runs.append(answer.json["run_id"])
        assert len(runs) < 2000
    return runs, answer


@pytest.mark.settings(storage=AT_ONCE)
async def test_retention_removes_finished_runs_with_their_payloads_and_no_live_one(stack, bus):
    async def broken():
        raise ConnectionError

    gate, payloads = Gate(), JetStreamJournal(bus).payloads
    await stack.up(echo(), gate.agent(), payer(broken))
    inbox = await Inbox.on(await stack.nats())
    running, parked = await stack.submit("held", LARGE), await stack.submit("payer")
    finished = await stack.submit("echo", LARGE, id="a")
    await is_removed(stack, finished)
    await listed(stack, 2)
    await stack.reaches(parked, "outcome_unknown")
    await stack.reaches(running, "running")
    assert {name.split("/")[1] for name in await payloads.names()} == {running}

    assert await stack.submit("echo", "A new run.", id="a") == finished
    assert (await inbox.take(2))[1]["data"]["output"] == "A new run."
    gate.open()
    await listed(stack, 1)
    assert await payloads.names() == []
    spent = to_nanos((await stack.ok("GET", "/v1/usage"))["spent_usd"])
    assert spent > sum(to_nanos(event["data"]["cost_usd"]) for event in await inbox.take(3))


@pytest.mark.settings(storage=AT_ONCE)
async def test_a_payload_whose_append_lost_the_fence_goes_with_its_run(stack, bus):
    payloads = JetStreamJournal(bus).payloads
    await stack.up(echo(), without=["runner"])
    run = await stack.submit("echo")
    await payloads.put(f"acme/{run}/orphan", b"{}")
    await stack.ok("POST", f"/v1/runs/{run}/cancel")
    await is_removed(stack, run)
    await listed(stack, 0)
    assert await payloads.names() == []


@pytest.mark.settings(storage=AT_ONCE)
async def test_a_run_is_kept_until_the_ledger_has_settled_it(stack, monkeypatch, caplog):
    monkeypatch.setattr(reaper, "_REST_AFTER_OUTAGE", 0.1)
    gate = Gate()
    await stack.up(gate.agent())
    run = await stack.submit("held")
    await gate.reached()
    await stack.stop("ledger")
    gate.open()
    await eventually(lambda: "Old runs are kept" in caplog.text)
    result = await stack.result(run)
    await stack.start("ledger")
    await is_removed(stack, run)
    assert (await stack.ok("GET", "/v1/usage"))["spent_usd"] == result["cost_usd"]


@pytest.mark.settings(storage={"partitions": 1, "journal_bytes": 2_000_000})
async def test_a_full_journal_refuses_new_tasks_and_leaves_room_for_live_runs(stack, bus):
    gate = Gate()
    await stack.up(gate.agent(), echo())
    live = await stack.submit("held")
    await gate.reached()
    await stack.ok("POST", "/v1/switches", {"agent": "echo"}, who="operator")
    runs, refused = await fill(stack, "echo", "x " * 20_000)
    assert refused.problem == (503, "unavailable") and "journal_bytes" in refused.json["detail"]
    client = await stack.nats()
    await publish(client, task_event("echo", "x " * 30_000))
    gate.open()
    assert (await stack.result(live))["status"] == "completed"
    assert await stored(bus, subjects.intake_stream("acme")) == 1

    await stack.ok("DELETE", "/v1/switches", who="operator", agent="echo")
    await stack.stop("gateway")
    await stack.start("gateway", storage={"journal_bytes": 100_000_000})
    await listed(stack, len(runs) + 2, status="completed")


@pytest.mark.settings(storage={"payload_bytes": 4_000_000})
async def test_a_full_payload_store_refuses_new_tasks(stack):
    await stack.up(echo(), without=["runner"])
    runs, refused = await fill(stack, "echo", LARGE)
    assert refused.problem == (503, "unavailable") and "payload_bytes" in refused.json["detail"]
    assert len(runs) == 3
    for run in runs:
        assert (await stack.events(run))[0]["data"]["input"] == LARGE


@pytest.mark.settings(storage={"results_bytes": 100_000})
async def test_unread_results_refuse_new_tasks_and_none_is_dropped(stack, bus):
    gate = Gate()
    await stack.up(gate.agent())
    made = await stack.ok("PUT", "/v1/consumers/shop")
    runs = [await stack.submit("held", context="x " * 4000) for _ in range(30)]
    gate.open()
    await listed(stack, 30, status="completed")
    assert await stored(bus, made["stream"]) < 30
    more, refused = await fill(stack, "held", "")
    assert refused.problem == (429, "rate_limited") and "unread" in refused.json["detail"]
    await stack.result(await stack.submit("held", who="globex"), "globex")

    client = await stack.nats()
    consumer = await client.jetstream().pull_subscribe_bind("shop", made["stream"])
    received = []
    for _ in runs + more:
        [message] = await consumer.fetch(1, timeout=20)
        received.append(valid_event(message)["run"])
        await message.ack_sync()
    assert sorted(received) == sorted(runs + more)

    async def accepted():
        return (await stack.offer(task_event("held"))).status == 202

    await eventually(accepted)


@pytest.mark.settings(storage={"results_bytes": 50_000})
async def test_a_tenant_with_no_consumer_is_never_held_back_by_its_results(stack):
    await stack.up(echo())
    inbox = await Inbox.on(await stack.nats())
    for done in range(1, 21):
        await stack.submit("echo", context="x " * 4000)
        await inbox.take(done)


@pytest.mark.settings(storage={"intake_bytes": 20_000})
async def test_a_full_intake_stream_refuses_the_publish(stack):
    await stack.up(echo())
    await stack.stop("gateway")
    client = await stack.nats()
    inbox = await Inbox.on(client)
    await publish(client, task_event("echo", "x " * 6000, id="kept"))
    with pytest.raises(Exception, match="maximum bytes"):
        await publish(client, task_event("echo", "x " * 6000))
    await stack.start("gateway")
    assert list(await inbox.by_task(1)) == ["kept"]
