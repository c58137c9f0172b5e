import asyncio
import signal
from contextlib import AsyncExitStack
from functools import partial

import pytest
from nats.aio.client import ServerVersion

from tailrace.bus import connect
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.streams import declare_stream, require_fencing
from tailrace.config import Settings
from tailrace.errors import ConfigError, Unavailable
from tailrace.tasks import until_available
from tests.bus.records import events, new_run
from tests.support.cluster import can_cluster, nats_nodes, settings_for
from tests.support.waiting import eventually


async def refusal(settings):
    with pytest.raises(ConfigError) as refused:
        async with connect(settings, "test"):
            pass
    return refused.value.message


@pytest.mark.parametrize("version", ["2.9.10", "2.9.25", "2.10.22"])
def test_a_server_with_a_weak_fence_may_only_stand_alone(version):
    require_fencing(1, ServerVersion(version))
    with pytest.raises(ConfigError, match=f"{version} is too old"):
        require_fencing(3, ServerVersion(version))


async def test_a_real_old_cluster_is_refused(tmp_path):
    if can_cluster(tmp_path):
        pytest.skip("The installed nats-server is new enough.")
    with nats_nodes(tmp_path, 3, joined=False) as nodes:
        assert "Upgrade the cluster to 2.10.23" in await refusal(settings_for(nodes))


async def test_a_changed_partition_count_is_refused(bus, nats_server):
    for partitions in (2, 8):
        settings = Settings(nats_url=nats_server.url, storage={"partitions": partitions})
        assert "set it to 4" in await refusal(settings)
    assert "JOURNAL_4" not in (await bus.api("STREAM.NAMES"))["streams"]


async def test_replicas_without_a_cluster_are_refused(clustering, nats_server):
    settings = Settings(nats_url=nats_server.url, storage={"replicas": 3})
    assert "set storage.replicas to 1" in await refusal(settings)


async def test_a_process_without_the_setting_does_not_drop_the_replicas(shared_cluster):
    async with connect(settings_for(shared_cluster), "test"):
        assert "Set it to 3" in await refusal(settings_for(shared_cluster, replicas=1))


async def test_a_size_that_the_server_cannot_give_names_the_fix(nats_server):
    settings = Settings(nats_url=nats_server.url, storage={"payload_bytes": 1 << 60})
    assert "max_file_store" in await refusal(settings)


async def test_a_changed_size_is_applied_and_keeps_the_data(bus, nats_server):
    run = new_run()
    await JetStreamJournal(bus).append(events(run, "kept"), 0)
    settings = Settings(nats_url=nats_server.url, storage={"journal_bytes": 4 << 20})
    async with connect(settings, "test"):
        assert (await bus.api("STREAM.INFO.JOURNAL_0"))["config"]["max_bytes"] == 1 << 20
    assert len(await JetStreamJournal(bus).read("acme", run)) == 1


async def test_services_that_start_together_on_a_new_cluster_share_one_journal(cluster):
    async with asyncio.timeout(90), AsyncExitStack() as stack:
        connecting = (connect(settings_for(cluster), f"test-{n}") for n in range(6))
        buses = await asyncio.gather(*map(stack.enter_async_context, connecting))
        journals = [JetStreamJournal(bus) for bus in buses]
        for number in range(4):
            run, position = f"run_{number:032x}", 0
            for journal in journals:
                position = await until_available(
                    lambda j=journal, r=run, p=position: j.append(events(r, "a"), p)
                )
            assert [len(await journal.read("acme", run)) for journal in journals] == [6] * 6


async def test_a_connection_that_the_server_ends_with_an_error_is_made_again(bus):
    await bus.publish("x" * 10_000)  # Longer than a line of the protocol may be.
    await eventually(lambda: bus.nc.stats["reconnects"])
    assert await until_available(lambda: bus.stream_state("JOURNAL_0"))


async def test_large_requests_to_a_frozen_server_can_be_cancelled(bus, nats_server):
    nats_server.process.signal(signal.SIGSTOP)
    try:
        sent = bus.nc.stats["out_msgs"]
        asking = [bus.request("nobody", b"x" * 700_000, timeout=600) for _ in range(40)]
        tasks = list(map(asyncio.create_task, asking))
        await eventually(lambda: bus.nc.stats["out_msgs"] == sent + 40)
        for task in tasks:
            task.cancel()
        await eventually(lambda: all(task.cancelled() for task in tasks), timeout=10)
    finally:
        nats_server.process.signal(signal.SIGCONT)


async def test_a_message_that_was_refused_is_never_taken_for_stored_when_sent_again(shared_cluster):
    async with connect(settings_for(shared_cluster), "test") as bus:
        await declare_stream(bus, "SMALL", ["small"], max_bytes=1000)
        await until_available(lambda: bus.store("small", b"x" * 800))
        send = partial(bus.store, "small", b"x" * 800, {"Nats-Msg-Id": "a"})
        with pytest.raises(Unavailable, match="maximum bytes"):
            await send()
        await bus.api("STREAM.PURGE.SMALL")
        try:
            position = await send()
        except Unavailable:
            position = None
        stored = await bus.stored("SMALL", last_by_subj="small")
        assert position == (stored and stored.seq)


@pytest.mark.parametrize("leader_answers", [True, False])
async def test_a_replica_that_knows_no_leader_does_not_outshout_the_leader(bus, leader_answers):
    kind = b'{"type":"io.nats.jetstream.api.v1.stream_info_response",'

    async def cluster(request):
        await request.respond(kind + b'"error":{"code":503,"err_code":10008,"description":"away"}}')
        if leader_answers:
            await request.respond(kind + b'"total":7}')

    async with bus.subscribed("$JS.API.MADE.UP", cluster):
        if leader_answers:
            assert (await bus.api("MADE.UP"))["total"] == 7
        else:
            with pytest.raises(Unavailable, match="10008"):
                await bus.api("MADE.UP", timeout=600)
