"""Over HTTP and from the command line, with real runs."""

import asyncio
import csv
import io
import json
import os
import subprocess
from collections import Counter
from decimal import Decimal

import pytest

from tailrace import Agent
from tailrace.bus import ledger_calls
from tailrace.bus.calls import Caller
from tailrace.bus.remote import RESERVE
from tailrace.models.scripted import ScriptedModel
from tailrace_gateway import routes_spend
from tailrace_schemas import names
from tailrace_schemas.ledger import UsageQuery
from tailrace_schemas.spending import Hold
from tests.support.deployment import TAILRACE
from tests.support.servers import OPERATOR_TOKEN
from tests.support.waiting import eventually


@pytest.fixture
async def stack(stack):
    return await stack.up(Agent("echo", model=ScriptedModel(["Hello."])))


@pytest.fixture
def cli(stack, tmp_path):
    async def run(*arguments, exits=0):
        env = os.environ | {"TAILRACE_URL": stack.url, "TAILRACE_TOKEN": OPERATOR_TOKEN}
        done = await asyncio.to_thread(
            subprocess.run,
            [TAILRACE, *arguments],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == exits, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


async def echo(stack, who="acme", **task):
    return await stack.result(await stack.submit("echo", who=who, **task), who)


async def test_usage_is_the_cost_of_a_tenants_own_results(stack):
    costs = [Decimal((await echo(stack, user=user))["cost_usd"]) for user in ("ann", "bob")]
    assert all(costs)
    usage = await stack.ok("GET", "/v1/usage", by="user,agent", **{"from": "2020-01-01"})
    assert (Decimal(usage["spent_usd"]), usage["held_usd"]) == (sum(costs), "0.00")
    assert [(row["user"], row["agent"]) for row in usage["rows"]] == [
        ("ann", "echo"),
        ("bob", "echo"),
    ]
    assert (await stack.ok("GET", "/v1/usage", who="globex"))["calls"] == 0
    await echo(stack, "globex")
    assert (await stack.ok("GET", "/v1/usage", who="operator"))["calls"] == 3
    for mistake in ({"by": "cost"}, {"to": "today"}, {"tenant": "globex"}):
        assert (await stack.http("GET", "/v1/usage", **mistake)).problem == (400, "invalid_request")


async def test_usage_names_only_the_top_or_only_one_user(stack):
    for user in ("ann", "bob", "bob", "bob", "cy", "dee", "dee"):
        await echo(stack, user=user)
    usage = await stack.ok("GET", "/v1/usage", by="day,user", top=2)
    calls = Counter()
    for row in usage["rows"]:
        calls[row.get("user")] += row["calls"]
    assert (calls, usage["unlisted"], usage["calls"]) == ({"bob": 3, "dee": 2, None: 2}, 2, 7)
    assert (await stack.ok("GET", "/v1/usage", by="user", top=9))["unlisted"] == 0
    assert (await stack.ok("GET", "/v1/usage", user="dee"))["calls"] == 2
    for by, top in (("day", 1), ("user,agent", 1), ("user", 0)):
        answer = await stack.http("GET", "/v1/usage", by=by, top=top)
        assert answer.problem == (400, "invalid_request")


async def test_a_tenant_governs_only_its_users(stack):
    for scope in ("tenant", "agent", "run"):
        answer = await stack.http("PUT", "/v1/budgets", {"scope": scope, "usd": "1"})
        assert answer.problem == (403, "forbidden")
        assert (await stack.http("DELETE", "/v1/budgets", scope=scope)).status == 403
    assert (await stack.http("POST", "/v1/ledger/verify")).status == 403
    answer = await stack.http("PUT", "/v1/budgets", {"scope": "user", "usd": "-1"})
    assert answer.problem == (400, "invalid_request")

    heard = []

    async def hear(message):
        heard.append(json.loads(message.data)["data"]["name"])

    product = await stack.nats()
    await product.subscribe("tailrace.alerts", cb=hear)
    await product.flush()
    await product.flush()  # The first ping may overtake what is still buffered.
    await stack.ok("PUT", "/v1/budgets", {"scope": "user", "name": "ann", "usd": "0"})
    assert (await echo(stack, user="ann"))["error"]["code"] == "budget_exceeded"
    assert (await echo(stack, "globex", user="ann"))["status"] == "completed"
    assert await stack.ok("GET", "/v1/budgets", who="globex") == {"budgets": []}
    await stack.ok("DELETE", "/v1/budgets", scope="user", name="ann")
    assert (await echo(stack, user="ann"))["status"] == "completed"
    await eventually(lambda: heard == ["ann"])


async def test_a_long_verification_keeps_its_connection_open(stack, monkeypatch):
    monkeypatch.setattr(routes_spend, "_SILENCE_SECONDS", 0.0001)
    answer = await stack.http("POST", "/v1/ledger/verify", who="operator")
    assert answer.body.startswith(b" ")
    assert answer.json["ok"]


async def test_a_verification_that_meets_an_outage_is_no_failure_of_the_gateway(stack, caplog):
    await stack.stop("ledger")
    answer = await stack.http("POST", "/v1/ledger/verify", who="operator")
    assert answer.problem == (503, "unavailable")
    assert "background task failed" not in caplog.text


async def test_a_users_report_has_their_own_spending_and_holds_alone(stack, bus):
    costs = {user: (await echo(stack, user=user))["cost_usd"] for user in ("ann", "bob")}
    for user, nanos in (("ann", 10**9), ("bob", 2 * 10**9)):
        hold = Hold(user, "acme", user, "echo", names.run_id(user), nanos, 0, nanos, "writer", 1)
        await Caller(bus, RESERVE)(hold)
    report = await Caller(bus, ledger_calls.USAGE)(UsageQuery("acme", ("user",), user="ann"))
    assert (report.spent_usd, report.held_usd) == (costs["ann"], "1.00")
    assert [row.user for row in report.rows] == ["ann"]


async def test_csv_holds_no_formula(stack, cli):
    users = ["=1+1", " @SUM(A1)", "-2", "\uff1d1", 'ann","=1;=2']
    for user in users:
        await echo(stack, user=user)
    text = await cli("usage", "--tenant", "acme", "--by", "user", "day", "--csv")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert {row["user"] for row in rows} == {*(f"'{user}" for user in users[:-1]), users[-1]}
    assert {row["calls"] for row in rows} == {"1"}
    shown = await cli("usage", "--all-tenants", "--by", "tenant,model", "--from", "2020-01-01")
    assert "acme" in shown
    assert "on 5 calls" in shown


async def test_budgets_are_set_listed_and_removed(cli):
    acme = ("--tenant", "acme")
    await cli("budget", "set", "2.5", "--each-user", "--per", "day", "--alerts", "90", "9", *acme)
    await cli("budget", "set", "100", "--no-alerts", *acme)
    listed = (await cli("budget", "list", *acme)).splitlines()[1:]
    assert [" ".join(line.split()) for line in listed] == [
        "acme tenant $100.00 a month $0.00 $0.00 api",
        "acme user (each) $2.50 a day 9% 90% api",
    ]
    assert "cannot be empty" in await cli("budget", "remove", "--user", "", *acme, exits=1)
    await cli("budget", "remove", "--each-user", *acme)
    assert "No budget for each user" in await cli("budget", "remove", "--each-user", *acme, exits=1)


async def test_verify_fails_on_a_mismatch(stack, cli, db):
    await echo(stack)
    assert "is right" in await cli("ledger", "verify")
    await db.execute("DELETE FROM entries")
    assert "missing_entry" in await cli("ledger", "verify", exits=1)
