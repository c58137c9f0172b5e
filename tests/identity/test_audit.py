import asyncpg
import pytest
from msgspec import Struct

from tailrace_gateway import web
from tailrace_gateway.routing import Route
from tests.gateway.kit import echo
from tests.support.waiting import eventually

SECRET = "ghp_" + "a1B2" * 9


def told(entries):
    return [(entry["act"], entry["outcome"], entry["times"]) for entry in entries]


async def test_an_act_is_recorded_with_who_what_and_how_it_ended(stack, acme, globex, operator):
    await stack.up(echo(), without=["runner"])
    key = await acme.key(name="ops", roles=["admin"])
    ann = await key.mint("ann")
    run = await ann.submit("echo")
    await key.ok("PUT", "/v1/budgets", {"scope": "user", "usd": "5"})
    await ann.ok("POST", f"/v1/runs/{run}/cancel")
    await key.http("POST", f"/v1/runs/{run}/move")
    await operator.ok("POST", "/v1/switches", {"agent": "echo", "reason": "A drill."})

    made, budget, cancel, move, _minted = (await acme.audit())[::-1]
    assert (made["principal"], made["act"]) == ("tenant:acme", "POST /v1/keys")
    assert made["details"] == {"name": "ops", "roles": ["admin"], "key": key.made["id"]}
    assert budget["details"] == {"scope": "user", "usd": "5"}
    assert (cancel["principal"], cancel["person"]) == (key.made["id"], "ann")
    assert told([cancel, move]) == [
        (f"POST /v1/runs/{run}/cancel", "ok", 1),
        (f"POST /v1/runs/{run}/move", "conflict", 1),
    ]
    assert await acme.audit(act=run, principal=key.made["id"]) == [move, cancel]
    assert await acme.audit(limit=1, after=cancel["id"]) == [budget]
    assert await globex.audit() == []
    [stop] = await operator.audit(principal="operator")
    assert (stop["tenant"], stop["details"]["reason"]) == (None, "A drill.")


async def test_mints_and_refusals_are_counted_even_by_a_gateway_that_stops(stack, acme):
    await stack.start("gateway")
    for n in range(3):
        user = await acme.mint(f"user-{n}")
        await user.http("DELETE", f"/v1/consumers/name-{n}")
    await stack.stop("gateway")
    await stack.start("gateway")
    assert sorted(told(await acme.audit())) == [
        ("DELETE /v1/consumers/{name}", "forbidden", 3),
        ("POST /v1/tokens", "ok", 3),
    ]


async def test_no_secret_or_content_is_kept_and_odd_text_is(stack, acme, operator):
    await stack.up(echo(), without=["runner"])
    run = await acme.submit("echo")
    key = await acme.key(name=f"for {SECRET}", roles=["user"])
    await acme.http("DELETE", f"/v1/keys/{key.token}")
    await acme.http("POST", f"/v1/runs/{run}/resolve", {"outcome": "happened", "result": "Kim"})
    await acme.http("PUT", "/v1/consumers/a%00%0Ab", {"agent": "\0'\""})
    for_acme = {"Tailrace-Tenant": "acme"}
    await operator.http("PUT", "/v1/guard/policy", {"autonomy": "ask"}, for_acme)

    entries = await operator.audit()
    assert len(entries) == 5
    assert not any(word in str(entries) for word in (SECRET, key.token[-40:], "Kim"))
    assert entries[1]["details"] == {"agent": "\0'\""}
    assert (entries[0]["details"], (await acme.audit())[0]["details"]) == ({"autonomy": "ask"}, {})


async def test_a_route_that_declares_nothing_is_closed_and_audited(stack, acme, monkeypatch):
    class Message(Struct):
        text: str

    async def post(call):
        raise RuntimeError

    added = Route("POST", "/v1/new", post, body=Message)
    monkeypatch.setattr(web, "ROUTES", [*web.ROUTES, added])
    await stack.start("gateway")
    for lesser in (await acme.key(roles=["product"]), await acme.mint("ann", roles=["admin"])):
        assert (await lesser.http("POST", "/v1/new", {"text": "Hi."})).status == 403
    assert (await acme.http("POST", "/v1/new", {"text": "Hi."})).status == 500
    [entry] = [each for each in await acme.audit(act="new") if each["outcome"] != "forbidden"]
    assert (entry["outcome"], entry["details"]) == ("internal", {})


async def test_the_log_cannot_be_changed(stack, acme, db):
    await stack.start("gateway")
    await acme.ok("PUT", "/v1/consumers/shop")
    for table in ("audit", "audit_outcomes"):
        for change in ("UPDATE {} SET details = ''", "DELETE FROM {}", "TRUNCATE {}"):
            with pytest.raises(asyncpg.RaiseError, match="append-only"):
                await db.execute(change.format(table))


async def test_without_postgres_only_a_stop_goes_ahead(own_postgres, stack, acme, operator):
    await stack.start("gateway", postgres_url=own_postgres.url)
    async with own_postgres.away():
        assert (await acme.http("PUT", "/v1/consumers/shop")).problem == (503, "unavailable")
        assert (await acme.ok("GET", "/v1/consumers"))["consumers"] == []
        await operator.ok("POST", "/v1/switches", {"tenant": "acme"})
        assert (await operator.http("DELETE", "/v1/switches", tenant="acme")).status == 503
        assert len((await operator.ok("GET", "/v1/switches"))["switches"]) == 1
        await stack.stop("gateway")
    await stack.start("gateway", postgres_url=own_postgres.url)
    for _ in range(2):
        assert told(await eventually(operator.audit)) == [("POST /v1/switches", "ok", 1)]


async def test_without_postgres_a_run_can_be_cancelled(
    own_postgres, stack, acme, operator, monkeypatch
):
    monkeypatch.setattr("tailrace_gateway.audit._MOST_SET_ASIDE", 2)
    await stack.up(echo(), without=["runner"])
    runs = [await acme.submit("echo") for _ in range(2)]
    await stack.stop("gateway")
    await stack.start("gateway", postgres_url=own_postgres.url)
    async with own_postgres.away():
        await operator.ok("POST", "/v1/switches", {"tenant": "globex"})
        for run in runs:
            assert (await acme.ok("POST", f"/v1/runs/{run}/cancel"))["status"] == "cancelled"
        await stack.stop("gateway")
    await stack.start("gateway", postgres_url=own_postgres.url)
    assert told(await eventually(operator.audit)) == [
        (f"POST /v1/runs/{runs[1]}/cancel", "ok", 1),
        ("POST /v1/switches", "ok", 1),
    ]
