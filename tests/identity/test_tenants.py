"""Tenants that come and go while the services run."""

import json
import re

import nats
import pytest

from tailrace.config import Settings
from tailrace_cli.dev.account_keeper import keeping_accounts
from tailrace_cli.dev.command import prepare_servers
from tailrace_cli.dev.state import State
from tailrace_gateway import provisioning
from tailrace_schemas import subjects
from tests.gateway.kit import Gate, echo, payer
from tests.support.stack import STRUCTURED, task_event
from tests.support.waiting import eventually


@pytest.fixture
async def stack(stack, nats_server):
    server = nats_server
    await stack.start("gateway")
    with keeping_accounts(stack.settings, server.passwords, server.set_passwords, server.reload):
        yield stack


async def operate(stack, method, path, body=None):
    return await stack.http(method, f"/v1/tenants{path}", body, who="operator")


async def ignore(_):
    pass


async def is_refused(url):
    try:
        await (await nats.connect(url, allow_reconnect=False, error_cb=ignore)).close()
    except (nats.errors.Error, ConnectionError):
        return True
    return False


async def is_admitted(url):
    return not await is_refused(url)


async def output_by_nats(url):
    async with await nats.connect(url) as client:
        results = await client.subscribe("tailrace.results.echo")
        await client.jetstream().publish(subjects.TASKS, json.dumps(task_event("echo")).encode())
        return json.loads((await results.next_msg(30)).data)["data"]["output"]


async def test_a_tenant_is_added_rotated_disabled_and_removed(stack, nats_server):
    await stack.up(echo(), without=["gateway"])
    added = (await operate(stack, "POST", "", {"name": "initech"})).json
    assert added["nats_ready"]
    assert await output_by_nats(added["nats_url"]) == "Hi."
    own = {"who": None, "headers": {"Authorization": f"Bearer {added['token']}", **STRUCTURED}}
    run = (await stack.ok("POST", "/v1/tasks", task_event("echo"), **own))["run_id"]
    assert (await stack.ok("GET", f"/v1/runs/{run}", wait=30, **own))["output"] == "Hi."
    assert (await stack.http("GET", f"/v1/runs/{run}")).status == 404

    rotated = (await operate(stack, "POST", "/initech/rotate")).json
    assert await is_refused(added["nats_url"])
    assert await output_by_nats(rotated["nats_url"]) == "Hi."

    assert (await operate(stack, "DELETE", "/initech")).status == 409
    await operate(stack, "POST", "/initech/disable")
    assert (await stack.http("GET", "/v1/whoami", **own)).status == 401
    await eventually(lambda: is_refused(rotated["nats_url"]))

    async def is_removed():
        return (await operate(stack, "DELETE", "/initech")).status == 204

    await eventually(is_removed)
    listed = (await operate(stack, "GET", "")).json["tenants"]
    assert [tenant["name"] for tenant in listed] == ["acme", "globex"]
    assert await output_by_nats(nats_server.tenant_url("acme")) == "Hi."
    for name, status in {"initech": 409, "acme": 409, "a.b": 400, "*": 400, "GATEWAY": 400}.items():
        assert (await operate(stack, "POST", "", {"name": name})).status == status
    log = (await stack.http("GET", "/v1/audit", who="operator")).body.decode()
    assert "/v1/tenants/initech/rotate" in log
    assert added["token"] not in log


async def test_a_disabled_tenants_run_makes_no_further_write(stack, nats_server):
    gate, paid = Gate(), []

    async def pay():
        paid.append(True)

    agent = payer(pay)
    pay_tool = agent.tools.get("pay")

    @pay_tool.authorize
    async def may_pay(amount: int) -> bool:
        await gate.pass_through(amount)
        return True

    await stack.up(agent, echo(), without=["gateway"])
    url, run = nats_server.tenant_url("acme"), await stack.submit("payer")
    await gate.reached()
    await operate(stack, "POST", "/acme/disable")
    assert (await stack.offer(task_event("echo"))).status == 401
    await eventually(lambda: is_refused(url))
    gate.open()
    as_operator = {"who": "operator", "headers": {"Tailrace-Tenant": "acme"}}
    assert "output" in await stack.ok("GET", f"/v1/runs/{run}", wait=30, **as_operator)
    assert paid == []

    await operate(stack, "POST", "/acme/enable")
    assert (await stack.result(await stack.submit("echo")))["output"] == "Hi."


async def test_a_failed_probe_is_reported(stack, nats_server, monkeypatch):
    monkeypatch.setattr(provisioning, "PROBE_SECONDS", 0.3)
    monkeypatch.setattr(nats_server.process, "signal", lambda _: None)
    assert not (await operate(stack, "POST", "", {"name": "initech"})).json["nats_ready"]
    monkeypatch.undo()


async def test_under_dev_changes_to_tenants_outlive_a_restart(deployment):
    dev = deployment.write("[tenants.acme]\n[tenants.globex]").dev(without=["runner", "memory"])
    added = json.loads(deployment.cli("tenant", "add", "initech", "--json").stdout)
    assert deployment.nats_url("initech") == added["nats_url"]
    withdrawn = [deployment.nats_url(name) for name in ("acme", "globex")]
    rotated = json.loads(deployment.cli("tenant", "rotate", "acme", "--json").stdout)["nats_url"]
    deployment.cli("tenant", "disable", "globex")
    await eventually(lambda: is_refused(withdrawn[1]))
    assert dev.stop() == 0

    # The accounts that NATS starts with, which last until a gateway is up.
    state = State(deployment.folder)
    identity = state.identity([], ["acme", "globex"])
    server, _ = prepare_servers(state, identity, Settings())
    with server:
        urls = [*withdrawn, rotated, added["nats_url"]]
        assert [await is_refused(url) for url in urls] == [True, True, False, False]

    deployment.dev(without=["runner", "memory"])
    deployment.cli("tenant", "enable", "globex")
    await eventually(lambda: is_admitted(withdrawn[1]))
    async with await nats.connect(deployment.nats_url("initech")) as client:
        assert (await client.jetstream().publish(subjects.TASKS, b"{}")).stream == "INTAKE_initech"
    assert re.search(r"initech +active +api", deployment.cli("tenant", "list").stdout)
