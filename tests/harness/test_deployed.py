"""A coding agent on the whole stack."""

import asyncio

from tailrace import Client, Memory, Program, step
from tailrace.harness import CodingTask, coding_agent, turns
from tailrace_schemas.events import ROUTE_DECIDED
from tests.harness.project import Origin
from tests.memory import fake_embeddings
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import call
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

OTHERS_OFF = {name: {"enabled": False} for name in ("claude-code", "codex", "opencode")}


async def test_a_child_is_confirmed_once_and_outlives_its_runner(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "CHECKPOINT_SECONDS", 0.2)
    origin, coder = Origin(tmp_path, {"greeting.txt": "Hello.\n"}), coding_agent("coder")
    has_edited = asyncio.Event()

    def steps(task):
        return (yield from step(coder, task)).model_dump()

    async def script(conversation):
        if has_edited.is_set():  # The turn has begun again.
            return conversation.results[0] if conversation.turn else call("shell", command="cat *")
        if conversation.turn == 0:
            return call("edit", path="greeting.txt", old="Hello.", new="Hello, world.")
        has_edited.set()
        return await asyncio.Future()

    async with FakeOpenAI(script) as fake, Client(stack.url, TOKENS["acme"]) as client:
        tables = {
            "models": {"smart": fake.config()},
            "sandbox": origin.tables(),
            "harness": {"primary": "codex", "programs": OTHERS_OFF},
            "runner": {"drain": 0.1},
        }
        parent = Program("parent", steps, input=CodingTask, output=dict, tools=[coder])
        await stack.up(parent, coder, **tables)
        run = await stack.submit("parent", origin.task(branch="b").model_dump())

        async def pending():
            return (await stack.ok("GET", "/v1/approvals"))["approvals"]

        [approval] = await eventually(pending)
        assert "codex cannot do implementation (disabled)" in approval["why"]
        await client.approvals.approve(approval["id"])
        await has_edited.wait()
        await eventually(lambda: "b" in origin.branches(), interval=0.1)
        await eventually(lambda: "world" in origin.git("show", "b:greeting.txt"), interval=0.1)
        await stack.stop("runner")
        await stack.start("runner", **tables)
        outcome = (await stack.result(run))["output"]

    assert outcome["summary"].startswith("Hello, world.")
    assert (outcome["changed"], outcome["commit"]) == (True, origin.git("rev-parse", "b"))
    assert origin.branches() == ["b", "main"]
    [decided] = [e for e in await stack.events(approval["run_id"]) if e["type"] == ROUTE_DECIDED]
    assert decided["data"]["routing"]["reason"] == "operator_confirmation_required"


async def test_what_is_remembered_comes_before_the_task(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDDING_KEY", fake_embeddings.KEY)
    chat = coding_agent("chat", role="conversation", memory=Memory())
    async with FakeOpenAI(["Noted."]) as fake, fake_embeddings.FakeEmbeddings() as embedder:
        embeddings = {
            "api": "openai",
            "model": "fake-small",
            "base_url": embedder.base_url,
            "api_key_env": "EMBEDDING_KEY",
            "price": fake_embeddings.PRICE,
        }
        tables = {
            "models": {"smart": fake.config()},
            "sandbox": {"folder": str(tmp_path / "workspaces")},
            "harness": {"programs": OTHERS_OFF},
            "memory": {"embeddings": embeddings},
        }
        await stack.up(chat, **tables)
        await stack.start("memory", **tables)
        for prompt in ("I indent with tabs.", "How do I indent?"):
            result = await stack.result(await stack.submit("chat", {"prompt": prompt}, user="ada"))
            assert result["error"] is None

    heard = fake.requests[-1].conversation
    assert "I indent with tabs." in heard.prompt
    assert heard.prompt.endswith("\n\nHow do I indent?")
    assert "tabs" not in heard.instructions
