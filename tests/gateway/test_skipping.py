"""Consumers that pass over messages which nobody acknowledged, as 2.10 clusters' can."""

import asyncio

import pytest

from tailrace.bus import connect
from tailrace.bus.pull import Puller, delivery_of
from tailrace.tasks import until_available
from tailrace_gateway import lost_wakes, nats_door, skipping
from tailrace_gateway.tenants import Consumers, declare_tenant
from tailrace_schemas import subjects
from tailrace_schemas.api import NewConsumer
from tests.gateway.kit import Gate, Inbox, echo, intake_drains, publish, stored
from tests.support.cluster import nats_nodes, settings_for, use_debian_nats
from tests.support.stack import task_event
from tests.support.waiting import eventually

WORK, INTAKE = subjects.work_stream("default"), subjects.intake_stream("acme")


async def skip(nats_server, bus, stream, consumer, through):
    """Have the server believe that all up to there was delivered and acknowledged."""
    await asyncio.to_thread(nats_server.stop)
    [state] = nats_server.folder.glob(f"**/streams/{stream}/obs/{consumer}/o.dat")
    # A header; the ack floor and the last delivery, each as two sequences; two empty lists.
    state.write_bytes(bytes([22, 2, *[through] * 4, 0, 0]))
    await asyncio.to_thread(nats_server.start)
    info = await until_available(lambda: bus.api(f"CONSUMER.INFO.{stream}.{consumer}"))
    assert (info["delivered"]["stream_seq"], info["num_ack_pending"]) == (through, 0)


async def wakes_reach(bus, count):
    async def look():
        return (await bus.stream_state(WORK))["last_seq"] >= count

    await eventually(look)


@pytest.fixture
def looks(monkeypatch):
    """`await looks(n)` returns once the gateway has looked for lost wakes n more times."""
    made, look = [], lost_wakes.LostWakes.look

    async def counted(self):
        await look(self)
        made.append(1)

    async def more(times):
        made.clear()
        await eventually(lambda: len(made) >= times)

    monkeypatch.setattr(lost_wakes, "_REST_SECONDS", 0.05)
    monkeypatch.setattr(lost_wakes.LostWakes, "look", counted)
    return more


async def test_runs_whose_wakes_were_skipped_are_woken_again(stack, bus, nats_server, looks):
    await stack.up(echo(), without=["runner"])
    runs = [await stack.submit("echo") for _ in range(3)]
    await wakes_reach(bus, 3)
    await skip(nats_server, bus, WORK, "default", through=2)
    await stack.start("runner")
    assert [(await stack.result(run))["status"] for run in runs] == ["completed"] * 3


async def test_a_run_is_woken_again_if_the_server_has_deleted_its_wake(stack, bus, looks):
    await stack.up(echo(), without=["runner"])
    run = await stack.submit("echo")
    await wakes_reach(bus, 1)
    await bus.api(f"STREAM.PURGE.{WORK}")
    await wakes_reach(bus, 2)
    await stack.start("runner")
    assert (await stack.result(run))["status"] == "completed"


async def test_a_long_queue_gets_no_second_wake(stack, bus, looks):
    gate = Gate()
    await stack.up(gate.agent(), runner={"slots": 1, "drain": 0.2})
    first = await stack.submit("held")
    await gate.reached()
    await stack.reaches(first, "running")
    for _ in range(3):
        await stack.submit("held")
    await wakes_reach(bus, 4)
    await looks(50)
    assert (await bus.stream_state(WORK))["last_seq"] == 4


async def test_skipped_tasks_are_run_once_and_in_their_session_s_order(
    stack, bus, nats_server, monkeypatch
):
    monkeypatch.setattr(skipping, "consumers_can_skip", lambda _: True)
    monkeypatch.setattr(type(bus.nc), "is_clustered", True)
    monkeypatch.setattr(nats_door, "_LOOK_BACK_SECONDS", 0.05)
    await stack.up(echo())
    await stack.stop("gateway")
    client = await stack.nats()
    await publish(client, task_event("echo", id="first", session="s"))
    await publish(client, task_event("nobody", id="refused"))
    await publish(client, task_event("echo", id="second", session="s"))
    await skip(nats_server, bus, INTAKE, subjects.INTAKE_CONSUMER, through=2)
    assert await stored(bus, INTAKE) == 3

    monkeypatch.setattr(skipping, "consumers_can_skip", lambda _: False)  # As after an upgrade.
    inbox = await Inbox.on(await stack.nats())
    await stack.start("gateway")
    results = await inbox.by_task(3)
    assert results.pop("refused")["error"]["code"] == "unknown_agent"
    assert [(task, each["status"]) for task, each in results.items()] == [
        ("first", "completed"),
        ("second", "completed"),
    ]
    await intake_drains(bus)
    assert len(inbox.messages) == 3


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_on_an_old_cluster_a_consumer_has_one_replica_and_outlives_its_node(
    tmp_path, monkeypatch
):
    use_debian_nats(monkeypatch, "trixie")
    results = subjects.results_stream("acme")
    with nats_nodes(tmp_path, 3) as nodes:
        async with connect(settings_for(nodes), "test") as bus:

            async def info():
                return await until_available(lambda: bus.api(f"CONSUMER.INFO.{results}.shop"))

            await declare_tenant(bus, "acme")
            assert await skipping.intake_retention(bus, "acme") == "limits"
            await Consumers(bus).add("acme", "shop", NewConsumer())
            assert "replicas" not in (await info())["cluster"]
            await bus.api(f"CONSUMER.LEADER.STEPDOWN.{results}.shop")  # It has none to give way to.
            await bus.store(subjects.outbox_result("acme", "echo"), b"{}")
            async with Puller(bus, results, "shop").listening() as puller:
                await eventually(lambda: puller.fetch(1))
                node = nodes[(await info())["cluster"]["leader"]]
                node.process.kill()
                await asyncio.to_thread(node.start)
                [again] = await eventually(
                    lambda: until_available(lambda: puller.fetch(1)), timeout=90
                )
            assert delivery_of(again)[1] == 1

            monkeypatch.setattr(skipping, "consumers_can_skip", lambda _: False)
            await until_available(lambda: Consumers(bus).add("acme", "shop", NewConsumer()))
            assert (await info())["config"]["num_replicas"] == 3
