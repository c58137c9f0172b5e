"""What tenants cost while they send nothing, when a gateway starts, and when all go at once."""

import asyncio
import json
from collections import Counter
from functools import partial

import pytest

from tailrace import Agent
from tailrace.bus.control import stop_switches
from tailrace.bus.pull import PULL_SECONDS
from tailrace.bus.streams import SECOND
from tailrace.models.scripted import ScriptedModel
from tailrace.tasks import until_available
from tailrace_gateway import admission, nats_door
from tailrace_gateway.intake import Intake
from tailrace_gateway.nats_door import pull_seconds
from tailrace_gateway.outbound import Outbound
from tailrace_gateway.tenants import declare_intake_consumer, declare_tenant
from tailrace_schemas import subjects
from tailrace_schemas.api import Switch
from tests.support.stack import task_event
from tests.support.waiting import eventually


@pytest.mark.parametrize("tenants", [1, 100, 101, 250, 1000])
def test_idle_pulls_do_not_multiply_with_the_tenants(tenants):
    assert tenants / pull_seconds(tenants) <= 50
    assert (pull_seconds(tenants) == PULL_SECONDS) == (tenants <= 100)


async def test_a_long_pull_is_made_again_once_the_server_has_restarted(
    stack, bus, nats_server, monkeypatch
):
    monkeypatch.setattr(nats_door, "pull_seconds", lambda tenants: 10**7)
    pulls = await bus.nc.subscribe(
        f"$JS.API.CONSUMER.MSG.NEXT.INTAKE_acme.{subjects.INTAKE_CONSUMER}"
    )
    await bus.flush()
    await stack.up(Agent("echo", model=ScriptedModel(["Hello."])), without=["runner"])
    assert json.loads((await pulls.next_msg(30)).data)["expires"] > 60 * SECOND

    nats_server.process.kill()
    nats_server.start()
    client = await stack.nats()
    await client.request(subjects.TASKS, json.dumps(task_event("echo")).encode(), timeout=30)

    async def is_accepted():
        return (await stack.ok("GET", "/v1/runs"))["runs"]

    await eventually(is_accepted)


async def test_a_server_that_forgets_the_intakes_consumer_loses_and_repeats_no_task(
    stack, bus, nats_server, monkeypatch
):
    accept, held, is_back = Intake.accept, set(), asyncio.Event()

    async def holding(self, caller, event, *rest, **options):
        if event.data["input"] == "held":
            held.add(event.id)
            await is_back.wait()
        return await accept(self, caller, event, *rest, **options)

    async def send(text):
        await client.request(subjects.TASKS, json.dumps(task_event("echo", text)).encode(), 30)

    async def has(stream, messages):
        return (await until_available(partial(bus.stream_state, stream)))["messages"] == messages

    monkeypatch.setattr(Intake, "accept", holding)
    await stack.up(Agent("echo", model=ScriptedModel(["Hello."])))
    door = await bus.api(f"CONSUMER.INFO.INTAKE_acme.{subjects.INTAKE_CONSUMER}")
    assert door["config"]["mem_storage"]
    client = await stack.nats()
    for text in "done", "held", "done", "held":
        await send(text)
    await eventually(lambda: len(held) == 2)
    await eventually(partial(has, "RESULTS_acme", 2))

    nats_server.process.kill()
    nats_server.start()
    client = await stack.nats()
    await send("late")
    await eventually(partial(has, "RESULTS_acme", 3))
    is_back.set()
    await eventually(partial(has, "INTAKE_acme", 0))
    await eventually(partial(has, "RESULTS_acme", 5))
    assert len((await stack.ok("GET", "/v1/runs"))["runs"]) == 5


async def test_an_intakes_consumer_that_is_on_disk_stays_there(bus, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(bus.nc), "is_clustered", True)
        await declare_tenant(bus, "acme")
    await declare_intake_consumer(bus, "acme")
    door = await bus.api(f"CONSUMER.INFO.INTAKE_acme.{subjects.INTAKE_CONSUMER}")
    assert not door["config"].get("mem_storage")


async def test_declaring_a_tenant_again_writes_nothing(bus, monkeypatch):
    await declare_tenant(bus, "acme")
    api, asked = bus.api, Counter()

    def counting(operation, *rest, **options):
        asked[operation.split(".")[1]] += 1
        return api(operation, *rest, **options)

    monkeypatch.setattr(bus, "api", counting)
    await declare_tenant(bus, "acme")
    assert asked.keys() == {"INFO"}


async def test_backlogs_are_woken_in_small_rounds_that_tenants_share(stack, bus, monkeypatch):
    monkeypatch.setattr(admission, "WAKES_A_ROUND", 4)
    wake, in_flight, rounds = Outbound.wake, set(), []

    async def counting(self, pool, sent):
        if not in_flight:
            rounds.append(Counter())
        in_flight.add(sent.run)
        rounds[-1][sent.tenant] += 1
        try:
            return await wake(self, pool, sent)
        finally:
            in_flight.remove(sent.run)

    async def are_indexed(tenant):
        return len((await stack.ok("GET", "/v1/runs", who=tenant))["runs"]) == 7

    monkeypatch.setattr(Outbound, "wake", counting)
    await stack.up(Agent("echo", model=ScriptedModel(["Hello."])), without=["runner"])
    await stop_switches(bus).change(lambda _: [Switch()])
    await stack.stop("gateway")
    await stack.start("gateway")  # Which has then seen the switch.
    for tenant in ("acme", "globex"):
        for _ in range(7):
            await stack.submit("echo", who=tenant)
        await eventually(partial(are_indexed, tenant))
    await stack.stop("gateway")  # Or the switch could go off in the middle of a round.
    await stop_switches(bus).change(lambda _: [])
    await stack.start("gateway")
    await eventually(lambda: sum(each.total() for each in rounds) == 14)
    assert rounds == [{"acme": n, "globex": n} for n in (2, 2, 2, 1)]
