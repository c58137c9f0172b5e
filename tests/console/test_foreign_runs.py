"""The page of a real coding agent's run: its route, and its model calls through the proxy."""

import re

from tailrace.harness import coding_agent
from tailrace_gateway.console.wording import usd
from tests.console.test_pages import visitor
from tests.support.fake_openai import FakeOpenAI

OTHERS_OFF = {name: {"enabled": False} for name in ("claude-code", "codex", "opencode")}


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
