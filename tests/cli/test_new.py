"""`tailrace new` and `tailrace completion`."""

import subprocess
import sys

import pytest

from tailrace.errors import ConfigError, Conflict, RequestError
from tailrace_cli.commands import new
from tailrace_cli.commands.init import init

IMPORT = b"from triage_agent import triage  # noqa: F401"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    init()
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_scaffold_has_passing_tests_and_the_agent_joins_its_pool(project):
    new.agent("Help-desk")
    new.tool("email")
    new.tool("save_note", effect="write")
    (project / "test_pool.py").write_text(
        "import agents\n\ndef test_it():\n    assert agents.help_desk.name == 'Help-desk'\n"
    )

    ran = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True)

    assert "8 passed" in ran.stdout, ran.stdout


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b'"""Ours."""\r\nimport os\r\nx = 1\r\n', b'"""Ours."""\r\nimport os\r\n%s\r\nx = 1\r\n'),
        (b"from os import (\n    sep,\n)", b"from os import (\n    sep,\n)\n%s\n"),
        (b"\xef\xbb\xbfx = 1\n", b"\xef\xbb\xbfx = 1\n%s\n"),
        (b"", b"%s\n"),
    ],
)
def test_the_pools_module_gains_one_line(project, before, after):
    (project / "agents.py").write_bytes(before)
    new.agent("triage")
    assert (project / "agents.py").read_bytes() == after % IMPORT


def test_a_refusal_changes_nothing(project):
    (project / "test_mine_tool.py").write_text("mine")
    before = contents(project)
    for name in ("../up", "2nd", "class", "print", "tool", "pytest", "test-it", "a\n"):
        with pytest.raises(RequestError, match="name"):
            new.tool(name)
    with pytest.raises(Conflict, match="test_mine_tool"):
        new.tool("mine")
    with pytest.raises(Conflict, match="already uses the name orders"):
        new.agent("orders")
    with pytest.raises(RequestError, match="one of: default"):
        new.agent("triage", pool="billing")
    assert contents(project) == before

    (project / "agents.py").write_text("def (")
    with pytest.raises(ConfigError, match="Line 1"):
        new.agent("triage")
    assert contents(project).keys() == before.keys()


def test_bash_completes_commands_options_and_choices(deployment):
    script = deployment.cli("completion", "bash").stdout

    def completed(*words):
        ask = """
        COMP_WORDS=(tailrace "$@"); COMP_CWORD=$#; COMP_LINE="tailrace $*"; COMP_POINT=${#COMP_LINE}
        $(complete -p tailrace | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${COMPREPLY[@]}"
        """
        done = subprocess.run(
            ["bash", "-s", "--", *words], input=script + ask, capture_output=True, text=True
        )
        return done.stdout.split()

    assert completed("sched") == ["schedule"]
    assert completed("schedule", "set", "--ove") == ["--overlap"]
    assert completed("schedule", "set", "--overlap", "w") == ["wait"]
