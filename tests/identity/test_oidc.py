import asyncio
import time

import pytest
from aiohttp import web

from tailrace.config_loader import load_settings
from tailrace.errors import ConfigError
from tailrace_gateway import issuer_keys
from tests.gateway.kit import payer
from tests.identity.issuer import AUDIENCE, Issuer, new_key
from tests.identity.kit import Holder


@pytest.fixture
async def issuer():
    async with Issuer() as issuer:
        yield issuer


@pytest.fixture
def settings_overrides(issuer):
    customers = {"url": issuer.url, "audience": AUDIENCE, "tenants": ["acme"]}
    staff = {
        "url": issuer.url,
        "audience": "staff",
        "tenants": ["acme"],
        "tenant_claim": "https://acme.example/org",
        "user_claim": "email",
        "user_prefix": "staff/",
        "bind_user": False,
        "roles": [],
        "roles_claim": "realm.groups",
        "role_map": {"support": "observer", "it": "admin"},
        "scopes_claim": "scope",
        "max_scopes": ["runs:*", "orders:*", "keys:*", "audit:read"],
    }
    return {"identity": {"issuers": {"customers": customers, "staff": staff}}}


@pytest.fixture
def signed(stack, issuer):
    return lambda *how, **claims: Holder(stack, issuer.token(*how, **claims))


def of_staff(**claims):
    who = {"email": "kim@acme.example", "email_verified": True, "https://acme.example/org": "acme"}
    return {"aud": ["other", "staff"], **who, **claims}


async def test_a_token_is_one_users_and_its_run_can_write(stack, signed, issuer):
    await stack.up(payer(lambda: asyncio.sleep(0)))
    ann = signed(scope="*", roles=["admin"], tenant="globex")
    me = await ann.ok("GET", "/v1/whoami")
    assert (me["tenant"], me["user"], me["principal"]) == ("acme", "ann", "oidc:customers")
    assert "*" not in me["scopes"]
    run = await ann.submit("payer")
    assert (await stack.result(run))["output"] == "Paid."
    assert (await signed(sub="bob").http("GET", f"/v1/runs/{run}")).status == 404
    assert issuer.fetches == 1


async def test_claims_give_the_tenant_the_person_the_roles_and_the_scopes(stack, signed):
    await stack.start("gateway")
    kim = signed(**of_staff(realm={"groups": ["support", "admin", 7]}, scope="orders:read x **"))
    me = await kim.ok("GET", "/v1/whoami")
    assert (me["user"], set(me["scopes"])) == (None, {"runs:read", "orders:read"})

    root = signed(**of_staff(realm={"groups": "it"}))
    assert (await root.key(scopes=["runs:read"])).made["expires_at"] is None
    [entry] = await root.audit()
    assert (entry["principal"], entry["person"]) == ("oidc:staff", "staff/kim@acme.example")
    for wrong in [
        {"https://acme.example/org": "globex"},
        {"https://acme.example/org": ["acme"]},
        {"https://acme.example/org": None},
        {"email_verified": False},
    ]:
        assert await signed(**of_staff(**wrong)).status() == 401, wrong


async def test_a_token_that_is_wrong_in_any_way_is_refused(stack, signed, issuer):
    issuer.keys["rsa"] = "RS256", new_key("RS256")
    await stack.start("gateway")
    assert await signed("rsa").status() == 200
    now = int(time.time())
    for claims in [
        {"exp": now - 60},
        {"exp": None},
        {"exp": "soon"},
        {"exp": 10**30},
        {"nbf": now + 600},
        {"aud": "another"},
        {"aud": None},
        {"iss": issuer.url + "/"},
        {"iss": "tailrace"},
        {"sub": None},
        {"sub": ""},
        {"sub": "a\nb"},
    ]:
        assert await signed(**claims).status() == 401, claims
    for kid, signer in [
        ("first", ("ES256", new_key("ES256"))),
        ("first", issuer.keys["rsa"]),
        ("rsa", ("RS512", issuer.keys["rsa"][1])),
        ("rsa", ("HS256", "x" * 32)),
        ("rsa", ("none", None)),
    ]:
        assert await signed(kid, signer).status() == 401, (kid, signer)


async def test_unknown_keys_cause_few_fetches_and_a_rotation_is_followed(
    stack, signed, issuer, monkeypatch
):
    monkeypatch.setattr(issuer_keys, "REST_SECONDS", 3600)
    await stack.start("gateway")
    old = signed()
    strangers = [signed(f"kid-{n}", issuer.keys["first"]) for n in range(20)]
    for _ in range(2):
        assert set(await asyncio.gather(*(each.status() for each in strangers))) == {401}
    assert (await old.status(), issuer.fetches) == (200, 1)

    monkeypatch.setattr(issuer_keys, "REST_SECONDS", 0)
    issuer.keys = {"second": ("ES256", new_key("ES256"))}
    current = signed("second")
    assert (await current.status(), await old.status()) == (200, 401)
    issuer.keys = {}
    monkeypatch.setattr(issuer_keys, "FRESH_SECONDS", 0)
    assert await current.status() == 401


async def test_known_keys_outlast_an_outage_of_the_issuer_for_a_while(
    stack, signed, issuer, monkeypatch
):
    await stack.start("gateway")
    assert await signed().status() == 200
    monkeypatch.setattr(issuer_keys, "REST_SECONDS", 0)
    monkeypatch.setattr(issuer_keys, "FRESH_SECONDS", 0)
    issuer.answer = lambda: web.Response(status=500)
    assert await signed().status() == 200
    assert await signed("new", issuer.keys["first"]).status() == 503
    monkeypatch.setattr(issuer_keys, "USABLE_SECONDS", 0)
    assert await signed().status() == 503


async def test_a_wrong_answer_of_the_issuer_is_logged_and_lets_nobody_in(
    stack, signed, issuer, monkeypatch, caplog
):
    monkeypatch.setattr(issuer_keys, "REST_SECONDS", 0)
    await stack.start("gateway")
    for answer, cause in [
        (lambda: web.Response(text="<html>"), "malformed"),
        (lambda: web.Response(body=b" " * (2 << 20)), "more than"),
        (lambda: web.Response(status=302, headers={"Location": issuer.url}), "answered 302"),
    ]:
        issuer.answer = answer
        assert await signed().status() == 503 and cause in caplog.text
    issuer.answer, right = None, issuer.discovery
    for wrong, cause in [({"issuer": "another"}, "calls itself"), ({"jwks_uri": "k"}, "not https")]:
        issuer.discovery = right | wrong
        assert await signed().status() == 503 and cause in caplog.text
    issuer.discovery = right
    assert await signed().status() == 200


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"url": "http://id.example"}, "https"),
        ({"algorithms": ["HS256"]}, "algorithms"),
        ({"tenants": ["acme", "globex"]}, "tenant_claim"),
        ({"roles": ["root"]}, "not a role"),
        ({"bind_user": False}, "which roles"),
        ({"max_scopes": ["a*b"]}, "only at the end"),
    ],
)
def test_a_risky_or_wrong_issuer_is_a_mistake(tmp_path, change, cause):
    (file := tmp_path / "tailrace.toml").write_text("[tenants.acme]\n[tenants.globex]\n")
    issuer = {"url": "https://id.example", "audience": "a", "tenants": ["acme"]}
    assert load_settings(file, identity={"issuers": {"id": issuer}}).identity.issuers
    with pytest.raises(ConfigError, match=cause):
        load_settings(file, identity={"issuers": {"id": issuer | change}})
