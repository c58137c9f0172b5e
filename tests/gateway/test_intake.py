"""Deduplication, and which agents a tenant's task can reach."""

import asyncio

import pytest

from tailrace_schemas import subjects
from tests.gateway.kit import Gate, Inbox, Ticket, echo, intake_drains, listed, publish, stored
from tests.support.stack import task_event

POOLS = {"open": {"app": "unused"}, "billing": {"app": "unused", "tenants": ["acme"]}}


async def test_a_task_sent_many_times_by_both_doors_runs_once(stack, bus):
    gate = Gate()
    gate.open()
    await stack.up(gate.agent())
    client = await stack.nats()
    inbox, event = await Inbox.on(client), task_event("held", user="ann")
    answers = await asyncio.gather(
        *(send for _ in range(20) for send in (stack.offer(event), publish(client, event)))
    )
    [run] = {answer.json["run_id"] for answer in answers[::2]}
    await inbox.take(1)
    assert (await stack.offer(event)).json == {"run_id": run}
    await publish(client, event)
    await intake_drains(bus)
    await listed(stack, 1, status="completed")
    assert len(gate.came) == await stored(bus, subjects.results_stream("acme")) == 1


async def test_the_same_id_from_another_user_is_a_conflict(stack):
    await stack.up(echo())
    client = await stack.nats()
    inbox = await Inbox.on(client)
    rivals = [task_event("echo", user, id="a", user=user) for user in ("ann", "bob", "cy")]
    answers = await asyncio.gather(*map(stack.offer, rivals))
    assert sorted(answer.status for answer in answers) == [202, 409, 409]
    await inbox.take(1)
    await publish(client, task_event("echo", id="a"))
    refused = (await inbox.take(2))[1]["data"]
    assert (refused["error"]["code"], refused["output"]) == ("conflict", None)


async def test_tenant_and_source_are_part_of_a_tasks_identity(stack):
    await stack.up(echo())
    runs = {
        await stack.submit("echo", id="a"),
        await stack.submit("echo", id="a", source="/other"),
        theirs := await stack.submit("echo", id="a", who="globex", tenant="acme"),
    }
    assert len(runs) == 3
    assert (await stack.events(theirs, "globex"))[0]["tenant"] == "globex"


async def test_a_repeat_gets_its_run_even_if_it_would_now_be_refused(stack):
    await stack.up(echo(), without=["runner"])
    run = await stack.submit("echo", id="a")
    await stack.register(echo("other"))
    await stack.stop("guardrail")
    assert await stack.submit("echo", id="a") == run


async def test_a_repeated_large_task_stores_no_second_payload(stack, bus):
    await stack.up(echo(), without=["runner"])
    event = task_event("echo", "x " * 450_000)
    await stack.offer(event)
    before = await stored(bus, "OBJ_PAYLOADS")
    assert (await stack.offer(event)).status == 202
    assert await stored(bus, "OBJ_PAYLOADS") == before > 0


async def test_with_no_runner_the_agent_stays_known_and_its_tasks_wait(stack):
    await stack.up(echo(input=Ticket))
    await stack.stop("runner")
    await stack.stop("gateway")
    await stack.start("gateway")
    [agent] = (await stack.ok("GET", "/v1/agents"))["agents"]
    assert agent["input_schema"]["required"] == ["subject"]
    assert (await stack.offer(task_event("echo", {}))).problem == (422, "invalid_input")

    client = await stack.nats()
    inbox = await Inbox.on(client)
    await publish(client, task_event("echo", {"subject": "a"}))
    await stack.submit("echo", {"subject": "b"})
    await listed(stack, 2, status="queued")
    await stack.start("runner")
    assert [event["data"]["status"] for event in await inbox.take(2)] == ["completed"] * 2


async def test_a_task_published_while_the_gateway_is_down_is_kept(stack):
    await stack.up(echo())
    await stack.stop("gateway")
    client = await stack.nats()
    inbox = await Inbox.on(client)
    await publish(client, task_event("echo", "Still here."))
    await stack.start("gateway")
    assert (await inbox.take(1))[0]["data"]["output"] == "Still here."


@pytest.mark.settings(pools=POOLS)
async def test_a_pool_serves_only_its_tenants_and_only_its_agents(stack):
    await stack.up(without=["runner"])
    await stack.register(echo("invoice"), pool="billing")
    await stack.start("runner open", echo(), pool="open")
    for tenant, expected in [("acme", ["echo", "invoice"]), ("globex", ["echo"])]:
        agents = (await stack.ok("GET", "/v1/agents", who=tenant))["agents"]
        assert [agent["name"] for agent in agents] == expected
    refused = await stack.offer(task_event("invoice"), "globex")
    assert refused.problem == (404, "unknown_agent")
    assert refused.json["detail"].endswith("The agents are: echo.")

    invoice = await stack.submit("invoice")
    await stack.result(await stack.submit("echo"))
    assert (await stack.view(invoice))["status"] == "queued"
    await stack.start("runner billing", echo("invoice"), pool="billing")
    assert (await stack.result(invoice))["status"] == "completed"
