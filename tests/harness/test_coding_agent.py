"""Coding agents in the real sandbox, on real git. Small programs stand in for the CLIs."""

import asyncio
from pathlib import Path

import pytest
from pydantic import BaseModel
from rich.console import Console

from tailrace import Budget, BudgetExceeded, ConfigError, InvalidOutput, RunError
from tailrace.harness import CodingTask, coding_agent, turns
from tailrace.sandbox import open_workspace
from tailrace_cli.commands.trace import Trace
from tailrace_schemas.money import to_nanos
from tests.harness.project import Origin, Record, program
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import Delay, call
from tests.support.fake_responses import FakeResponses
from tests.support.waiting import eventually

RECORDED = Path(__file__).parent / "recorded"
EDIT = call("edit", path="greeting.txt", old="Hello.", new="Hello, world.")
WRITE = "open('greeting.txt', 'w').write('Hello, world.')"
UNCALLED = {
    alias: {
        "api": api,
        "model": "fake",
        "base_url": "http://127.0.0.1:9",
        "classes": ["smart"],
        "price": {"input": "1", "output": "1"},
    }
    for alias, api in (("claude", "anthropic"), ("gpt", "openai-responses"))
}
# It gives each of the client's requests its recorded answer, after the updates that came before.
PLAY_ACP = """
import json, sys
lines = iter(RECORDING.splitlines())
for request in map(json.loads, sys.stdin):
    for message in map(json.loads, lines):
        is_answer = "method" not in message
        print(json.dumps(message | {"id": request["id"]} if is_answer else message), flush=True)
        if is_answer:
            break
"""


class Verdict(BaseModel):
    approved: bool


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path, {"greeting.txt": "Hello.\n"})


def standing_in(origin, harness, script, **policy):
    programs = {harness: {"command": program(origin.folder, script)}}
    return origin.settings(UNCALLED, primary=harness, programs=programs, **policy)


def playing(name):
    recording = f"RECORDING = {(RECORDED / f'{name}.jsonl').read_text()!r}"
    return recording + (PLAY_ACP if name.startswith("opencode") else "\nprint(RECORDING)")


@pytest.mark.parametrize("provider", [FakeAnthropic, FakeResponses, FakeOpenAI])
async def test_the_native_loop_edits_a_file_and_is_charged_once(origin, provider):
    record = Record()
    async with provider([EDIT, "Done."]) as fake:
        settings = origin.settings({"smart": fake.config()})
        task = origin.task(branch="agent/greet")
        result = await coding_agent("coder").run(task, settings=settings, tracer=record)

    outcome = result.output
    assert (outcome.summary, outcome.branch, outcome.changed) == ("Done.", "agent/greet", True)
    assert origin.git("show", f"{outcome.commit}:greeting.txt") == "Hello, world."
    assert to_nanos(str(result.cost_usd)) == fake.bill.nanos
    assert fake.rejections == []
    [decision] = record.decisions
    assert (decision.routing.route, decision.branch) == (outcome.route, "agent/greet")
    trace, console = Trace(), Console(width=200, record=True, quiet=False)
    console.print(*filter(None, map(trace.add, record.events)))
    shown = console.export_text()
    assert "implementation · native · smart · workspace-write" in shown
    assert "codex (disabled)" in shown


async def test_a_budget_stops_a_turn_and_its_work_is_kept(origin):
    def for_ever(conversation):
        return call("shell", command=f"echo {conversation.turn} >> steps.txt; seq 4000")

    async with FakeOpenAI(for_ever) as fake:
        settings, budget = origin.settings({"smart": fake.config()}), Budget(usd="0.12")
        with pytest.raises(BudgetExceeded):
            await coding_agent("coder", budget=budget).run(
                origin.task(branch="b"), settings=settings
            )
    assert 0 < fake.bill.nanos <= to_nanos("0.12")
    assert len(origin.git("show", "b:steps.txt").split()) == fake.bill.calls


async def test_a_reviewer_reads_the_diff_and_answers_in_its_type(origin):
    reviewer = coding_agent("reviewer", role="review", answer=Verdict)
    await coding_agent("coder").run(
        origin.task(branch="b"),
        settings=standing_in(origin, "codex", f"{WRITE}\n{playing('codex')}"),
    )
    async with FakeOpenAI(
        [call("read", path="/home/agent/branch.diff"), {"approved": True}]
    ) as fake:
        settings = origin.settings({"smart": fake.config()})
        outcome = (await reviewer.run(origin.task(branch="b"), settings=settings)).output
        with pytest.raises(RunError, match="has no branch c"):
            await reviewer.run(origin.task(branch="c"), settings=settings)

    assert (outcome.answer, outcome.changed) == (Verdict(approved=True), False)
    assert outcome.commit == origin.git("rev-parse", "b")
    heard = fake.requests[-1].conversation
    assert "+Hello, world." in heard.results[0]
    assert "edit" not in heard.tools


@pytest.mark.parametrize("harness", ["claude-code", "codex", "opencode"])
async def test_recorded_output_is_understood(origin, harness):
    settings = standing_in(origin, harness, f"{WRITE}\n{playing(harness)}")
    outcome = (await coding_agent("coder").run(origin.task(), settings=settings)).output
    assert (outcome.summary, outcome.route.harness) == ("I greeted the world.", harness)
    assert origin.git("show", f"{outcome.branch}:greeting.txt") == "Hello, world."


@pytest.mark.parametrize("harness", ["claude-code", "codex", "opencode"])
async def test_a_recorded_failure_is_no_answer(origin, harness):
    settings = standing_in(origin, harness, playing(f"{harness}-refused"))
    with pytest.raises(RunError, match=f"{harness} .*Scripted failure"):
        await coding_agent("coder").run(CodingTask(prompt="Hi."), settings=settings)


@pytest.mark.parametrize("harness", ["codex", "opencode"])
async def test_a_harness_that_dies_fails_the_run_in_its_own_words(origin, harness):
    settings = standing_in(origin, harness, f"{WRITE}\nprint('[1]'); raise SystemExit('No disk.')")
    with pytest.raises(RunError, match=r"exited with status 1: No disk\."):
        await coding_agent("coder").run(origin.task(branch="b"), settings=settings)
    assert origin.git("show", "b:greeting.txt") == "Hello, world."


async def test_an_answer_that_does_not_fit_is_an_error(origin):
    reviewer = coding_agent("reviewer", role="review", answer=Verdict)
    with pytest.raises(InvalidOutput, match="answer of codex does not fit"):
        await reviewer.run(origin.task(), settings=standing_in(origin, "codex", playing("codex")))


@pytest.mark.parametrize(
    ("policy", "script", "complaint"),
    [
        ({"stall": 0.3}, "time.sleep(99)", "stalled"),
        (
            {"routes": {"implementation": {"timeout": 0.5}}},
            "while True: print('{}', flush=True); time.sleep(0.05)",
            "timeout of 0.5 s",
        ),
    ],
)
async def test_a_turn_has_limits_of_time(origin, policy, script, complaint):
    settings = standing_in(origin, "codex", f"import time\n{script}", **policy)
    with pytest.raises(RunError, match=complaint) as failed:
        await coding_agent("coder").run(CodingTask(prompt="Hi."), settings=settings)
    assert failed.value.code == "deadline_exceeded"


async def test_a_slow_model_is_no_stall(origin):
    async with FakeOpenAI([Delay(2, "Short.")]) as fake:
        settings = origin.settings({"smart": fake.config()}, stall=1.5)
        agent = coding_agent("digest", role="memory", profile="memory_summarization")
        outcome = (await agent.run(CodingTask(prompt="Sum up."), settings=settings)).output
    assert (outcome.summary, outcome.commit) == ("Short.", None)
    assert fake.requests[0].conversation.tools == []


async def test_work_is_pushed_while_the_harness_runs(origin, monkeypatch):
    monkeypatch.setattr(turns, "CHECKPOINT_SECONDS", 0.2)
    settings = standing_in(origin, "codex", f"import time\n{WRITE}\ntime.sleep(99)")
    running = asyncio.create_task(coding_agent("c").run(origin.task(branch="b"), settings=settings))
    await eventually(lambda: "b" in origin.branches(), interval=0.1)
    assert not running.done()
    running.cancel()
    await asyncio.wait([running])


@pytest.mark.parametrize("approved", [True, False])
async def test_a_writer_changes_harness_only_with_an_approval(origin, approved):
    asked = []

    def approve(approval):
        asked.append((approval.why, len(fake.requests)))
        return approved

    async with FakeOpenAI(["Done."]) as fake:
        programs = {"codex": {"command": ["no-such-program"]}}
        settings = origin.settings({"smart": fake.config()}, primary="codex", programs=programs)
        running = coding_agent("coder").run(origin.task(), settings=settings, approve=approve)
        if approved:
            outcome = (await running).output
            assert (outcome.route.harness, outcome.branch, outcome.changed) == (
                "native",
                None,
                False,
            )
        else:
            with pytest.raises(RunError, match="change_harness: Denied by a person"):
                await running
    [(why, calls_by_then)] = asked
    assert "codex cannot do implementation (missing)" in why
    assert (calls_by_then, len(fake.requests)) == (0, int(approved))


async def test_a_route_that_goes_stale_is_made_and_confirmed_again(origin):
    command, record, asked = program(origin.folder, playing("codex")), Record(), []
    path = origin.folder / command[0]
    path.chmod(0o644)

    def approve(approval):
        path.chmod(0o755)
        asked.append(approval.arguments["harness"])
        return True

    settings = origin.settings(UNCALLED, primary="codex", programs={"codex": {"command": command}})
    coder = coding_agent("coder")
    coder.authorize(lambda: True)
    result = await coder.run(origin.task(), settings=settings, approve=approve, tracer=record)
    assert asked == [each.routing.route.harness for each in record.decisions] == ["native", "codex"]
    assert result.output.route.harness == "codex"


async def test_with_no_harness_a_review_fails_and_memory_is_skipped(origin, caplog):
    settings, record = origin.settings({}), Record()
    with pytest.raises(RunError, match=r"native cannot do pr_review \(unconfigured\)"):
        await coding_agent("r", role="review").run(origin.task(), settings=settings, tracer=record)
    assert [each.routing.action for each in record.decisions] == ["fail"]

    skipped = await coding_agent("m", role="memory").run(CodingTask(prompt="A."), settings=settings)
    assert skipped.output.route is None
    assert "skipped its task. native cannot do fact_extraction" in caplog.text


async def test_an_outsiders_task_needs_the_agents_rule(origin):
    coder, settings = coding_agent("coder"), standing_in(origin, "codex", playing("codex"))
    with pytest.raises(RunError, match="needs a person's approval"):
        await coder.run(origin.task(branch="agent/a"), settings=settings, untrusted=True)

    coder.authorize(lambda task: task.branch.startswith("agent/"))
    with pytest.raises(RunError, match="not authorized"):
        await coder.run(origin.task(branch="release"), settings=settings, untrusted=True)
    result = await coder.run(origin.task(branch="agent/a"), settings=settings, untrusted=True)
    assert result.output.summary == "I greeted the world."


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"repository": "/elsewhere/shop.git"}, "forbidden"),
        ({"repository": "--upload-pack=x"}, "invalid_input"),
        ({"branch": "--force"}, "invalid_input"),
        ({"branch": "main"}, "invalid_input"),
    ],
)
async def test_a_task_cannot_name_just_anything(origin, fields, code):
    coder = coding_agent("coder", repositories=[f"{origin.path.parent}/"])
    with pytest.raises(Exception, match=r"repositor|branch") as failed:
        await coder.run(origin.task().model_copy(update=fields), settings=origin.settings(UNCALLED))
    assert failed.value.code == code


def test_a_token_is_only_for_listed_repositories():
    with pytest.raises(ConfigError, match="secret needs repositories"):
        coding_agent("coder", secret="github")


async def test_git_is_given_the_token_of_the_task(origin, monkeypatch):
    tokens = []

    def opening(settings, repository, **options):
        tokens.append(repository.token)
        return open_workspace(settings, repository, **options)

    monkeypatch.setattr(turns, "open_workspace", opening)
    coder = coding_agent(
        "coder", repositories=[str(origin.path)], secret=lambda ctx, task: f"for-{task.branch}"
    )
    await coder.run(
        origin.task(branch="b"), settings=standing_in(origin, "codex", playing("codex"))
    )
    assert [await token() for token in tokens] == ["for-b"]


async def test_every_harness_is_told_the_same(origin):
    policy = {"preferences": "Use tabs.", "rules": "Add tests.", "projects": {"shop": "Only web/."}}
    coder, task = coding_agent("coder", instructions="Be brief."), CodingTask(prompt="Greet.")
    echoes = {
        "claude-code": """
said = open('/home/agent/instructions.md').read() + '\\n\\n' + sys.stdin.read()
print(json.dumps({'type': 'result', 'subtype': 'success', 'is_error': False, 'result': said}))""",
        "codex": """
said = tomllib.load(open('/home/agent/.codex/config.toml', 'rb'))['developer_instructions']
item = {'type': 'agent_message', 'text': said + '\\n\\n' + sys.stdin.read()}
print(json.dumps({'type': 'item.completed', 'item': item}))
print(json.dumps({'type': 'turn.completed'}))""",
        "opencode": """
def say(**message): print(json.dumps({'jsonrpc': '2.0', **message}), flush=True)
for asked in map(json.loads, sys.stdin):
    for block in asked['params'].get('prompt', ()):
        update = {'sessionUpdate': 'agent_message_chunk', 'content': block}
        say(method='session/update', params={'sessionId': 's', 'update': update})
    every_answer = {'protocolVersion': 1, 'sessionId': 's', 'stopReason': 'end_turn'}
    say(id=asked['id'], result=every_answer)""",
    }
    async with FakeOpenAI(lambda heard: f"{heard.instructions}\n\n{heard.prompt}") as fake:
        everywhere = [
            origin.settings({"smart": fake.config()}, **policy),
            *(
                standing_in(origin, name, f"import json, sys, tomllib{script}", **policy)
                for name, script in echoes.items()
            ),
        ]
        results = [await coder.run(task, settings=each, project="shop") for each in everywhere]

    [told] = {each.output.summary for each in results}
    assert all(part in told for part in ("Be brief.", "Use tabs.", "Add tests.", "Only web/."))
    assert told.endswith("Greet.")
