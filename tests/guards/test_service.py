"""Policies and scans through the gateway and the command line."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from tailrace import Agent
from tailrace.models.scripted import ScriptedModel
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_server import PostgresServer
from tailrace_guardrail import keeper
from tailrace_guardrail.server import running
from tailrace_schemas.checks import Check
from tests.guards.own_guards import CUSTOM
from tests.guards.samples import KEY
from tests.support.servers import OPERATOR_TOKEN, TOKENS
from tests.support.stack import task_event
from tests.support.waiting import eventually

PATH = "/v1/guard/policy"


def blocking(term):
    return {"rules": [{"name": term, "guard": "content", "action": "block", "terms": [term]}]}


@pytest.fixture
async def up(stack):
    return await stack.up(Agent("echo", model=ScriptedModel(["Hi."])), without=("ledger", "runner"))


@pytest.fixture
async def replica(up, settings, bus):
    """Asks a second replica which policy, if any, objects to a text."""
    async with running(settings, bus) as guardrail:

        async def objector(text, tenant="acme"):
            return (await guardrail.check(Check(tenant, "echo", "input", text))).policy

        yield objector


async def comes_to_be(ask, expected):
    async def look():
        assert await ask() == expected
        return True

    await eventually(look)


async def test_a_scan_counts_code_points(up):
    found = await up.ok("POST", "/v1/guard/scan", {"text": f"😀é a@example.com {KEY}"})
    assert found == {
        "findings": [
            {"start": 3, "end": 16, "type": "EMAIL_ADDRESS"},
            {"start": 17, "end": 17 + len(KEY), "type": "ANTHROPIC_KEY"},
        ]
    }
    assert (await up.http("POST", "/v1/guard/scan", {"text": 1})).status == 400
    assert (await up.http("POST", "/v1/guard/scan", {"text": ""}, who=None)).status == 401


async def test_a_policy_takes_effect_and_outlives_a_restart(up):
    assert (await up.ok("GET", PATH))["version"] == 0
    await up.ok("PUT", PATH, blocking("fire"))
    for _ in range(2):
        refused = await up.offer(task_event("echo", "fire!"))
        assert "Rule fire of policy tenant@1" in refused.json["detail"]
        await up.submit("echo", "fire!", who="globex")
        await up.stop("guardrail")
        await up.start("guardrail")


async def test_every_version_is_kept_and_every_replica_follows(up, replica, monkeypatch):
    monkeypatch.setattr(keeper, "RECHECK_SECONDS", 3600)
    for term in ("one", "two", "two"):
        await up.ok("PUT", PATH, blocking(term))
    await comes_to_be(lambda: replica("two"), "tenant@2")
    assert (await up.ok("POST", f"{PATH}/rollback"))["policy"] == blocking("one")
    await comes_to_be(lambda: replica("one"), "tenant@3")
    assert await replica("two") == ""
    assert (await up.ok("POST", f"{PATH}/rollback", {"version": 2}))["version"] == 4
    assert (await up.http("POST", f"{PATH}/rollback", {"version": 9})).status == 404
    history = await up.ok("GET", f"{PATH}/history", limit=2, before=4)
    assert [(each["version"], each["policy"]) for each in history["versions"]] == [
        (3, blocking("one")),
        (2, blocking("two")),
    ]


async def test_changes_made_together_each_get_a_version(up, replica):
    stored = await asyncio.gather(*(up.ok("PUT", PATH, blocking(f"t{n}")) for n in range(8)))
    assert sorted(each["version"] for each in stored) == list(range(1, 9))


async def test_a_tenant_reaches_only_its_own_policy(up, replica):
    as_acme = {"who": "operator", "headers": {"Tailrace-Tenant": "acme"}}
    await up.ok("PUT", PATH, blocking("everyone"), who="operator")
    await up.ok("PUT", PATH, blocking("acme"), **as_acme)
    anything = {"name": "all", "guard": "content", "action": "allow", "patterns": ["."]}
    await up.ok("PUT", PATH, {"rules": [anything]})
    await comes_to_be(lambda: replica("acme"), "operator.acme@1")
    assert await replica("everyone") == await replica("everyone", "globex") == "operator@1"
    assert await replica("acme", "globex") == ""
    for method, path in [("GET", ""), ("PUT", ""), ("GET", "/history"), ("POST", "/rollback")]:
        assert (await up.http(method, PATH + path, owner="operator")).status == 403
    assert (await up.ok("GET", f"{PATH}/history", who="globex"))["versions"] == []
    assert (await up.ok("GET", PATH, owner="tenant", **as_acme))["policy"] == {"rules": [anything]}


async def test_a_bad_policy_changes_nothing_and_imports_nothing(up):
    await up.ok("PUT", PATH, blocking("fire"))
    imported = {"name": "mine", "guard": "custom", "action": "block", "use": "this:s"}
    refused = await up.http("PUT", PATH, {"rules": [imported]})
    assert refused.problem == (400, "invalid_request")
    assert "rule 1 ('mine'): `use` must be a name in" in refused.json["detail"]
    assert "this" not in sys.modules
    assert (await up.http("PUT", PATH, {"max_input_bytes": 10**9})).status == 400
    assert (await up.ok("GET", PATH))["version"] == 1


async def test_a_replica_that_lacks_a_guard_blocks(up):
    await up.stop("guardrail")
    await up.start("guardrail", guards={"custom": CUSTOM})
    loud = {"name": "loud", "guard": "custom", "action": "block", "use": "shouting"}
    await up.ok("PUT", PATH, {"rules": [loud]})
    await up.submit("echo", "quiet")
    await up.stop("guardrail")
    await up.start("guardrail")
    assert "cannot apply the policy" in (await up.offer(task_event("echo", "quiet"))).json["detail"]
    await up.ok("POST", f"{PATH}/rollback")
    await up.submit("echo", "quiet")


class TestOutage:
    @pytest.fixture
    def postgres(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("postgres")
        with PostgresServer(folder, port=free_port(), password="own", durable=False) as server:
            yield server

    @pytest.fixture
    def postgres_url(self, postgres):
        return postgres.url

    async def test_the_last_policy_holds(self, up, replica, postgres, caplog, monkeypatch):
        monkeypatch.setattr(keeper, "RECHECK_SECONDS", 0.05)
        await up.ok("PUT", PATH, blocking("fire"))
        await comes_to_be(lambda: replica("fire"), "tenant@1")
        await asyncio.to_thread(postgres.stop)
        assert (await up.http("PUT", PATH, {})).status == 503
        await eventually(lambda: "Keeping the policies last loaded" in caplog.text)
        assert await replica("fire") == "tenant@1"
        await asyncio.to_thread(postgres.start)
        await up.ok("PUT", PATH, blocking("flood"))
        await comes_to_be(lambda: replica("flood"), "tenant@2")


def tailrace(folder, *words, **environment):
    command = [sys.executable, "-m", "tailrace_cli", "guard", *words]
    environment = os.environ | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_scanning_files_needs_no_server(tmp_path):
    (tmp_path / "a.txt").write_text(f"hello\né a@example.com\n\n{KEY}")
    (tmp_path / "b.bin").write_bytes(b"\xff\0 nothing")
    shown = tailrace(tmp_path, "scan", "a.txt", "b.bin", "--check")
    assert shown.stdout == "a.txt:2:3: EMAIL_ADDRESS\na.txt:4:1: ANTHROPIC_KEY\n"
    assert shown.returncode == 1
    report = json.loads(tailrace(tmp_path, "scan", "a.txt", "--json").stdout)
    assert report["files"][0]["findings"][0] == {"start": 8, "end": 21, "type": "EMAIL_ADDRESS"}
    assert "c.txt cannot be read" in tailrace(tmp_path, "scan", "c.txt").stderr


async def test_the_policy_commands(up, tmp_path):
    async def policy(*words, token=TOKENS["acme"]):
        environment = {"TAILRACE_URL": up.url, "TAILRACE_TOKEN": token}
        done = await asyncio.to_thread(tailrace, tmp_path, "policy", *words, **environment)
        return done.stdout + done.stderr

    (tmp_path / "p.toml").write_text('autonomy = "ask"')
    assert await policy("set", "p.toml") == "Version 1 of acme's policy is in force.\n"
    (tmp_path / "p.json").write_text((await policy("show", "--json")).replace("ask", "propose"))
    assert "Version 2" in await policy("set", "p.json")
    assert "Version 3" in await policy("rollback")
    levels = [line.split()[-1] for line in (await policy("history")).splitlines()[1:]]
    assert levels == ["ask", "propose", "ask"]
    assert "for every tenant" in await policy("set", "p.toml", "--operator", token=OPERATOR_TOKEN)
