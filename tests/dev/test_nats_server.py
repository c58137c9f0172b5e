"""What a tenant's NATS account can and cannot reach."""

import asyncio
from contextlib import AsyncExitStack

import nats
import nats.errors
import nats.js.errors
import pytest
from nats.js.api import ConsumerConfig

from tailrace.errors import ConfigError
from tailrace_cli.dev.nats_config import Cluster
from tailrace_cli.dev.ports import free_port
from tailrace_schemas import subjects
from tests.support.servers import TENANTS, new_nats_server
from tests.support.waiting import eventually


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        async def connect(url):
            client = await nats.connect(url, allow_reconnect=False)
            stack.push_async_callback(client.close)
            return client

        yield connect


async def add_streams(core, tenants=TENANTS, **options):
    js = core.jetstream()
    for tenant in tenants:
        intake, results = subjects.intake_stream(tenant), subjects.results_stream(tenant)
        await js.add_stream(name=intake, subjects=[subjects.intake(tenant)], **options)
        await js.add_stream(name=results, subjects=[subjects.outbox(tenant, ">")], **options)
        await js.add_consumer(results, ConsumerConfig(durable_name="billing"))
    return js


async def assert_round_trip(js, tenant, name):
    ack = await tenant.jetstream().publish(subjects.TASKS, b"task")
    assert (await js.get_msg(subjects.intake_stream(name), ack.seq)).data == b"task"

    for body in (b"one", b"two"):
        await js.publish(subjects.outbox_result(name, "support"), body)
    results = await tenant.jetstream().pull_subscribe_bind("billing", subjects.results_stream(name))
    messages = await results.fetch(2)
    assert [message.data for message in messages] == [b"one", b"two"]
    for message in messages:
        await message.ack_sync()
    for _ in range(20):  # The server's own "JetStream is not enabled" must never win a race.
        assert (await results.consumer_info()).num_ack_pending == 0


async def test_a_tenant_submits_pulls_and_acknowledges(nats_server, connect):
    js = await add_streams(await connect(nats_server.url))
    await assert_round_trip(js, await connect(nats_server.tenant_url("acme")), "acme")


async def test_acknowledgements_work_in_their_newer_form(tmp_path, connect):
    server = new_nats_server(tmp_path)
    if server.version < (2, 14):
        pytest.skip("this nats-server has only the older form")
    server.config["feature_flags"] = {"js_ack_fc_v2": True}
    with server:
        js = await add_streams(await connect(server.url))
        await assert_round_trip(js, await connect(server.tenant_url("acme")), "acme")


async def test_live_events_reach_only_their_tenant(nats_server, connect):
    core = await connect(nats_server.url)
    heard = {}
    for name in TENANTS:
        tenant = await connect(nats_server.tenant_url(name))
        heard[name] = await tenant.subscribe(">")
        await tenant.flush()
        await tenant.flush()  # The first ping may overtake what is still buffered.
    for name in TENANTS:
        await core.publish(subjects.progress(name, "run_1"), name.encode())
    for name in TENANTS:
        first = await heard[name].next_msg()
        assert (first.subject, first.data) == ("tailrace.progress.run_1", name.encode())


async def test_a_tenant_reaches_nothing_else(nats_server, connect):
    core = await connect(nats_server.url)
    js = await add_streams(core)
    await js.publish(subjects.outbox_result("globex", "support"), b"private")
    pending = await (await js.pull_subscribe_bind("billing", "RESULTS_globex")).fetch(1)
    acme = await connect(nats_server.tenant_url("acme"))

    async def answer(subject):
        try:
            return (await acme.request(subject, b"", timeout=0.5)).data
        except (nats.errors.NoRespondersError, TimeoutError):
            return None

    forbidden = [
        subjects.intake("globex"),
        subjects.intake("acme"),
        subjects.outbox_result("acme", "support"),
        pending[0].reply,
        "$JS.API.CONSUMER.MSG.NEXT.RESULTS_globex.billing",
        "$JS.API.CONSUMER.INFO.RESULTS_globex.billing",
        "$JS.API.CONSUMER.DELETE.RESULTS_acme.billing",
        "$JS.API.STREAM.PURGE.RESULTS_globex",
        "$JS.API.STREAM.NAMES",
    ]
    for reply in await asyncio.gather(*map(answer, forbidden)):
        assert reply is None or b"not enabled for account" in reply
    await acme.publish(subjects.TASKS, b"task", reply=subjects.intake("globex"))
    await acme.jetstream().publish(subjects.TASKS, b"task")

    stored = {info.config.name: info.state.messages for info in await js.streams_info()}
    assert stored == {"INTAKE_acme": 2, "INTAKE_globex": 0, "RESULTS_acme": 0, "RESULTS_globex": 1}
    assert (await js.consumer_info("RESULTS_globex", "billing")).num_ack_pending == 1


async def test_a_password_is_required(nats_server):
    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        await nats.connect(f"nats://127.0.0.1:{nats_server.port}", allow_reconnect=False)


async def test_streams_may_reserve_more_than_the_disk_holds(nats_server, connect):
    core = await connect(nats_server.url)
    js = await add_streams(core, max_bytes=10 << 40)
    await js.publish(subjects.intake("acme"), bytes(3 << 20))
    assert (await js.stream_info("INTAKE_acme")).state.bytes > 3 << 20


@pytest.mark.parametrize("name", ["core", "2024", "a-b_c", "true", "sys"])
async def test_any_valid_name_can_be_a_tenant(tmp_path, connect, name):
    with new_nats_server(tmp_path / 'a "földer" $HOME', [name]) as server:
        js = await add_streams(await connect(server.url), [name])
        await assert_round_trip(js, await connect(server.tenant_url(name)), name)


async def test_three_nodes_form_a_cluster(tmp_path, connect):
    routes = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    async with AsyncExitStack() as stack:
        nodes = [
            stack.enter_context(
                new_nats_server(tmp_path / f"n{n}", cluster=Cluster(f"n{n}", route, routes, "pw"))
            )
            for n, route in enumerate(routes)
        ]
        core = await connect(nodes[0].url)

        async def placed():
            try:
                return await core.jetstream(timeout=1).add_stream(name="probe", num_replicas=3)
            except (nats.js.errors.APIError, nats.errors.NoRespondersError, TimeoutError):
                return None

        await eventually(placed)
        js = await add_streams(core, ["acme"], num_replicas=3)
        acme = await connect(nodes[1].tenant_url("acme"))
        ack = await acme.jetstream().publish(subjects.TASKS, b"task")
        assert len((await js.stream_info(ack.stream)).cluster.replicas) == 2


@pytest.mark.parametrize(
    ("binary", "problem"), [("/no/such/file", "not a program"), ("true", "not nats-server 2.9")]
)
def test_a_wrong_binary_is_named(tmp_path, monkeypatch, binary, problem):
    monkeypatch.setenv("TAILRACE_NATS_SERVER", binary)
    with pytest.raises(ConfigError, match=problem):
        new_nats_server(tmp_path)
