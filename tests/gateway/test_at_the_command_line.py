"""Sessions, second opinions and prompts, at the command line."""

import asyncio
import json
import re

import pytest

from tailrace import Agent, tool
from tests.support.deployment import Deployment
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import Answer, HttpError, call
from tests.support.servers import TOKENS

RUN_ID = re.compile(r"run_[0-9a-f]{32}")


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


@pytest.fixture
def project(tmp_path):
    return Deployment(tmp_path / "project")


@pytest.fixture
def cli(stack, project):
    env = {"TAILRACE_URL": stack.url, "TAILRACE_TOKEN": TOKENS["acme"]}

    async def run(*arguments, more_env=None, **options):
        return await asyncio.to_thread(
            project.cli, *arguments, env=env | (more_env or {}), **options
        )

    return run


async def test_a_prompt_is_what_was_sent_across_a_summary_and_a_fallback(stack, project, cli):
    sent = []

    @tool(effect="read")
    def read() -> str:
        """Read on."""
        return "Ünï wörds. " * 130

    def script(conversation):
        if not conversation.tools:
            return "They read some pages."
        sent.append("turn")
        return (
            Answer(calls=[call("read")], thinking="Hm.")
            if len(sent) < 9
            else HttpError(400, quota=True)
        )

    async with FakeAnthropic(script) as first, FakeOpenAI(lambda _: "Done.") as second:
        small = {"capabilities": {"context_window": 4000}, "max_output_tokens": 256}
        models = {"smart": first.config(fallback=["spare"], **small), "spare": second.config()}
        await stack.up(Agent("reader", instructions="Read.", tools=[read]), models=models)
        run = await stack.submit("reader")
        assert (await stack.result(run))["output"] == "Done."
    project.write(f"models = {toml(models)}")
    events = await stack.events(run)
    asked = [e["data"] for e in events if e["type"] == "tailrace.model.requested.v1"]
    recorded = [request.raw.decode() for request in first.requests + second.requests]
    assert len(asked) == len(recorded)

    summary = next(place for place, each in enumerate(asked) if "aside" in each)
    for place in (summary - 1, summary, summary + 1, len(asked) - 2, len(asked) - 1):
        step = asked[place]["step"]
        number = [each["step"] for each in asked[: place + 1]].count(step)
        which = ["--request", str(number)] if place < len(asked) - 1 else []
        shown = await cli("runs", "prompt", run, "--step", str(step), *which)
        assert shown.stdout == recorded[place] and "warning" not in shown.stderr

    trace = (await cli("runs", "show", run)).stdout
    assert re.search(r"(?s)history +\d+ messages summarised.*fallback +to spare", trace)
    missing = await cli("runs", "prompt", run, "--step", "99", check=False)
    assert "no request at step 99" in missing.stderr

    project.write(f"models = {toml({'smart': first.config(model='newer')})}")
    changed = await cli("runs", "prompt", run, "--step", "1")
    assert "differs from what was sent" in changed.stderr
    neutral = await cli("runs", "prompt", run, "--step", str(step))
    assert "no provider's format" in neutral.stderr
    assert json.loads(neutral.stdout)["instructions"] == "Read."


async def test_a_session_with_a_second_opinion_in_a_terminal(stack, cli):
    async with FakeOpenAI(["Hello.", "Yes."]) as own, FakeOpenAI(["", "No.\x1b[2J"]) as other:
        await stack.up(Agent("chat"), models={"smart": own.config(), "kimi": other.config()})
        where = ["--session", "a/b", "--user", "ann"]
        await cli("run", "chat", "Hi.", *where)
        terminal = {"TTY_COMPATIBLE": "1", "NO_COLOR": "1", "COLUMNS": "200"}
        shown = await cli("run", "chat", "Well?", "--ask", "kimi", *where, more_env=terminal)

    assert [request.streamed for request in own.requests] == [False, True]
    expected = r"(?s)2 messages so far.*chat · kimi.*completed.*Yes\..*Opinion of kimi.*No\.\\x1b"
    assert re.search(expected, shown.stdout)
    assert "a/b" in (await cli("sessions", "list")).stdout
    said = (await cli("sessions", "show", "a/b", "--user", "ann")).stdout
    assert RUN_ID.sub("", said).split() == [
        *("user", "Hi.", "assistant", "Hello."),
        *("user", "Well?", "assistant", "Yes."),
    ]
    assert "(child)" not in (await cli("runs", "list")).stdout
    assert "chat (child)" in (await cli("runs", "list", "--children")).stdout
