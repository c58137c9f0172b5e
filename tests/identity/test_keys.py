import asyncio
from datetime import datetime

import pytest

from tailrace.guards import DefaultGuardrail
from tailrace_cli.dev.ports import free_port
from tailrace_gateway import keyring, keys
from tailrace_schemas.checks import Check
from tests.gateway.kit import echo
from tests.support.waiting import eventually


async def second_gateway(stack, **overrides):
    """Start it, and return both addresses."""
    port = free_port()
    await stack.start("gateway 2", gateway={"port": port}, **overrides)
    return stack.url, f"http://127.0.0.1:{port}"


async def test_a_key_is_shown_once_works_for_its_tenant_and_ends_when_revoked(
    stack, acme, globex, db
):
    await stack.up(echo())
    key = await acme.key(name="shop", roles=["product"], scopes=["orders:*"])
    assert (await stack.result(await key.submit("echo", user="ann")))["output"] == "Hi."
    me = await key.ok("GET", "/v1/whoami")
    assert (me["tenant"], me["principal"]) == ("acme", key.made["id"])
    assert {"orders:*", "runs:submit"} <= set(me["scopes"])
    assert (await key.http("GET", "/v1/keys")).problem == (403, "forbidden")

    [shown] = (await acme.ok("GET", "/v1/keys"))["keys"]
    assert shown | {"token": key.token} == key.made and "token" not in shown
    for table in ("keys", "audit", "audit_outcomes"):
        assert key.token[-40:] not in await db.fetchval(f"SELECT json_agg(t) FROM {table} t")
    assert key.token not in DefaultGuardrail().judge(Check("", "", "input", key.token)).text

    assert (await globex.http("DELETE", f"/v1/keys/{shown['id']}")).status == 404
    assert await acme.revoke(key) == await acme.revoke(key)
    assert await key.status() == 401
    assert (await acme.ok("GET", "/v1/keys"))["keys"] == []
    assert (await acme.ok("GET", "/v1/keys", revoked="true"))["keys"][0]["revoked_at"]


async def test_another_gateway_knows_a_new_key_at_once_and_a_revoked_one_without_a_hint(
    stack, acme, db
):
    await stack.start("gateway")
    first, second = await second_gateway(stack)
    for _ in range(5):
        stack.url = first
        key = await acme.key(roles=["user"])
        stack.url = second
        assert await key.status() == 200
    await db.execute("UPDATE keys SET revoked_at = now(), revision = revision + 10^12")
    await eventually(lambda: key.gets(401))


async def test_a_revocation_reaches_a_gateway_that_is_cut_off_from_postgres(
    stack, acme, monkeypatch
):
    await stack.start("gateway")
    key = await acme.key(roles=["user"])
    first, second = await second_gateway(stack)

    async def away(_):
        raise OSError

    monkeypatch.setattr(keyring.Keyring, "_read", away)
    await acme.revoke(key)
    for stack.url in (first, second):
        await eventually(lambda: key.gets(401))


async def test_without_postgres_keys_work_for_the_grace_and_then_are_unavailable(
    own_postgres, stack, acme
):
    await stack.start("gateway", postgres_url=own_postgres.url)
    key = await acme.key(roles=["product"])
    patient, hasty = await second_gateway(
        stack, postgres_url=own_postgres.url, identity={"key_grace": 1}
    )
    async with own_postgres.away():
        stack.url = hasty
        await eventually(lambda: key.gets(503))
        assert await acme.status() == 200
        stack.url = patient
        assert await (await key.mint("ann")).status() == 200
        unknown = type(key)(stack, keyring.KEY_PREFIX + "0" * 64)
        assert await unknown.status() == 503
    stack.url = hasty
    await eventually(lambda: key.gets(200))
    assert await unknown.status() == 401


async def test_nobody_makes_a_key_with_more_than_they_hold(stack, acme):
    await stack.start("gateway")
    maker = await acme.key(scopes=["keys:write", "orders:*"], expires_in=600)
    more = [
        {"roles": ["user"]},
        {"roles": ["admin"]},
        {"scopes": ["*"]},
        {"scopes": ["orders*"]},
        {"scopes": ["orders:read", "runs:read"]},
        {"scopes": ["orders:read"], "expires_in": 601},
    ]
    for wanted in more:
        answer = await maker.http("POST", "/v1/keys", {"name": "more", **wanted})
        assert answer.problem == (403, "forbidden"), wanted
    less = await maker.key(scopes=["orders:read"])
    assert less.made["expires_at"] == maker.made["expires_at"]
    assert less.made["created_by"] == maker.made["id"]


@pytest.mark.settings(identity={"roles": {"clerk": ["orders:read", "runs:read"]}})
async def test_a_role_follows_the_configuration_but_never_passes_the_maker(stack, acme):
    await stack.start("gateway")
    maker = await acme.key(scopes=["keys:write", "orders:*", "runs:read"])
    key = await maker.key(roles=["clerk"])
    await stack.stop("gateway")
    await stack.start("gateway", identity={"roles": {"clerk": ["orders:refund", "audit:read"]}})
    assert (await key.ok("GET", "/v1/whoami"))["scopes"] == ["orders:refund"]


async def test_a_key_ends_with_its_time_or_its_tenant(stack, acme, globex, monkeypatch):
    await stack.start("gateway")
    brief, theirs = await acme.key(roles=["user"], expires_in=0.2), await globex.key(roles=["user"])
    await eventually(lambda: brief.gets(401))
    assert datetime.fromisoformat(brief.made["expires_at"]) <= datetime.now().astimezone()

    await stack.stop("gateway")
    settings = stack.settings.model_copy(
        update={"tenants": {"acme": stack.settings.tenants["acme"]}}
    )
    monkeypatch.setattr(stack, "_settings_with", lambda: settings)
    await stack.start("gateway")
    assert await theirs.status() == 401


async def test_keys_are_listed_in_pages_and_limited_in_number(stack, acme, monkeypatch):
    monkeypatch.setattr(keys, "MAX_KEYS", 5)
    await stack.start("gateway")
    wanted = {"name": "one", "roles": ["user"]}
    answers = await asyncio.gather(*(acme.http("POST", "/v1/keys", wanted) for _ in range(7)))
    assert sorted(answer.status for answer in answers) == [201] * 5 + [409] * 2
    pages = [await acme.ok("GET", "/v1/keys", limit=2)]
    while pages[-1]["next"]:
        pages.append(await acme.ok("GET", "/v1/keys", limit=2, after=pages[-1]["next"]))
    listed = [key["id"] for page in pages for key in page["keys"]]
    assert sorted(listed) == sorted(each.json["id"] for each in answers if each.status == 201)


async def test_a_wrong_key_is_refused_with_the_cause(stack, acme):
    await stack.start("gateway")
    for wanted, cause in [
        ({}, "a role or a scope"),
        ({"roles": ["root"]}, "no role 'root'"),
        ({"scopes": ["**"]}, "not a scope"),
        ({"scopes": ["a b"]}, "not a scope"),
        ({"scopes": ["a\0"]}, "not a scope"),
        ({"scopes": [""]}, "not a scope"),
        ({"roles": ["user"], "user": ""}, "user"),
        ({"roles": ["user"], "user": "ann\n"}, "line break"),
        ({"roles": ["user"], "expires_in": 1e300}, "expires_in"),
    ]:
        answer = await acme.http("POST", "/v1/keys", {"name": "bad", **wanted})
        assert answer.status == 400 and cause in answer.json["detail"], answer
