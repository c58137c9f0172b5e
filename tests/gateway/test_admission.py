"""Shares, rates, queue limits and the stop switch."""

import pytest

from tailrace_schemas import subjects
from tests.gateway.kit import (
    Gate,
    Inbox,
    echo,
    intake_drains,
    kinds,
    listed,
    payer,
    publish,
    stored,
)
from tests.support.stack import task_event
from tests.support.waiting import eventually

BATCH = {"Content-Type": "application/cloudevents-batch+json"}


@pytest.fixture(autouse=True)
def fresh_counts(monkeypatch):
    """After a slow count the gateway would rest, and go by that count for up to a second."""
    monkeypatch.setattr("tailrace_gateway.capacity._REST_PER_MEASURING", 0)


def acme(**limits):
    return pytest.mark.settings(tenants={"acme": limits})


async def stop(stack, **switch):
    return await stack.ok("POST", "/v1/switches", switch, who="operator")


async def resume(stack, **scope):
    return await stack.ok("DELETE", "/v1/switches", who="operator", **scope)


@acme(max_running=3)
async def test_a_tenant_runs_only_its_share_and_its_backlog_delays_no_other(stack, bus):
    gate = Gate()
    await stack.up(gate.agent(), echo())
    await stack.ok("POST", "/v1/tasks", [task_event("held") for _ in range(100)], headers=BATCH)
    await listed(stack, 3, status="running")
    await listed(stack, 97, status="queued")
    assert await stored(bus, subjects.work_stream("default")) == 3

    await stack.stop("gateway")  # A new leader finds the same seats taken.
    await stack.start("gateway")
    await stack.result(await stack.submit("echo", who="globex"), "globex")
    assert len(gate.came) == 3
    gate.open()
    await listed(stack, 100, status="completed")
    assert len(gate.came) == 100


@acme(max_running=1)
async def test_a_backlog_runs_oldest_first_even_as_more_arrive(stack):
    gate = Gate()
    await stack.up(gate.agent())
    for n in range(30):
        last = await stack.submit("held", str(n))
        if n == 0:
            await gate.reached()
        elif n == 14:
            await listed(stack, 15)
            gate.open()
    await stack.result(last)
    assert gate.came[:15] == [str(n) for n in range(15)]
    await listed(stack, 30, status="completed")


@acme(max_running=1)
async def test_a_run_that_waits_for_a_person_or_is_cancelled_frees_its_seat(stack):
    async def broken():
        raise ConnectionError

    await stack.up(payer(broken), Gate().agent(), echo())
    _, held, last = [await stack.submit(agent) for agent in ("payer", "held", "echo")]
    await stack.reaches(held, "running")
    await stack.ok("POST", f"/v1/runs/{held}/cancel")
    assert (await stack.result(last))["status"] == "completed"


@acme(rate={"tasks": 3, "per": "hour"})
async def test_the_rate_counts_each_task_once_and_outlives_the_gateway(stack):
    await stack.up(echo())
    for task in "aaabbc":
        await stack.submit("echo", id=task)
    await stack.stop("gateway")
    await stack.start("gateway")
    refused = await stack.offer(task_event("echo"))
    assert refused.problem == (429, "rate_limited") and "3 tasks" in refused.json["detail"]
    assert refused.headers["Retry-After"] == "1200"
    await stack.submit("echo", id="a")
    await stack.submit("echo", who="globex")


@acme(rate={"tasks": 4})
async def test_a_batch_above_the_rate_gets_through_when_it_is_sent_again(stack):
    await stack.up(echo())
    batch = [task_event("echo") for _ in range(8)]

    async def accepted():
        return (await stack.http("POST", "/v1/tasks", batch, headers=BATCH)).status == 202

    assert not await accepted()
    await eventually(accepted, interval=0.3)
    await listed(stack, 8, status="completed")


@acme(rate={"tasks": 40})
async def test_over_nats_tasks_above_the_rate_wait_their_turn(stack, bus):
    await stack.up(echo())
    client = await stack.nats()
    inbox = await Inbox.on(client)
    for _ in range(120):
        await publish(client, task_event("echo"))
    assert {event["data"]["status"] for event in await inbox.take(120)} == {"completed"}
    await intake_drains(bus)
    door = await bus.api(f"CONSUMER.INFO.INTAKE_acme.{subjects.INTAKE_CONSUMER}")
    assert door["delivered"]["consumer_seq"] < 3 * 120, "they were tried again and again"


@acme(rate={"tasks": 2, "per": "hour"})
async def test_over_nats_the_rate_holds(stack, bus):
    await stack.up(echo())
    client = await stack.nats()
    for _ in range(5):
        await publish(client, task_event("echo"))
    await listed(stack, 2, status="completed")
    assert await stored(bus, subjects.intake_stream("acme")) == 3


@acme(max_running=1, max_queued=3)
async def test_a_full_queue_refuses_over_http_and_holds_back_over_nats(stack, bus):
    gate = Gate()
    await stack.up(gate.agent())
    await stack.submit("held")
    await listed(stack, 1, status="running")
    for queued in range(1, 4):
        await stack.submit("held")
        await listed(stack, queued, status="queued")
    refused = await stack.offer(task_event("held"))
    assert refused.problem == (429, "rate_limited") and "max_queued" in refused.json["detail"]
    await publish(await stack.nats(), task_event("held"))
    await stack.submit("held", who="globex")
    assert await stored(bus, subjects.intake_stream("acme")) == 1
    gate.open()
    await listed(stack, 5, status="completed")


@acme(max_queued=1)
async def test_tasks_that_have_left_the_queue_do_not_count_against_it(stack):
    await stack.up(echo())
    for done in range(1, 6):
        await stack.submit("echo")
        await listed(stack, done, status="completed")


@pytest.mark.parametrize(
    ("scope", "stopped"),
    [
        ({"tenant": "acme"}, {"acme a", "acme b"}),
        ({"agent": "a"}, {"acme a", "globex a"}),
        ({"tenant": "acme", "agent": "a"}, {"acme a"}),
        ({}, {"acme a", "acme b", "globex a", "globex b"}),
    ],
)
@acme(max_running=1)
async def test_a_switch_stops_what_it_names_until_it_is_resumed(stack, scope, stopped):
    gate = Gate()
    gate.open()
    await stack.up(gate.agent("a"), gate.agent("b"))
    await stop(stack, **scope, reason="Drill.")
    await stack.stop("gateway")
    await stack.start("gateway")
    every = ["acme a", "acme b", "globex a", "globex b"]
    for name in every * 3:
        tenant, agent = name.split()
        await stack.submit(agent, name, who=tenant)
    for name in every:
        tenant, agent = name.split()
        status = "queued" if name in stopped else "completed"
        await listed(stack, 3, tenant, agent=agent, status=status)
    assert set(gate.came) == set(every) - stopped

    assert await resume(stack, **scope) == {"switches": []}
    for tenant in ("acme", "globex"):
        await listed(stack, 6, tenant, status="completed")


async def test_a_switch_lets_the_step_in_flight_finish_and_starts_no_other(stack, bus):
    gate = Gate()
    await stack.up(payer(lambda: gate.pass_through("pay")))
    run = await stack.submit("payer")
    await gate.reached()
    await stop(stack, agent="payer", reason="Bad prompt.")
    await stop(stack, tenant="acme")
    await listed(stack, 1, status="running")
    gate.open()
    assert "Bad prompt." in (await stack.reaches(run, "waiting"))["reason"]
    assert kinds(await stack.events(run))[-2:] == ["tool.finished", "run.released"]

    async def costs_nothing():
        return await stored(bus, subjects.work_stream("default")) == 0

    await eventually(costs_nothing)
    assert len((await resume(stack, agent="payer"))["switches"]) == 1
    await resume(stack, tenant="acme")
    assert (await stack.result(run))["output"] == "Paid."
    assert gate.came == ["pay"]


@acme(max_queued=2)
async def test_stopped_runs_count_as_queued(stack):
    await stack.up(echo())
    await stop(stack)
    for _ in range(2):
        await stack.submit("echo")
    await listed(stack, 2, status="queued")
    assert (await stack.offer(task_event("echo"))).problem == (429, "rate_limited")


async def test_stopped_runs_keep_their_deadlines(stack):
    await stack.up(echo())
    await stop(stack)
    hurried = await stack.submit("echo", timeout=1.5)
    assert (await stack.result(hurried))["error"]["code"] == "deadline_exceeded"


async def test_a_switch_that_would_match_nothing_is_refused(stack):
    await stack.up(echo(), without=["runner"])
    for switch in ({"tenant": "acm"}, {"agent": "ech"}, {"tenant": ""}):
        answer = await stack.http("POST", "/v1/switches", switch, who="operator")
        assert answer.problem == (404, "not_found")
    assert await stack.ok("GET", "/v1/switches", who="operator") == {"switches": []}
