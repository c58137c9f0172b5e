"""Erasure on three replicated nodes, each of whose files must lose the marker."""

import asyncio
from types import SimpleNamespace

import pytest

from tailrace import Client
from tests.erasure.searching import ADA, MARK, in_files, in_nats, in_postgres, journals, overwritten
from tests.erasure.test_erasure import KEPT, LARGE, Shop, remember, shown
from tests.gateway.kit import echo
from tests.support.cluster import can_cluster, nats_nodes
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    pytest.mark.settings(storage={"replicas": 3}, guards={"max_context_bytes": 1 << 20}),
]


@pytest.fixture
def nodes(tmp_path):
    if not can_cluster(tmp_path):
        pytest.skip("The installed nats-server is too old for replicated streams.")
    with nats_nodes(tmp_path, 3) as nodes:
        yield list(nodes.values())


@pytest.fixture
def nats_server(nodes):
    """The cluster, for the fixtures that take one server."""
    return SimpleNamespace(
        url=",".join(node.url for node in nodes),
        service_url=lambda service: ",".join(node.service_url(service) for node in nodes),
    )


@pytest.mark.parametrize("one_is_down", [False, True])
async def test_every_node_overwrites_its_copy(stack, nodes, postgres_url, one_is_down):
    shop = Shop()
    await stack.up(shop.agent(), echo())
    await stack.start("memory")

    async def ended(agent, text, user, **task):
        run = await stack.submit(agent, text, user=user, **task)
        assert (await stack.result(run))["status"] == "completed"
        return run

    bobs = [await ended("shop", "B-1", "bob"), await ended("echo", KEPT, "bob", session="chat")]
    await ended("shop", "A-1", ADA)
    await ended("echo", MARK, ADA, session="chat")
    await ended("echo", "Large.", ADA, context=f"{MARK} " * (LARGE // 9))
    await remember(stack, ADA, MARK)

    def is_on_every_node():
        everywhere = set.intersection(*map(in_files, nodes))
        return everywhere >= {"KV_KEYS", "OBJ_PAYLOADS", "RESULTS_acme"} and journals(
            everywhere - {"OBJ_PAYLOADS"}
        )

    await eventually(is_on_every_node)
    before = await shown(stack, "bob", bobs)

    if one_is_down:
        await asyncio.to_thread(nodes[-1].process.kill)
    async with Client(stack.url, TOKENS["acme"]) as acme:
        removed = (await acme.erase_user(ADA)).removed
    assert (removed.runs, removed.memories) == (3, 2)
    if one_is_down:
        assert overwritten(in_files(nodes[-1]))
        await asyncio.to_thread(nodes[-1].start)

    def is_on_no_node():
        assert [overwritten(in_files(node)) for node in nodes] == [set()] * 3
        return True

    await eventually(is_on_no_node, timeout=60, interval=0.5)
    assert await in_nats(nodes[0]) | await in_postgres(postgres_url) == set()
    assert await shown(stack, "bob", bobs) == before
    repeat = await stack.result(await ended("shop", "A-1", "bob"))
    assert shop.refunded == ["B-1", "A-1"] and MARK not in repeat["output"]
