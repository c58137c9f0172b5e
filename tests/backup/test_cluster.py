import pytest

from tailrace.bus import connect
from tailrace.bus.work import declare_pool
from tailrace.postgres import open_schema
from tailrace_cli.backup.manifest import verified
from tailrace_cli.backup.restoring import put_back
from tailrace_cli.backup.saving import back_up
from tailrace_gateway.tenants import Consumers, declare_tenant
from tailrace_schemas import subjects
from tailrace_schemas.api import NewConsumer
from tests.support.cluster import nats_nodes, use_debian_nats


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["trixie", "sid"])
async def test_replicated_streams_come_back_with_their_consumers(
    suite, make_settings, second, folder, tmp_path, monkeypatch
):
    def on(nodes, **more):
        urls = ",".join(node.url for node in nodes.values())
        return make_settings(nats_url=urls, storage={"replicas": 3}, **more)

    use_debian_nats(monkeypatch, suite)
    result = subjects.outbox_result("acme", "echo")
    with nats_nodes(tmp_path / "old", 3) as nodes:
        settings = on(nodes)
        async with (
            connect(settings, "test") as bus,
            open_schema(settings, "gateway", "tailrace_gateway"),
        ):
            await declare_pool(bus, "default", 5)
            await declare_tenant(bus, "acme")
            await Consumers(bus).add("acme", "shop", NewConsumer())
            for number in range(5):
                await bus.store(result, b"%d" % number)
            await bus.store(subjects.intake("acme"), b"task")
            consumer = await bus.nc.jetstream().pull_subscribe_bind("shop", "RESULTS_acme")
            for message in await consumer.fetch(2):
                await message.ack_sync()
            seal = bus.seal("acme", "run")
            await back_up(settings, folder)

    with nats_nodes(tmp_path / "new", 3) as nodes:
        settings = on(nodes, postgres_url=second.settings.postgres_url)
        await put_back(settings, verified(folder), folder)
        async with connect(settings, "test") as bus:
            await declare_tenant(bus, "acme")
            assert bus.seal("acme", "run") == seal
            assert await bus.store(result, b"5") == 6
            bind = bus.nc.jetstream().pull_subscribe_bind
            results = await (await bind("shop", "RESULTS_acme")).fetch(4)
            assert [message.data for message in results] == [b"2", b"3", b"4", b"5"]
            [task] = await (await bind("gateway", "INTAKE_acme")).fetch(1)
            assert task.data == b"task"
            door = await bus.api("CONSUMER.INFO.INTAKE_acme.gateway")
            assert not door["config"].get("mem_storage")
            assert len((await bus.api("STREAM.INFO.RESULTS_acme"))["cluster"]["replicas"]) == 2
