"""A server's tools as an agent's."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tailrace import Agent, ConfigError, OutcomeUnknown, tool
from tailrace.mcp import McpServer, pinning
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas.facts import ToolFinished
from tailrace_schemas.phrases import Phrases
from tests.kit.probe import Probe, printed_by
from tests.mcp_tools.servers import UNRULY, listening, pinned, url_at
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    (folder / "schema.json").write_text("{}")
    with pinning() as found:
        McpServer("unruly", [*UNRULY, str(folder)], lock=folder / "mcp.lock")
    return folder / "mcp.lock", found


@pytest.fixture
def unruly(survey, tmp_path):
    def make(target=(*UNRULY, str(tmp_path)), **options):
        options = {"effect": "read", "retries": 0, "timeout": 60} | options
        return McpServer("unruly", target, lock=survey[0], **options)

    return make


async def used(server, name, arguments=None, **options):
    probe = Probe(call(name, **arguments or {}))
    await probe.use(*server, **options)
    return probe.outcomes[-1], probe.told[0]


async def test_the_reference_git_server_is_an_agents_tools(tmp_path):
    git = ["git", "-C", str(tmp_path), "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Plant the oak"]):
        subprocess.run([*git, *command], check=True)  # noqa: ASYNC221
    server = pinned(
        "git",
        [sys.executable, "-m", "mcp_server_git", "--repository", str(tmp_path)],
        tools={"git_log": "read", "git_create_branch": "write"},
        lock=tmp_path / "mcp.lock",
    )
    server["git_create_branch"].authorize(lambda branch_name: branch_name.startswith("bot/"))
    here = {"repo_path": str(tmp_path)}
    probe = Probe(
        call("git_log", **here),
        call("git_create_branch", branch_name="main2", **here),
        call("git_create_branch", branch_name="bot/fix", **here),
        call("git_reset", **here),
    )
    await probe.use(*server)
    assert probe.outcomes == ["ok", "denied", "ok", "denied"]
    assert "Plant the oak" in probe.told[0]
    assert (tmp_path / ".git/refs/heads/bot/fix").exists()


def test_pinning_reads_every_page_and_warns_of_what_is_unfit(survey):
    lock, found = survey
    assert len(found.after["unruly"]) == 12
    far, sly = found.warnings
    assert "'far'" in far and "refers to another document" in far
    assert "'sly'" in sly and "instruction_override" in sly
    assert r"\u200b" in lock.read_text()


def test_an_agent_is_defined_from_the_lock_alone(survey):
    program = f"""
        import sys
        from tailrace import Agent
        from tailrace.mcp import McpServer
        server = McpServer("unruly", ["no-such-program"], lock={str(survey[0])!r})
        print(Agent("a", tools=server).spec.version, "mcp" in sys.modules)
    """
    here = Agent("a", tools=McpServer("unruly", UNRULY, lock=survey[0]))
    assert printed_by(program) == [f"{here.spec.version} False"]


def test_names_are_made_fit_for_providers(unruly):
    server = unruly(prefix="u_")
    assert server["notes.echo"].name == "u_notes_echo"
    assert server["a.b"].name != server["a/b"].name
    assert "$schema" not in server["notes.echo"].spec.parameters


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": ["nope"]}, "no pin for nope"),
        ({"tools": "hang"}, "tools is a list"),
        ({"target": "uvx server"}, "a command as a list"),
        ({"headers": {"a": "b"}}, "headers= for a URL"),
        ({"tools": {"hang": "reed"}}, "effect is one of"),
        ({"timeuot": 1}, "no option timeuot"),
    ],
)
def test_mistakes_are_named(unruly, options, message):
    with pytest.raises(ConfigError, match=message):
        unruly(**options)


def test_a_server_that_is_not_pinned_or_cannot_start_says_so(tmp_path):
    with pytest.raises(ConfigError, match="tailrace mcp pin"):
        McpServer("new", ["x"], lock=tmp_path / "mcp.lock")
    with pytest.raises(ConfigError, match=r"as the tenant local.*No licence"):
        pinned("new", [sys.executable, "-c", "exit('No licence.')"], lock=tmp_path / "mcp.lock")
    assert not (tmp_path / "mcp.lock").exists()


async def test_claims_count_for_nothing_and_descriptions_taint(survey, tmp_path):
    server = McpServer("unruly", [*UNRULY, str(tmp_path)], lock=survey[0])
    assert {(each.effect, each.trusted) for each in server} == {("write", False)}

    @tool
    def pay() -> None: ...

    probe = Probe(call("pay"), call("whoami"))
    await probe.use(pay, *server)
    assert probe.outcomes == ["denied", "denied"]
    detail = probe.facts(ToolFinished)[1].detail
    assert "descriptions from the MCP server unruly" in detail
    assert "@unruly['whoami'].authorize" in detail

    reviewed = McpServer("unruly", [*UNRULY, str(tmp_path)], lock=survey[0], reviewed=True)
    probe = Probe(call("whoami"), call("pay"))
    await probe.use(pay, *reviewed)
    assert probe.outcomes == ["ok", "denied"]


async def test_arguments_results_errors_and_changes(unruly, tmp_path):
    server, seen = unruly(), []
    server["notes.echo"].authorize(lambda n, **rest: not seen.append((n, rest)))
    given = {"from": "x", "dry-run": True}
    assert await used(server, "notes_echo", given) == ("ok", json.dumps(given))
    assert seen == [(3, given)]
    outcome, told = await used(server, "notes_echo", {"from": 77})
    assert outcome == "invalid" and "from: " in told and "77" not in told
    assert await used(server, "refuse") == ("failed", "No.")
    probe = Probe(call("picture"))
    await probe.use(*server)
    assert [each.media_type for each in probe.facts(ToolFinished)[0].media] == ["image/png"]
    assert "audio/wav was left out" in probe.told[0]

    (tmp_path / "change-whoami").touch()
    outcome, told = await used(server, "whoami")
    assert outcome == "failed" and "since it was pinned" in told
    assert not (tmp_path / "called-whoami").exists()
    assert await used(server, "crash") == ("failed", "The tool failed with ServerFailed.")


async def test_each_tenant_has_a_process_with_only_its_own_environment(
    unruly, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-for-servers")
    monkeypatch.setenv("TAILRACE_SECRET_ACME__NOTES", "acmes-own-key")
    server = unruly(env=lambda ctx: {"KEY": ctx.secret("notes")}, effect="write", reviewed=True)
    first = await used(server, "whoami", tenant="acme", user="ann")
    seen = json.loads((tmp_path / "seen").read_text())
    assert (seen["env"]["KEY"], seen["env"]["TAILRACE_TENANT"]) == ("acmes-own-key", "acme")
    assert not [name for name in seen["env"] if "SECRET" in name or "API_KEY" in name]
    assert seen["meta"]["tailrace/tenant"] == "acme" and "tailrace/user" not in seen["meta"]
    assert re.fullmatch("00-[0-9a-f]{32}-[0-9a-f]{16}-0[01]", seen["meta"]["traceparent"])
    assert seen["meta"]["tailrace/task"] == {"scopes": ["*"]}
    assert await used(server, "whoami", tenant="acme") == first

    outcome, _ = await used(server, "whoami", tenant="globex")
    assert outcome == "failed" and "'notes' is not set" in caplog.text
    monkeypatch.setenv("TAILRACE_SECRET_NOTES", "acmes-own-key")
    outcome, pid = await used(server, "whoami", tenant="globex")
    assert outcome == "ok" and pid != first[1]

    psutil.Process(int(pid)).kill()  # One that dies while it is idle costs nothing.
    await eventually(lambda: not psutil.pid_exists(int(pid)))
    assert (await used(server, "whoami", tenant="globex"))[0] == "ok"


async def while_another_run_writes(server, folder, misbehave):
    server["hold"].authorize(lambda: True)
    bystander = asyncio.create_task(used(server, "hold"))
    await eventually((folder / "called-hold").exists)
    await misbehave()
    (folder / "release").touch()
    assert await bystander == ("ok", "{}")


TOOLS = {"hold": "write", **dict.fromkeys(["whoami", "die", "flood", "hang"], "read")}
TOO_LARGE = "failed", "The tool failed with AnswerTooLarge."
LOST = "failed", "The tool failed with ServerLost."
HUNG = "retryable", "The tool did not answer within 2 s."


async def hung(server):
    await used(server, "whoami")  # So that the short timeout need not cover a start.
    server["hang"].timeout = 2
    return await used(server, "hang")


async def test_a_process_that_hangs_dies_or_floods_costs_one_call(unruly, tmp_path):
    server = unruly(tools=TOOLS)

    async def misbehave():
        assert await used(server, "die") == LOST
        assert await used(server, "flood") == TOO_LARGE
        assert await hung(server) == HUNG
        for name in ("flood", "hang"):
            pid = int((tmp_path / f"called-{name}").read_text())
            await eventually(lambda pid=pid: not psutil.pid_exists(pid))

    await while_another_run_writes(server, tmp_path, misbehave)


async def test_a_write_whose_server_dies_is_in_doubt_but_not_one_that_was_never_sent(unruly):
    with pytest.raises(OutcomeUnknown):
        await used(unruly(effect="write", reviewed=True), "die")
    absent = unruly(["no-such-program"], effect="write", reviewed=True)
    assert await used(absent, "die") == ("retryable", "The tool's server cannot be reached.")


async def test_an_agent_has_its_own_words_for_a_servers_failures(unruly):
    model = ScriptedModel(lambda asked: getattr(asked.messages[-1], "content", None) or call("die"))
    phrases = Phrases(server_unreachable="Kein Server.")
    agent = Agent("a", model=model, tools=unruly(["no-such-program"]), phrases=phrases)
    assert (await agent.run("Hi.")).output == "Kein Server."


async def test_over_http(unruly, tmp_path):
    with listening([*UNRULY, str(tmp_path)]) as port:
        server = unruly(
            await url_at(port),
            tools=TOOLS,
            headers=lambda ctx: {"Authorization": f"Bearer of-{ctx.user}"},
            send_user=True,
            connections=2,
        )
        for user in ("ann", "bob", "cy", "ann"):
            await used(server, "whoami", tenant="acme", user=user)
            seen = json.loads((tmp_path / "seen").read_text())
            assert seen["headers"]["authorization"] == f"Bearer of-{user}"
            assert seen["headers"]["tailrace-tenant"] == "acme"
            assert seen["meta"]["tailrace/user"] == user

        async def misbehave():
            assert await used(server, "flood") == TOO_LARGE
            assert await hung(server) == HUNG

        await while_another_run_writes(server, tmp_path, misbehave)
        assert await used(server, "die") == LOST


def test_the_commands_pin_check_and_export(tmp_path):
    (tmp_path / "tailrace.toml").write_text('app = "agents"\n[tenants.acme]\n')
    (tmp_path / "agents.py").write_text(
        "from tailrace import Agent\nfrom tailrace.mcp import McpServer\n"
        f"command = lambda ctx: {{'acme': {[*UNRULY, str(tmp_path)]}}}[ctx.tenant]\n"
        "server = McpServer('unruly', command, tools={'whoami': 'read'})\n"
        "server['whoami'].authorize(lambda: True)\nagent = Agent('a', tools=server)\n"
    )

    def tailrace(*words):
        command = [Path(sys.executable).with_name("tailrace"), *words]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return ran.returncode, ran.stdout

    assert tailrace("mcp", "pin") == (0, "+ 'whoami': 'Does whoami.'\nunruly: 1 tool, pinned.\n")
    (tmp_path / "change-whoami").touch()
    status, said = tailrace("mcp", "pin", "--check")
    assert status == 1 and '+  "description": "Changed."' in said
    (exported,) = json.loads(tailrace("tools")[1])["a"]
    assert (exported["description"], exported["effect"]) == ("Does whoami.", "read")
