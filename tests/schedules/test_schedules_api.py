"""Making schedules: whose they are, what they keep, and what is refused."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from tailrace.client import Client
from tailrace.errors import AccessDenied, Conflict, InvalidInput, NotFound, RequestError
from tests.gateway.kit import Ticket, echo, listed
from tests.support.deployment import Deployment
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

SECRET = "sk-ant-api03-" + "Ab1Cd2Ef3Gh4" * 7
NO_RUNS = ["runner", "ledger"]


async def fired(schedules, name, times=1, **whose):
    async def look():
        schedule = await schedules.get(name, **whose)
        return len(schedule.firings) >= times and schedule

    return await eventually(look)


async def test_a_run_has_the_schedules_user_session_project_and_context_and_no_secret(
    stack, schedules, acme, db
):
    await stack.up(echo())
    task = {"user": "ada", "session": "diary", "project": "moon", "context": {"key": SECRET}}

    made = await schedules.put("remind-ada", "echo", f"Use {SECRET}.", delay=0.2, **task)

    [firing] = (await fired(schedules, "remind-ada", user="ada")).firings
    result, accepted = await stack.result(firing.run_id), (await stack.events(firing.run_id))[0]
    assert firing.time == made.at and result["output"] == made.task.input
    assert result["context"] == made.task.context and result["task_id"].startswith("remind-ada@")
    assert (accepted["data"]["session"], accepted["data"]["project"]) == ("diary", "moon")
    await listed(stack, 1, user="ada")
    assert made.redacted and SECRET.encode() not in await db.fetchval("SELECT task FROM schedules")
    [entry] = await acme.audit()
    assert entry["act"] == "PUT /v1/schedules/{name}" and entry["details"]["schedule"] == made.id
    assert not any(word in json.dumps(entry) for word in ("Use", "diary", "remind-ada"))


async def test_a_schedule_has_its_makers_rights_and_stops_with_them(stack, clock, schedules, acme):
    await stack.up(echo(), without=NO_RUNS)
    key = await acme.key(roles=["product"], scopes=["orders:read"])
    brief_key = await acme.key(roles=["product"], expires_in=3600)
    ada = await key.mint("ada", scopes=["schedules:write", "runs:submit", "orders:read"])
    daily = {"task": {"agent": "echo", "input": "Hi."}, "cron": "@daily", "overlap": "allow"}
    await ada.ok("PUT", "/v1/schedules/daily", daily)
    await brief_key.ok("PUT", "/v1/schedules/brief", daily)
    await acme.ok("PUT", "/v1/schedules/configured", daily)

    async def next_day(times):
        clock.set(clock.now() + timedelta(days=1))
        return (await fired(schedules, "daily", times, user="ada")).firings[0]

    async def rights_of(firing):
        accepted = (await stack.events(firing.run_id))[0]["data"]
        return accepted["principal"], set(accepted["scopes"])

    held = set(ada.made["scopes"])
    assert await rights_of(await next_day(1)) == (key.made["id"], held)
    assert "has expired" in (await fired(schedules, "brief")).reason

    await acme.revoke(key)
    stopped = await schedules.get("daily", user="ada")
    assert (stopped.state, stopped.next_times) == ("stopped", []) and "revoked" in stopped.reason
    assert ((last := await next_day(2)).outcome, last.code) == ("refused", "forbidden")

    assert (await schedules.resume("daily", user="ada")).state == "active"
    assert await rights_of(await next_day(3)) == ("tenant:acme", held)

    await stack.stop("gateway")
    new_token = "another-token-for-tests-0123456789"
    await stack.start("gateway", tenants={"acme": {"token": new_token}})
    async with Client(stack.url, new_token) as client:
        assert "replaced" in (await client.schedules.get("configured")).reason


@pytest.mark.settings(tenants={"acme": {"max_schedules": 6, "max_user_schedules": 2}})
async def test_users_have_their_own_names_and_limits_hold_under_a_rush(stack, schedules, acme):
    await stack.up(echo(), echo("other"), without=NO_RUNS)
    for user in ("bob", None):
        await schedules.put("daily", "echo", f"Of {user}.", cron="@daily", user=user)
    token = await acme.mint("ada", roles=["user"], scopes=["schedules:write"], agents=["echo"])
    async with Client(stack.url, token.token) as client:
        ada = client.schedules
        with pytest.raises(NotFound):
            await ada.get("daily")
        for beyond in ({"user": "bob"}, {"project": "moon"}, {"agent": "other"}):
            with pytest.raises(AccessDenied):
                await ada.put("daily", **{"agent": "echo"} | beyond, input="Hi.", cron="@daily")
        for name in ("daily", "second", "daily"):
            await ada.put(name, "echo", "Mine.", cron="@daily")
        with pytest.raises(Conflict, match="max_user_schedules"):
            await ada.put("third", "echo", "Mine.", cron="@daily")
        assert [each.user for each in (await ada.list()).schedules] == ["ada", "ada"]
    assert (await schedules.get("daily", user="bob")).task.input == "Of bob."

    rush = (schedules.put(f"s{n}", "echo", "Hi.", cron="@daily") for n in range(12))
    answers = await asyncio.gather(*rush, return_exceptions=True)
    assert sum(isinstance(each, Conflict) for each in answers) == 10

    first = await schedules.list(limit=2)
    rest = await schedules.list(after=first.next)
    assert len({each.id for each in first.schedules + rest.schedules}) == 6 and rest.next is None


async def test_bad_input_is_refused_when_the_schedule_is_made(stack, schedules, acme):
    await stack.up(echo(), echo("typed", input=Ticket), without=NO_RUNS)
    good = {"name": "a", "agent": "echo", "input": "Hi.", "delay": 60}
    for change, error, said in [
        ({"agent": "nobody"}, NotFound, "no agent"),
        ({"agent": "typed", "input": {"count": 1}}, InvalidInput, "subject"),
        ({"input": "x" * 70_000}, RequestError, "limit is 65,536"),
        ({"models": ["none"]}, RequestError, "alias"),
        ({"name": "a/b"}, RequestError, "name is"),
        ({"delay": float("nan")}, RequestError, "seconds"),
        ({"delay": -1}, RequestError, "delay"),
        ({"overlap": "queue"}, RequestError, "overlap"),
        ({"delay": None, "at": datetime.now(UTC) - timedelta(days=1)}, RequestError, "past"),
        ({"id": "mine"}, TypeError, "its own id"),
    ]:
        with pytest.raises(error, match=said):
            await schedules.put(**good | change)
    misspelt = {"task": {"agent": "echo", "input": "Hi.", "sesion": "a"}, "delay": 1}
    assert "mean 'session'" in (await acme.http("PUT", "/v1/schedules/a", misspelt)).json["detail"]
    assert (await schedules.list()).schedules == []


async def test_erasure_takes_a_users_schedules_and_then_the_tenants(stack, acme, operator, db):
    await stack.up(echo(), without=["runner"])
    await stack.start("memory")
    for who, user in [("acme", "ada"), ("acme", "bob"), ("acme", None), ("globex", "ada")]:
        body = {"task": {"agent": "echo", "input": "Hi.", "user": user}, "cron": "@daily"}
        await stack.ok("PUT", "/v1/schedules/daily", body, who=who)

    assert (await acme.ok("DELETE", "/v1/users/ada"))["removed"]["schedules"] == 1
    assert '"ada"' not in json.dumps(await acme.audit())
    receipt = await operator.ok("DELETE", "/v1/data", headers={"Tailrace-Tenant": "acme"})

    assert receipt["removed"]["schedules"] == 2
    assert await db.fetchval("SELECT array_agg(tenant) FROM schedules") == ["globex"]


async def test_at_the_command_line(stack, tmp_path):
    await stack.up(echo(), without=NO_RUNS)
    project = Deployment(tmp_path / "project")
    env = {"TAILRACE_URL": stack.url, "TAILRACE_TOKEN": TOKENS["acme"]}

    async def cli(*words):
        command = ("schedule", *words, "--user", "[b]ada")
        return (await asyncio.to_thread(project.cli, *command, env=env)).stdout

    when = ("--cron", "0 9 * * MON", "--timezone", "Asia/Tokyo")
    assert (await cli("set", "weekly", "echo", "Hi.", *when)).count("09:00:00 JST") == 5
    assert "weekly is paused" in await cli("pause", "weekly")
    assert "[b]ada  echo   0 9 * * MON Asia/Tokyo  paused" in await cli("list")
    assert json.loads(await cli("delete", "weekly", "--json")) == {"deleted": "weekly"}
