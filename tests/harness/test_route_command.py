"""`tailrace route`, and the probes behind it."""

import json
import os

import pytest

from tailrace import ConfigError, RequestError
from tailrace_cli.commands import route
from tailrace_cli.commands.shared import Common
from tests.harness.project import program

PRICE = 'price = { input = "1", output = "2" }'
JSON = Common(json=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    works = json.dumps(program(tmp_path, ""))
    broken = tmp_path / "broken"
    broken.write_text("#!/bin/sh\necho No runtime. >&2; exit 1\n")
    broken.chmod(0o755)
    path = tmp_path / "tailrace.toml"
    path.write_text(f"""# The shop.
[models.local]  # Mine.
api = "openai-chat"
model = "m"
base_url = "http://127.0.0.1:9/v1"
classes = ["smart"]
{PRICE}

[models.cheap]
api = "anthropic"
model = "m"
api_key_env = "NO_SUCH_KEY"
{PRICE}

[harness.programs]
claude-code = {{ command = {works} }}
codex = {{ command = {works} }}
opencode = {{ command = {works}, tenants = ["acme"] }}
absent = {{ adapter = "acp", command = ["no-such-program"] }}
broken = {{ adapter = "acp", command = ["{broken}"] }}
""")
    for name in [name for name in os.environ if name.startswith("TAILRACE_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    return path


async def test_probes_find_every_state(project, capsys):
    await route.disable("native", common=Common(json=True, tenant="globex"))
    listed = json.loads(capsys.readouterr().out)
    assert {name: each["availability"] for name, each in listed["harnesses"].items()} == {
        "absent": "missing",
        "broken": "missing",
        "claude-code": "unauthenticated",
        "codex": "unconfigured",
        "native": "disabled",
        "opencode": "blocked_by_policy",
    }
    assert "No runtime." in listed["harnesses"]["broken"]["detail"]
    assert [each["route"] for each in listed["routes"]] == [None] * 10

    await route.disable("native", undo=True)
    shown = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["opencode", "acp", "available", "1.0"] in shown
    assert ["pr_review", "native", "local"] in [line[1:4] for line in shown]


async def test_an_override_is_written_explained_and_cleared(project, capsys):
    before = project.read_text()
    await route.override(role="implementation", profile="small_shell_task", harness="codex")
    shown = capsys.readouterr().out
    assert "waits for a person, then runs on native, with the model local" in shown
    assert "No alias has the api openai-responses." in shown
    assert project.read_text().startswith(before)

    await route.override(role="implementation", timeout=60, common=JSON)
    assert json.loads(capsys.readouterr().out)["timeout"] == 60

    await route.override(role="implementation", profile="small_shell_task", clear=True, common=JSON)
    cleared = json.loads(capsys.readouterr().out)
    assert (cleared["wanted"], cleared["timeout"]) == ("native", 60)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"harness": "cursor"}, "Not changed: .*cursor is not a harness"),
        ({"timeout": -1}, "Not changed: .*timeout"),
        ({"model": "opus"}, "No model has the alias 'opus'"),
        ({"profile": "research", "harness": "codex"}, "not a profile of review"),
        ({}, "Say what to change"),
    ],
)
async def test_a_bad_override_changes_nothing(project, change, complaint):
    before = project.read_text(), sorted(project.parent.iterdir())
    with pytest.raises((ConfigError, RequestError), match=complaint):
        await route.override(role="review", **change)
    assert (project.read_text(), sorted(project.parent.iterdir())) == before
