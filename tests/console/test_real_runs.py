"""The pages of real runs: a coding agent's route and proxied calls, and a runner's crash."""

import re
from types import SimpleNamespace

from tailrace import Client
from tailrace.harness import coding_agent
from tailrace_gateway.console.wording import usd
from tests.console.test_pages import Visitor, visitor
from tests.support.fake_openai import FakeOpenAI

OTHERS_OFF = {name: {"enabled": False} for name in ("claude-code", "codex", "opencode")}
CRASHING = '''
import os
from pathlib import Path

from tailrace import Agent, tool
from tailrace.models.scripted import ScriptedModel, call


@tool(effect="idempotent")
async def crunch() -> str:
    """End the process, the first time."""
    if not Path("crashed").exists():
        Path("crashed").touch()
        os._exit(9)
    return "Crunched."


crasher = Agent("crasher", model=ScriptedModel([call("crunch"), "Done."]), tools=[crunch])
'''


async def test_a_route_and_proxied_calls_are_shown(stack, tmp_path):
    async with FakeOpenAI(["<b>Noted.</b>"]) as fake:
        await stack.up(
            coding_agent("chat", role="conversation"),
            models={"smart": fake.config()},
            sandbox={"folder": str(tmp_path / "workspaces")},
            harness={"programs": OTHERS_OFF},
        )
        run = await stack.submit("chat", {"prompt": "Hello."})
        cost = usd((await stack.result(run))["cost_usd"])
        shown = await (await visitor(stack)).get(f"/runs/{run}")
    assert "Routing Harness native Because preferred route available" in shown.said
    assert "codex disabled harness.programs.codex.enabled is false." in shown.said
    assert re.search(rf"through the proxy · \d+ in, \d+ out .{{,10}} {re.escape(cost)}", shown.said)
    assert "Text <b>Noted.</b>" in shown.said and "<b>Noted." not in shown.page
    kinds = re.findall(r'<details id="row-\d+-(\w+)', shown.page)
    assert kinds[-3:] == ["tool", "model", "model"]  # The tool, its call, and the program's end.


async def test_the_link_that_dev_prints_leads_to_a_crash_and_is_in_no_log(deployment):
    deployment.write('app = "agents"\n[runner]\nack_wait = 2\n[tenants.acme]\n', agents=CRASHING)
    code = re.search(r"/sign-in#(\S+)", deployment.dev(without=["memory"]).output())[1]
    async with Client(deployment.gateway, deployment.token()) as client:
        run = (await client.run("crasher", "Go.")).run_id
    mine = Visitor(SimpleNamespace(url=deployment.gateway))
    await mine.post("/sign-in", code=code)
    said = (await mine.get(f"/runs/{run}")).said
    assert re.search(r"tool crunch unknown .* crash Runner lost \S+ took over .* Crunched", said)
    logs = "".join(log.read_text() for log in (deployment.state / "logs").iterdir())
    assert "Ready" in logs
    assert not any(secret in logs for secret in (code, mine.cookie, deployment.token()))
