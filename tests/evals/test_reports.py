"""What people and CI systems read: the reports, and the command on the example project."""

import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tailrace import Agent, Budget
from tailrace.evals import Case, Gate, Judge, Label, evaluate, load_cases, to_html, to_junit
from tailrace.models.scripted import ScriptedModel, call
from tailrace.replay import Recording
from tailrace_cli.commands import evals as command
from tailrace_cli.commands.terminal import out
from tests.client.stack import stack  # noqa: F401

HOSTILE = '"]]></pre><script>x</script><img src=x>[bold]{{7*7}}\x1b[2J\0\u202e[[ATTACHMENT|/x]]'


async def hostile_report(**options):
    agent = Agent("a", model=ScriptedModel([call(HOSTILE, x=HOSTILE), HOSTILE]))
    ruling = ScriptedModel([{"reason": HOSTILE, "passed": False}])
    judge = Judge("Polite.", model=ruling, labels=[Label(HOSTILE, HOSTILE, True)])
    case = Case(HOSTILE, "hello", id=HOSTILE, tools=[])
    return await evaluate(agent, [case], metrics=[judge], **options)


async def test_the_page_is_self_contained_and_text_stays_text():
    tags, attributes, text = set(), set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)
            attributes.update(name for name, _ in attrs)

        def handle_data(self, data):
            text.append(data)

    page = to_html(await hostile_report(gate=Gate(limits={"exact": 1})))
    Reader().feed(page)
    assert "svg" in tags and not tags & {"script", "img", "link", "a"}
    assert not attributes & {"src", "href"} and "url(" not in page
    assert r"<script>x</script><img src=x>[bold]{{7*7}}\x1b[2J\x00\u202e" in "".join(text)


@pytest.mark.parametrize(
    "options", [{}, {"gate": Gate(limits={"exact": 1})}, {"budget": Budget("0.0001")}]
)
async def test_junit_is_well_formed_and_fails_only_with_the_eval(options):
    report = await hostile_report(**options)
    root = ElementTree.fromstring(to_junit(report))
    assert (int(root.get("failures")) + int(root.get("errors")) == 0) == report.passed
    assert report.passed == (not options)
    assert not any("[[ATTACHMENT" in (each.text or "") for each in root.iter())
    assert ("passed" if report.passed else "failed") in to_html(report)


async def test_the_terminal_obeys_nothing():
    with out.capture() as shown:
        out.print(command._rendered(await hostile_report()))
    assert r"[bold]{{7*7}}\x1b[2J\x00\u202e" in shown.get()
    assert not re.search("[\x1b\0\u202e]", shown.get())


def test_the_example_passes_its_baseline_and_fails_once_it_is_broken(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "support"
    shutil.copytree(
        example, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "*.db")
    )

    def tailrace_eval(*arguments):
        given = ["evals/cases.yaml", "--baseline", "evals/baseline.json", *arguments]
        program = [sys.executable, "-B", "-m", "tailrace_cli", "eval", *given]
        return subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)

    ran = tailrace_eval("--json", "--limit", "exact=100%", "--threshold", "cost=20%")
    assert (ran.returncode, json.loads(ran.stdout)["notes"]) == (0, []), ran.stderr
    assert "18 of 18" in ran.stderr

    agents = tmp_path / "agents.py"
    agents.write_text(agents.read_text().replace("Decimal(100)", "Decimal(10)"))
    ran = tailrace_eval("--junit", "out/j.xml", "--html", "out/r.html", "--save-baseline", "b.json")
    assert ran.returncode == 1
    assert "exact fell from 100.0% to 66.7%" in ran.stdout
    failed = ElementTree.parse(tmp_path / "out/j.xml").findall(".//testcase[failure]")
    assert [test.get("name") for test in failed] == ["exact", "broken-teapot", "order-in-subject"]
    assert (tmp_path / "out/r.html").exists() and not (tmp_path / "b.json").exists()


async def test_a_file_of_a_run_becomes_a_case(tmp_path):
    class Events(list):
        record = list.append

    await Agent("a", model=ScriptedModel(["Hello."])).run("Hi.", tracer=(events := Events()))
    Recording.of(events).write(tmp_path / "run.jsonl")
    await command.add(tmp_path / "cases.yaml", str(tmp_path / "run.jsonl"), id="greeting")
    (case,) = load_cases(tmp_path / "cases.yaml")
    assert (case.id, case.input, case.expected) == ("greeting", "Hi.", "Hello.")


def test_a_deployments_run_becomes_a_case_and_passes(stack):  # noqa: F811
    ran = stack.cli("run", "payer", "savings", "--user", "ada", "--tenant", "acme", "--json")
    stack.cli("eval", "add", "cases.jsonl", json.loads(ran.stdout)["run_id"], "--tenant", "acme")
    (case,) = load_cases(stack.folder / "cases.jsonl")
    assert (case.user, [each.tool for each in case.recorded]) == ("ada", ["pay"])
    assert (
        "Passed."
        in stack.cli("eval", "cases.jsonl", "--agent", "payer", "--limit", "exact=1").stdout
    )
