"""The ordinary way to pull results, from a tenant's own account."""

import json

import pytest
from nats.js.errors import BadRequestError

from tests.gateway.kit import echo


async def test_pull_subscribe_finds_the_tenants_own_stream_and_nothing_else(stack):
    await stack.up(echo())
    await stack.ok("PUT", "/v1/consumers/shop", {})
    run = await stack.submit("echo")
    acme, globex = await stack.nats("acme"), await stack.nats("globex")

    for _ in range(20):  # The server's own "JetStream is not enabled" must never win a race.
        inbox = await acme.jetstream().pull_subscribe("tailrace.results.*", durable="shop")
    [message] = await inbox.fetch(1, timeout=30)
    assert json.loads(message.data)["data"]["run_id"] == run

    async def names(body):
        return json.loads((await globex.request("$JS.API.STREAM.NAMES", body)).data)

    assert (await names(b""))["streams"] == ["RESULTS_globex"]
    for body in b'{"subject": "outbox.acme.>"}', b"[", b"\xff":
        assert "streams" not in await names(body)


async def test_a_consumer_that_was_never_added_says_how_to_add_it(stack):
    await stack.up(echo())
    js = (await stack.nats()).jetstream()
    for attempt in (
        lambda: js.pull_subscribe("tailrace.results.*", durable="shop"),
        lambda: js.pull_subscribe("tailrace.results.echo"),
        lambda: js.subscribe("tailrace.results.*"),
    ):
        with pytest.raises(BadRequestError, match="tailrace consumer add NAME --tenant acme"):
            await attempt()
    assert (await stack.ok("GET", "/v1/consumers"))["consumers"] == []
