"""A product's tokens for its users, and browsers that hold them."""

import base64
import json
from decimal import Decimal

import jwt
import pytest

from tailrace import Client
from tailrace_gateway.identity import hashed
from tests.gateway.kit import Gate, echo, listed
from tests.identity.estate import AGENT
from tests.identity.kit import Holder, bearer
from tests.support.stack import task_event
from tests.support.waiting import eventually

SITE = "https://app.acme.example"


async def test_a_user_acts_as_itself_and_sees_only_its_own(stack, acme):
    await stack.up(AGENT)
    async with Client(stack.url, acme.token) as product:
        ann, bob = [Holder(stack, (await product.mint_token(n)).token) for n in ("ann", "bob")]
    own = [await ann.submit("echo", id="first"), await ann.submit("echo", user="ann")]
    others = [await bob.submit("echo"), await acme.submit("echo")]
    assert await ann.submit("echo", id="first") == own[0]
    assert (await ann.offer("echo", user="bob")).problem == (403, "forbidden")
    batch = [task_event("echo", id="first"), task_event("echo", user="bob")]
    as_batch = {"Content-Type": "application/cloudevents-batch+json"}
    assert (await ann.http("POST", "/v1/tasks", batch, as_batch)).status == 403

    await listed(stack, 4, status="completed")
    assert [run["run_id"] for run in (await ann.ok("GET", "/v1/runs"))["runs"]] == own[::-1]
    for run in others:
        assert (await ann.http("GET", f"/v1/runs/{run}")).problem == (404, "not_found")
    costs = [(await ann.ok("GET", f"/v1/runs/{run}"))["cost_usd"] for run in own]
    usage = await ann.ok("GET", "/v1/usage")
    assert Decimal(usage["spent_usd"]) == sum(map(Decimal, costs)) > 0
    assert (usage["calls"], usage["rows"]) == (2, [])
    assert [row["calls"] for row in (await ann.ok("GET", "/v1/usage", by="agent"))["rows"]] == [2]


async def test_a_token_is_held_to_its_scopes_agents_and_projects(stack, acme):
    await stack.up(echo(), echo("other"), without=["runner"])
    ann = await acme.mint("ann", roles=["user"], scopes=["projects:roof"], agents=["echo"])
    assert [agent["name"] for agent in (await ann.ok("GET", "/v1/agents"))["agents"]] == ["echo"]
    run = await ann.submit("echo", project="roof")
    for refused in (ann.offer("other"), ann.offer("absent"), ann.offer("echo", project="wall")):
        assert (await refused).problem == (403, "forbidden")
    reader = await acme.mint("ann", scopes=["runs:read"])
    assert (await reader.http("POST", f"/v1/runs/{run}/cancel")).status == 403
    cancelled = await ann.ok("POST", f"/v1/runs/{run}/cancel")
    assert cancelled["error"]["message"] == "Cancelled by ann (tenant:acme)."
    assert (await (await acme.mint("ann", agents=[])).offer("echo")).status == 403


async def test_a_token_never_has_more_than_its_maker(stack, acme, operator):
    await stack.start("gateway")
    maker = await acme.key(scopes=["tokens:mint", "runs:read"], expires_in=60)
    token = await maker.mint("ann")
    assert token.made["scopes"] == ["runs:read"]
    assert token.made["expires_at"][:19] == maker.made["expires_at"][:19]
    for wanted, status in [
        ({"roles": ["user"]}, 403),
        ({"scopes": ["runs:*"]}, 403),
        ({"expires_in": 3601}, 400),
        ({"agents": ["a b"]}, 400),
    ]:
        assert (await maker.http("POST", "/v1/tokens", {"user": "ann", **wanted})).status == status

    for_acme = {"Tailrace-Tenant": "acme"}
    made = await operator.http("POST", "/v1/tokens", {"user": "ann", "roles": ["admin"]}, for_acme)
    ann = Holder(stack, made.json["token"])
    assert (await ann.http("POST", "/v1/tokens", {"user": "ann"})).status == 403
    assert (await ann.http("GET", "/v1/switches")).status == 403
    assert (await ann.http("GET", "/v1/runs", headers={"Tailrace-Tenant": "globex"})).status == 403


async def test_a_token_outlives_a_gateway_but_not_what_minted_it(stack, acme):
    await stack.start("gateway")
    key = await acme.key(roles=["product"])
    of_key, of_tenant = await key.mint("ann"), await acme.mint("ann")
    await stack.stop("gateway")
    await stack.start("gateway")
    assert (await of_key.status(), await of_tenant.status()) == (200, 200)
    await acme.revoke(key)
    assert (await of_key.status(), await of_tenant.status()) == (401, 200)
    await stack.stop("gateway")
    await stack.start("gateway", tenants={"acme": {"token": "a-replacement-0123456789"}})
    assert await of_tenant.status() == 401


async def test_an_altered_or_malformed_token_is_refused(stack, acme):
    await stack.start("gateway")
    token = (await acme.mint("ann")).token
    head, _, signature = token.split(".")
    claims = jwt.decode(token, options={"verify_signature": False})

    def part(text):
        return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    changes = [{"sub": "bob"}, {"tenant": "globex", "principal": "tenant:globex"}, {"tenant": []}]
    for wrong in [
        *(f"{head}.{part(json.dumps(claims | change))}.{signature}" for change in changes),
        jwt.encode(claims, None, "none"),
        jwt.encode(claims, hashed(acme.token), "HS256"),
        jwt.encode(claims | {"principal": "nats:acme"}, bytes(32), "HS256"),
        f"{head}.{part('[' * 5000)}.{signature}",
        f"{part('{"alg": []}')}.{part(json.dumps(claims))}.{signature}",
        "a.b.c",
    ]:
        assert await Holder(stack, wrong).status() == 401, wrong
    in_url = await stack.http("GET", "/v1/whoami", who=None, access_token=token)
    assert in_url.status == 401


async def test_a_stream_ends_with_its_credential(stack, acme):
    gate = Gate()
    await stack.up(gate.agent())
    key = await acme.key(roles=["product"])
    ann = await key.mint("ann")
    run = await ann.submit("held")
    await gate.reached()
    url = f"{stack.url}/v1/runs/{run}/events"
    async with stack.session.get(url, headers=bearer(ann.token)) as stream:
        await stream.content.readuntil(b"model.requested")
        await acme.revoke(key)
        gate.open()
        assert b"Done." not in await stream.read()
    assert (await stack.result(run))["output"] == "Done."


async def test_a_token_expires(stack, acme):
    await stack.start("gateway")
    ann = await acme.mint("ann", expires_in=1)
    await eventually(lambda: ann.gets(401))
    assert "expired" in (await ann.http("GET", "/v1/whoami")).json["detail"]


@pytest.mark.settings(gateway={"cors_origins": [SITE]})
async def test_a_page_of_a_listed_site_may_call_and_stream(stack, acme):
    await stack.up(echo())
    ann = await acme.mint("ann")
    events = f"/v1/runs/{await ann.submit('echo')}/events"
    names = "authorization,content-type,last-event-id,ce-id"

    async def preflight(origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": names}
        return await stack.http("OPTIONS", "/v1/tasks", who=None, headers=asking | origin)

    here, elsewhere = {"Origin": SITE}, {"Origin": f"{SITE}.other.example"}
    allowed = await preflight(here)
    assert (allowed.status, allowed.headers["Access-Control-Allow-Headers"]) == (200, names)
    stream = await ann.http("GET", events, headers=here)
    assert b"run.completed" in stream.body
    refusal = await stack.http("GET", events, who=None, headers=here)
    assert "Retry-After" in refusal.headers["Access-Control-Expose-Headers"]
    for answer in (allowed, stream, refusal):
        assert answer.headers["Access-Control-Allow-Origin"] == SITE
        assert "Access-Control-Allow-Credentials" not in answer.headers
    for answer in (await preflight(elsewhere), await ann.http("GET", events, headers=elsewhere)):
        assert "Access-Control-Allow-Origin" not in answer.headers


async def test_no_site_is_listed_by_default(stack, acme):
    await stack.start("gateway")
    answer = await acme.http("GET", "/v1/whoami", headers={"Origin": SITE})
    assert "Access-Control-Allow-Origin" not in answer.headers
