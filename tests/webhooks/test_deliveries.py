"""The queue of deliveries, and results and approvals as Standard Webhooks."""

import asyncio
import json
import time

import pytest
from aiohttp import web

from tailrace import Agent
from tailrace.models.scripted import ScriptedModel, call
from tailrace_gateway import courier
from tailrace_gateway.deliveries import Deliveries, Outgoing, SecretHeader
from tailrace_gateway.delivery_attempt import attempt
from tailrace_gateway.webhooks.forwarder import CONSUMER
from tests.gateway.travel import Travel, decide, pending
from tests.support.deliveries import gateway_pool, listed
from tests.support.deployment import Deployment
from tests.support.servers import TOKENS
from tests.support.waiting import eventually
from tests.webhooks.kit import posted

ECHO = Agent("echo", model=ScriptedModel(["Hello."]))


def endpoints(trackers, **changes):
    table = {"tenant": "acme", "url": f"{trackers.url}/signed/shop", "secrets": ["hook"]}
    return {"endpoints": {name: table | change for name, change in changes.items()}}


async def test_results_and_approvals_arrive_signed_at_the_endpoints_that_want_them(
    trackers, stack, monkeypatch
):
    monkeypatch.setenv("TAILRACE_SECRET_ACME__NEXT", "whsec_" + "bmV4dA==")
    narrow = {"url": f"{trackers.url}/signed/narrow", "events": ["results"], "agents": ["echo"]}
    webhooks = endpoints(trackers, shop={"secrets": ["next", "hook"]}, narrow=narrow)
    await stack.up(ECHO, Travel().agent(call("pay", amount=50)), webhooks=webhooks)
    await stack.result(await stack.submit("echo", who="globex"), who="globex")

    run = await stack.submit("travel")
    [asked] = await posted(trackers, 1)
    assert (asked["type"], asked["data"]["tool"]) == ("tailrace.approval.requested.v1", "pay")
    assert asked["timestamp"] == asked["time"]
    await decide(stack, (await pending(stack))[0])
    [result] = [each for each in await posted(trackers, 3) if "output" in each["data"]]
    assert result["data"] == await stack.result(run)

    await stack.submit("echo")
    await listed(stack, "delivered", 5)
    assert [path for path, _ in trackers.posts].count("/signed/narrow") == 1
    await listed(stack, "delivered", 0, who="globex")


async def test_a_failed_webhook_is_listed_and_resent_to_the_mended_url(trackers, stack, tmp_path):
    project = Deployment(tmp_path / "project")

    async def cli(*words):
        env = {"TAILRACE_URL": stack.url, "TAILRACE_TOKEN": TOKENS["acme"]}
        return (await asyncio.to_thread(project.cli, "webhooks", *words, env=env)).stdout

    await stack.up(ECHO, webhooks=endpoints(trackers, shop={"url": f"{trackers.url}/typo"}))
    run = await stack.submit("echo")
    [failed] = await listed(stack, "failed", 1)
    assert (failed["run_id"], failed["destination"], failed["attempts"]) == (run, "shop", 3)
    assert "The receiver answered 404." in " ".join((await cli("deliveries")).split())
    resend = f"/v1/deliveries/{failed['id']}/resend"
    assert (await stack.http("POST", resend, who="globex")).problem == (404, "not_found")

    await stack.stop("gateway")
    await stack.start("gateway", webhooks=endpoints(trackers, shop={}))
    assert json.loads(await cli("resend", "--failed", "--json")) == {"deliveries": 1}
    await listed(stack, "delivered", 1)
    assert [each.headers["webhook-id"] for each in trackers.attempts] == [failed["id"]] * 4
    assert (await stack.http("POST", resend)).problem == (409, "conflict")

    async def consumers():
        return [each["consumer"] for each in (await stack.ok("GET", "/v1/consumers"))["consumers"]]

    async def none_is_left():
        return not await consumers()

    assert await consumers() == [CONSUMER]
    await stack.stop("gateway")
    await stack.start("gateway")
    await eventually(none_is_left)


async def test_a_stuck_endpoint_delays_no_other_and_loses_nothing_to_a_restart(trackers, stack):
    await stack.start("gateway")
    trackers.gates["/open/stuck"] = gate = asyncio.Event()
    async with gateway_pool(stack) as pool:

        async def enqueue(name, number, **more):
            request = Outgoing(f"{trackers.url}/open/{name}", b"%d" % number)
            about = {"kind": "test", "user": None, "run": None, **more}
            return await Deliveries(pool).enqueue("acme", f"{name}{number}", request, **about)

        assert all([await enqueue("stuck", number) for number in range(20)])
        assert not await enqueue("stuck", 0)
        await eventually(lambda: len(trackers.attempts) == courier.AT_ONCE_TO_AN_ENDPOINT)
        trackers.troubles += [web.Response(status=503), web.Response(status=503)]
        for number in range(5):
            await enqueue("ordered", number, series="one")

    assert await posted(trackers, 5) == [0, 1, 2, 3, 4]
    assert len(trackers.attempts) == courier.AT_ONCE_TO_AN_ENDPOINT + 7
    await stack.stop("gateway")
    gate.set()
    await stack.start("gateway")
    await listed(stack, "delivered", 25)
    assert {body for path, body in trackers.posts if path == "/open/stuck"} == set(range(20))
    first = await stack.ok("GET", "/v1/deliveries", status="delivered", limit=20)
    rest = await stack.ok("GET", "/v1/deliveries", status="delivered", after=first["next"])
    assert (len(rest["deliveries"]), rest["next"]) == (5, None)


async def test_a_delivery_is_dropped_past_retention(trackers, stack):
    await stack.start("gateway", storage={"retention_days": 1e-6})
    async with gateway_pool(stack) as pool:
        request = Outgoing(f"{trackers.url}/open/a", b"1")
        await Deliveries(pool).enqueue("acme", "a", request, kind="test", user=None, run=None)

        async def is_gone():
            return not await pool.fetch("SELECT FROM deliveries")

        await eventually(is_gone)
    assert trackers.posts


def refusal(status, body=None, **headers):
    named = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return web.json_response(body, status=status, headers=named)


async def test_each_receivers_answers_are_read_by_its_own_rules(trackers, settings):
    reset = int(time.time()) + 1000
    for receiver, response, expected in [
        ("webhook", refusal(400), (False, 0)),
        ("webhook", refusal(302, Location="/open/elsewhere"), (False, 0)),
        ("webhook", refusal(410), (True, 0)),
        ("webhook", refusal(503, Retry_After=90), (False, 90)),
        ("webhook", refusal(429, Retry_After="9" * 400), (False, 86_400)),
        ("webhook", refusal(429, Retry_After="soon"), (False, 0)),
        ("github", refusal(403, {"message": "Resource not accessible"}), (True, 0)),
        ("github", refusal(403, {"message": "You exceeded a secondary rate limit"}), (False, 60)),
        ("github", refusal(403, X_RateLimit_Remaining=0, X_RateLimit_Reset=reset), (False, 1000)),
        ("github", refusal(502), (False, 0)),
        ("slack", refusal(200, {"ok": False, "error": "not_in_channel"}), (True, 0)),
        ("slack", refusal(200, {"ok": False, "error": "internal_error"}), (False, 0)),
        ("slack", refusal(429, Retry_After=30), (False, 30)),
        ("plane", refusal(409), None),
    ]:
        trackers.troubles.append(response)
        request = Outgoing(f"{trackers.url}/open/a", b"1", receiver=receiver)
        failure = await attempt(settings, "acme", "msg_1", request)
        assert (failure and failure[1:3]) == (expected and pytest.approx(expected, rel=0.1))
    assert not trackers.posts

    closed = settings.model_copy(update={"egress": type(settings.egress)()})
    failure = await attempt(closed, "acme", "msg_1", request)
    assert failure.is_final and "egress.allow" in failure.why
    broken = Outgoing(request.url, b"1", {"Authorization": "private\r\nX: y"})
    failure = await attempt(settings, "acme", "msg_1", broken)
    assert failure.is_final and "private" not in failure.why
    others = Outgoing(request.url, b"1", secret_header=SecretHeader("Authorization", "api"))
    assert "is not set" in (await attempt(settings, "globex", "msg_1", others)).why
    assert not trackers.posts
