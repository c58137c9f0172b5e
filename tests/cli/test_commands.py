import json
import re
import signal
import textwrap
from decimal import Decimal

import nats
import pytest

from tests.client.stack import CONFIG
from tests.support.deployment import Deployment
from tests.support.waiting import eventually

RUN_ID = re.compile(r"run_[0-9a-f]{32}")
ERASED_FRAME = re.compile(r"(?s)[\u2800-\u28ff].*?\x1b\[2K")
"""From a spinner to its erasure. How many are drawn, each with the draft so far, is up to time."""


@pytest.fixture
def cli(stack):
    return lambda *arguments, **options: stack.cli(*arguments, "--tenant", "acme", **options)


@pytest.fixture
def data(cli):
    return lambda *arguments, **options: json.loads(cli(*arguments, "--json", **options).stdout)


def test_run_shows_the_trace_the_output_the_effects_and_the_cost(cli, data):
    shown = cli("run", "payer", "savings", "--user", "ada").stdout
    run_id = RUN_ID.search(shown)[0]
    cost = data("runs", "show", run_id)["cost_usd"]

    assert "payer · tenant acme · user ada" in shown
    assert 'pay {"account":"savings"} · ok' in shown
    charges = re.findall(r"model +scripted · \d+ tokens in, \d+ out · .*s · \$(\S+)", shown)
    assert (len(charges), sum(map(Decimal, charges))) == (2, Decimal(cost))
    assert "pay: done" in shown
    assert f"${cost} · 2 model calls" in shown
    assert cli("runs", "show", run_id).stdout == shown
    assert run_id in cli("runs", "list", "--agent", "payer").stdout


def test_retries_repairs_and_redactions_are_shown(cli):
    shown = cli("run", "clumsy", "My card is 4242 4242 4242 4242").stdout

    assert re.search(r"(?s)redacted: card.*retry .*again in.*Overloaded.*repair .*right", shown)
    assert "4242 4242" not in shown


def test_input_comes_from_stdin_or_a_file(stack, data):
    (stack.folder / "stay.json").write_text('{"firstNight": "2027-03-01", "nights": 2}')

    piped = data("run", "note", "-", "--context", '{"cart": 7}', input="two\nlines\n")

    assert (piped["output"]["text"], piped["context"]) == ("two\nlines", {"cart": 7})
    assert data("run", "stay", "@stay.json")["output"]["nights"] == 2


def test_the_same_id_is_the_same_run(cli, data):
    run_id = cli("run", "echo", "hi", "--id", "again", "--no-wait").stdout.strip()
    assert data("run", "echo", "hi", "--id", "again")["run_id"] == run_id


def test_text_is_neither_markup_nor_escapes(cli):
    hostile = "[/bold][link=x]:smile:\x1b]0;title\x07\x9b2J\r"
    terminal = {"TTY_COMPATIBLE": "1", "COLUMNS": "200"}

    shown = cli("run", "quoter", hostile, "--user", "[/red]", env=terminal).stdout
    shown += cli("runs", "list", env=terminal).stdout

    left = ERASED_FRAME.sub("", shown)
    assert left.count(r"[/bold][link=x]:smile:\x1b]0;title\x07\x9b2J\r") == 3
    assert not re.search("\x1b]|\x07|\x9b", shown)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run nobody hi --tenant acme", "The agents are: .*echo"),
        ("run stay {} --tenant acme", "firstNight"),
        ("run echo hi --budget lots --tenant acme", "'lots' is not an amount"),
        ("run echo hi --timeout nan --tenant acme", "timeout"),
        ("run echo hi", "--tenant.*acme, globex"),
        ("consumer add ../runs --tenant acme", "cannot name a consumer"),
        ("stop", "--all"),
        ("stop --all --agent echo", "not both"),
        ("stop --tenant= --agent echo", "empty"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(stack, arguments, cause):
    done = stack.cli(*arguments.split(), check=False)

    assert done.returncode == 1
    assert re.fullmatch(f"error: .*{cause}.*\n", done.stderr)


async def test_ctrl_c_leaves_the_run_and_says_how_to_cancel_it(stack, cli):
    watching = stack.spawn("run", "gated", "never", "--tenant", "acme")
    run_id = (await eventually(lambda: RUN_ID.search(watching.output())))[0]

    watching.signal(signal.SIGINT)

    assert watching.wait(30) == 130
    assert f"tailrace runs show {run_id} --follow --tenant acme" in watching.output()
    assert f"tailrace runs cancel {run_id} --tenant acme" in watching.output()
    assert "Traceback" not in watching.output()
    assert cli("runs", "cancel", run_id).stdout.startswith("cancelled")
    assert cli("runs", "show", run_id, "--follow", check=False).returncode == 1


@pytest.mark.parametrize(
    ("answer", "exit_code", "payments", "said"),
    [
        (["happened", "--result", "receipt 9"], 0, 1, "Output\n  receipt 9"),
        (["not-happened"], 0, 2, "pay did not happen"),
        (["fail"], 1, 1, "pay: unknown"),
    ],
)
async def test_a_person_resolves_an_unknown_outcome(stack, cli, answer, exit_code, payments, said):
    account = f"lost-{answer[0]}"
    watching = stack.spawn("run", "payer", account, "--tenant", "acme")
    watching.wait_for("tailrace runs resolve", timeout=30)

    # "It did not happen" is refused for as long as it still could.
    await eventually(lambda: cli("runs", "resolve", RUN_ID.search(watching.output())[0], *answer))

    assert watching.wait(30) == exit_code
    assert said in watching.output()
    assert (stack.folder / f"{account}.paid").read_text().count("paid") == payments


def test_a_run_out_of_budget_is_continued_without_paying_twice(stack, cli):
    failed = cli("run", "payer", "wordy", "--budget", "0.005", check=False)
    run_id = RUN_ID.search(failed.stdout)[0]
    assert failed.returncode == 1
    assert re.search(f"(?s)budget_exceeded.*pay: done.*runs continue {run_id}", failed.stdout)

    shown = cli("runs", "continue", run_id, "--budget", "1").stdout

    assert f"takes up {run_id}" in shown
    assert (stack.folder / "wordy.paid").read_text() == "paid\n"


def test_a_stop_switch_holds_its_own_runs_only(stack, cli, data):
    cli("stop", "--agent", "echo", "--reason", "incident 7")
    held = data("run", "echo", "later", "--no-wait")["run_id"]
    stack.cli("run", "echo", "now", "--tenant", "globex")

    assert data("runs", "show", held)["status"] in ("queued", "waiting")
    assert re.search(r"acme +echo +incident 7", stack.cli("switches").stdout)
    assert "Nothing is stopped" in stack.cli("switches", "--tenant", "globex").stdout

    assert data("resume", "--agent", "echo") == {"switches": []}
    assert data("runs", "show", held, "--follow")["output"] == "later"


async def test_the_snippet_that_consumer_add_prints_works(stack, cli, data, capsys):
    snippet = cli("consumer", "add", "shop", "--agent", "note").stdout.split("\n\n")[-1]
    cli("run", "note", "for the shop")

    names = {"nats": nats, "json": json, "nats_url": stack.nats_url()}
    source = snippet.replace("fetch(10", "fetch(1") + "    await connection.close()"
    exec(f"async def product():\n{source}", names)
    await names["product"]()

    assert "'status': 'completed'" in capsys.readouterr().out
    [consumer] = data("consumer", "list")["consumers"]
    assert consumer["consumer"] in cli("consumer", "list").stdout
    cli("consumer", "remove", "shop")
    assert data("consumer", "list") == {"consumers": []}


def test_commands_work_outside_the_dev_folder(stack, tmp_path):
    operator = stack.connection["operator_token"]
    elsewhere = Deployment(tmp_path)
    assert "tailrace dev" in elsewhere.cli("agents", check=False).stderr

    variables = {"TAILRACE_URL": stack.gateway, "TAILRACE_TOKEN": stack.token()}
    assert re.search(r"note .*\{text, urgent\?\}", elsewhere.cli("agents", env=variables).stdout)
    assert "operator" in elsewhere.cli("switches", env=variables, check=False).stderr

    elsewhere.write(f'[gateway]\nurl = "{stack.gateway}"\n[tenants.globex]')
    shown = elsewhere.cli("run", "echo", "hi", env={"TAILRACE_OPERATOR_TOKEN": operator}).stdout
    assert "tenant globex" in shown


async def test_runs_that_fit_no_runner_are_moved_or_failed(deployment):
    deployment.write(
        CONFIG.replace("[tenants.globex]", "[runner]\nack_wait = 1"),
        changed=textwrap.dedent("""
            from tailrace import Agent
            from tailrace.models.scripted import ScriptedModel

            gated = Agent("gated", model=ScriptedModel(lambda request: "The new way."))
        """),
    ).dev(without=["runner"])
    runner = deployment.serve("runner")
    moved, failed = (deployment.spawn("run", "gated", name) for name in ("a", "b"))
    await eventually(lambda: len(list(deployment.folder.glob("*.reached"))) == 2)
    runner.kill()
    deployment.serve("runner", env={"TAILRACE_APP": "changed"})

    for watching, remedy in ((moved, "move"), (failed, "fail")):
        watching.wait_for("tailrace runs move", timeout=30)
        deployment.cli("runs", remedy, RUN_ID.search(watching.output())[0])

    assert (moved.wait(30), failed.wait(30)) == (0, 1)
    assert re.search(r"(?s)takeover.*wait.*moved.*The new way", moved.output())
    assert "failed_by_operator" in failed.output()
