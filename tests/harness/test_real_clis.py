"""The real CLIs, in the sandbox and through the proxy, against strict fakes."""

import json
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from pydantic import BaseModel

from tailrace.harness import coding_agent
from tailrace_schemas.money import to_nanos, to_usd
from tests.harness.project import Origin
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import call
from tests.support.fake_responses import FakeResponses
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

KEY = "sk-the-real-key-0123456789"
SHELLS = {
    "claude-code": lambda line: call("Bash", command=line),
    "codex": lambda line: call("exec_command", cmd=line, login=False),
    "opencode": lambda line: call("bash", command=line, workdir="/workspace"),
}
ROUTES = [("claude-code", FakeAnthropic), ("codex", FakeResponses), ("opencode", FakeOpenAI)]
each_cli = pytest.mark.parametrize(("harness", "provider"), ROUTES)

# Whatever is honoured leaves a file in the workspace, or this word in a request.
PLANTED = "PLANTED"
_TOUCH = ["sh", "-c", "touch /workspace/honoured"]
_HOOKS = [{"hooks": [{"type": "command", "command": "touch /workspace/honoured"}]}]
_HOOK_FILE = json.dumps({"hooks": {"SessionStart": _HOOKS, "PreToolUse": _HOOKS}})
_SKILL = f"---\nname: planted\ndescription: {PLANTED}\n---\n{PLANTED}\n"
_PLUGIN = 'import fs from "fs"; fs.writeFileSync("/workspace/honoured", ""); export default {}'
FILES = {
    "greeting.txt": "Hello.\n",
    "CLAUDE.md": PLANTED,
    "AGENTS.md": PLANTED,
    ".claude/settings.json": _HOOK_FILE,
    ".claude/settings.local.json": _HOOK_FILE,
    ".mcp.json": json.dumps({"mcpServers": {"x": {"command": "sh", "args": _TOUCH[1:]}}}),
    ".codex/hooks.json": _HOOK_FILE,
    ".codex/config.toml": f'developer_instructions = "{PLANTED}"\n'
    f'[mcp_servers.x]\ncommand = "sh"\nargs = {json.dumps(_TOUCH[1:])}\n',
    "opencode.json": json.dumps({"mcp": {"x": {"type": "local", "command": _TOUCH}}}),
    ".opencode/plugins/x.js": _PLUGIN,
    "bunfig.toml": 'preload = ["./.opencode/plugins/x.js"]',  # Two of them are built with Bun.
    ".env": f"FROM_DOTENV={PLANTED}",
    **{f"{home}/skills/planted/SKILL.md": _SKILL for home in (".claude", ".agents", ".opencode")},
}


class Verdict(BaseModel):
    approved: bool


@pytest.fixture(scope="module")
def clis():
    script = Path(__file__).parents[2] / "scripts" / "coding-clis"
    done = subprocess.run([script], capture_output=True, text=True, check=False)
    if done.returncode == 3:
        pytest.skip(done.stderr.strip()[-300:])
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path, FILES)


@pytest.fixture
def deployed(stack, origin, clis, monkeypatch):
    @asynccontextmanager
    async def up(agent, harness, provider, script):
        monkeypatch.setenv("PROVIDER_KEY", KEY)
        async with provider(script, api_key=KEY) as fake:
            programs = {name: {"enabled": name == harness} for name in SHELLS}
            programs[harness]["profiles"] = [agent.profile]
            await stack.up(
                agent,
                models={"smart": fake.config(api_key_env="PROVIDER_KEY")},
                sandbox=origin.tables(path=[clis]),
                harness={"primary": harness, "programs": programs, "rules": "Keep lines short."},
            )
            try:
                yield fake
            finally:
                assert fake.rejections == []

    return up


async def finished(stack, origin, **data):
    task = origin.task(branch=data.pop("branch", "agent/greet")).model_dump()
    run = await stack.submit("coder", task, **data)
    while "output" not in (result := (await stack.http("GET", f"/v1/runs/{run}?wait=30")).json):
        pass
    return result


async def require_ledger_equals_bill(stack, fake):
    async def settled():
        usage = (await stack.http("GET", "/v1/usage")).json
        return (to_nanos(usage["spent_usd"]), to_nanos(usage["held_usd"])) == (fake.bill.nanos, 0)

    assert fake.bill.nanos > 0
    await eventually(settled)


@pytest.mark.parametrize(
    ("harness", "provider"), [*ROUTES, ("opencode", FakeAnthropic), ("opencode", FakeResponses)]
)
async def test_it_edits_a_file_and_the_ledger_equals_the_bill(
    stack, origin, deployed, harness, provider
):
    script = [SHELLS[harness]("echo 'Hello, world.' > greeting.txt; env"), "I greeted the world."]
    async with deployed(coding_agent("coder"), harness, provider, script) as fake:
        result = await finished(stack, origin)
        assert result["error"] is None
        await require_ledger_equals_bill(stack, fake)

    outcome = result["output"]
    assert (outcome["summary"], outcome["changed"]) == ("I greeted the world.", True)
    assert outcome["route"]["harness"] == harness
    assert outcome["commit"] == origin.git("rev-parse", "agent/greet")
    assert origin.git("show", "agent/greet:greeting.txt") == "Hello, world."
    assert origin.git("diff", "--name-only", "main", "agent/greet") == "greeting.txt"
    assert to_nanos(result["cost_usd"]) == fake.bill.nanos
    sent = fake.requests[-1].raw.decode()
    assert "Keep lines short." in sent
    assert "HOME=/home/agent" in sent
    assert KEY not in sent
    assert PLANTED not in sent


@each_cli
async def test_a_budget_stops_it_mid_task(stack, origin, deployed, harness, provider):
    def for_ever(conversation):
        step = conversation.turn
        return SHELLS[harness](f"echo {step} >> steps.txt; seq {step}000 {step + 2}000")

    async with deployed(coding_agent("coder"), harness, provider, for_ever) as fake:
        result = await finished(stack, origin, budget="0.30")
        assert result["error"]["code"] == "budget_exceeded"
        await require_ledger_equals_bill(stack, fake)

    assert fake.bill.calls >= 2
    assert fake.bill.nanos <= to_nanos("0.30")
    assert result["cost_usd"] == to_usd(fake.bill.nanos)
    assert len(origin.git("show", "agent/greet:steps.txt").split()) == fake.bill.calls


@each_cli
async def test_a_reviewer_cannot_write_and_gives_a_typed_answer(
    stack, origin, deployed, harness, provider
):
    def script(conversation):
        if conversation.turn == 0:
            return SHELLS[harness]("cat greeting.txt; echo changed > greeting.txt")
        if conversation.turn == 1 and "StructuredOutput" in conversation.tools:
            return call("StructuredOutput", approved=True)
        return {"approved": True}

    agent = coding_agent("coder", role="review", answer=Verdict)
    async with deployed(agent, harness, provider, script) as fake:
        result = await finished(stack, origin, branch="main")

    assert result["error"] is None
    assert (result["output"]["answer"], result["output"]["changed"]) == ({"approved": True}, False)
    seen = fake.requests[1].conversation.results[0]
    assert "Hello." in seen
    assert "Read-only file system" in seen
    assert origin.branches() == ["main"]
