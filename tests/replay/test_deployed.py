"""Export, `tailrace replay` and the gate, on runs that the services made."""

import asyncio
import importlib
import json
import sys

import pytest
from pydantic import BaseModel, Field

from tailrace import Agent, Client, Tool, second_opinions, tool
from tailrace.replay import check, replay
from tailrace.testing import ScriptedModel, call
from tailrace_cli.commands import replay as commands
from tailrace_cli.commands.export import export
from tailrace_cli.commands.shared import Common
from tailrace_schemas.conversation import Reply
from tests.replay.shop import Resolution, shop
from tests.support.servers import OPERATOR_TOKEN, TOKENS
from tests.support.waiting import eventually

PEER = [Reply("end", "Yes.", native={"thinking": "unguarded"})]


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
async def client(stack):
    async with Client(stack.url, TOKENS["acme"]) as client:
        yield client


@pytest.mark.settings(models={"peer": {"api": "scripted", "model": f"{__name__}:PEER"}})
async def test_an_export_has_the_children_and_the_session_and_no_reasoning(stack, client):
    def script(request):
        asked = type(request.messages[-1]).__name__ == "UserMessage"
        return call("ask_other_models", question="Well?") if asked else "They agree."

    agent = Agent("asker", model=ScriptedModel(script), tools=[second_opinions("peer")])
    await stack.up(agent)
    await client.run("asker", "The first turn.", session="chat")
    run = (await client.run("asker", "The second.", session="chat")).run_id

    recording = await client.export(run)

    assert (recording.run_id, len(recording.runs)) == (run, 2)
    assert b"The first turn." in recording.encode() and b"unguarded" not in recording.encode()
    assert (await stack.http("GET", f"/v1/runs/{run}/export", who="globex")).status == 404
    await stack.down()
    assert (await replay(recording, agent, settings=stack.settings)).identical


class Narrow(BaseModel):
    reply: str = Field(max_length=5)
    refunded: float


class Wider(Resolution):
    note: str = ""


class Ticket(BaseModel):
    text: str


def refund(order: str, amount: float) -> str: ...


@tool(effect="read")
def track() -> str: ...


async def open_and_finished(stack):
    """One run that has ended, and one that another tenant has in a model call for ever."""
    plain = shop().model

    async def script(request):
        if request.tenant == "globex":
            await asyncio.Event().wait()
        return plain.script(request)

    await stack.up(shop(model=ScriptedModel(script)))
    finished, held = await stack.submit("shop"), await stack.submit("shop", who="globex")

    async def listed(who, status):
        return (await stack.ok("GET", "/v1/runs", who=who, status=status))["runs"]

    await eventually(lambda: listed("acme", "completed"))
    await eventually(lambda: listed("globex", "running"))
    return finished, held


async def test_the_gate_catches_each_breaking_change_and_passes_a_harmless_one(stack, client):
    finished, held = await open_and_finished(stack)
    before, world = await stack.events(held, "globex"), []
    breaking = {
        "the tool refund is gone": shop(world, without=["refund"]),
        "the arguments of refund were renamed or narrowed": shop(
            world, without=["refund"], extra=[Tool(refund, effect="irreversible")]
        ),
        "the output type was changed or narrowed": shop(world, output=Narrow),
        "the model alias scripted is not usable": shop(world, model="smart"),
        "the agent shop is gone": Agent("other"),
    }
    async with Client(stack.url, TOKENS["globex"]) as other:
        for problem, agent in breaking.items():
            report = await check([client, other], agent)
            found = [(each.run_id, each.in_flight, each.problem) for each in report.blockers]
            assert found == [(held, True, problem), (finished, False, problem)]
            assert not report.passed and not report.divergences
        harmless = shop(world, instructions="Be kind.", extra=[track], output=Wider)
        passed = await check([client, other], harmless)
        stricter = await check([client, other], shop(world, rule=lambda: False))
        retyped = await check([client, other], shop(world, input=Ticket))
        elsewhere = await check([client, other], Agent("other"), pools=["billing"])
        unsampled = await check(client, Agent("other"), sample=0)

    assert (passed.passed, passed.in_flight, passed.finished) == (True, 1, 1)
    assert [each.changed for each in passed.changes] == ["instructions", "tools", "output type"]
    assert stricter.passed and [each.run_id for each in stricter.divergences] == [finished]
    assert [each.run_id for each in retyped.blockers] == [finished]  # The other has started.
    assert elsewhere.passed and unsampled.passed
    assert world == [] and await stack.events(held, "globex") == before


async def test_a_queued_task_whose_input_no_longer_fits_is_caught(stack, client):
    await stack.up(shop(), without=["runner"])
    await stack.submit("shop")

    async def blockers():
        return (await check(client, shop(input=Ticket))).blockers

    (found,) = await eventually(blockers)
    assert (found.status, found.in_flight) == ("queued", True)
    assert found.problem.startswith("its input no longer fits")
    assert (await check(client, shop(without=["refund"]))).passed  # It has frozen nothing yet.


async def test_the_commands_report_and_set_the_exit_code(stack, tmp_path, monkeypatch, capsys):
    finished, held = await open_and_finished(stack)
    monkeypatch.setenv("TAILRACE_URL", stack.url)
    monkeypatch.setenv("TAILRACE_TOKEN", OPERATOR_TOKEN)
    monkeypatch.setattr("sys.path", list(sys.path))

    async def run(command, source, *arguments, **options):
        module = f"project_{abs(hash(source))}"
        (tmp_path / f"{module}.py").write_text(f"from tests.replay.shop import shop\na = {source}")
        (tmp_path / "tailrace.toml").write_text(f'app = "{module}"')
        importlib.invalidate_caches()
        try:
            await command(*arguments, **options)
        except SystemExit as ended:
            return ended.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    await export(finished, output=tmp_path / "run.jsonl", common=Common(tenant="acme"))
    reworded, toolless = "shop(instructions='Be \\x1b[2Jkind.')", "shop(without=['refund'])"

    code, shown = await run(commands.replay, "shop()", "run.jsonl")
    assert code == 0 and "run.jsonl: identical." in shown
    code, shown = await run(commands.replay, reworded, "run.jsonl")
    assert code == 1 and "Recorded:   Be brief." in shown and "\x1b" not in shown
    code, shown = await run(commands.replay, reworded, "run.jsonl", common=Common(json=True))
    assert json.loads(shown)["files"]["run.jsonl"]["divergences"][0]["changed"] == "instructions"

    code, shown = await run(commands.check, reworded)
    assert code == 0 and "Was: Be brief." in shown and "1 run in flight and 1 finished" in shown
    assert (await run(commands.check, reworded, strict=True))[0] == 1
    code, shown = await run(commands.check, toolless)
    assert code == 1 and "2 runs of shop could not continue: the tool refund is gone" in shown
    assert f"{held}  globex  running" in shown
    monkeypatch.setenv("TAILRACE_TOKEN", TOKENS["acme"])
    code, shown = await run(commands.check, toolless, common=Common(json=True))
    assert (code, [each["run_id"] for each in json.loads(shown)["blockers"]]) == (1, [finished])
