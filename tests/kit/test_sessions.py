"""Runs with one `session` continue one conversation."""

import asyncio

import pytest

from tailrace import Agent, GuardBlocked, library_sessions, tool
from tailrace.config import Settings
from tailrace.models.scripted import ScriptedModel
from tests.kit.probe import for_ever, settings_with
from tests.support.fake_provider import Answer, call


async def recite(request):
    await asyncio.sleep(0)
    return " ".join(message.text for message in request.messages[::2])


RECITER = Agent("a", model=ScriptedModel(recite))


async def test_messages_sent_at_once_are_answered_in_order(tenant):
    runs = (RECITER.run(word, tenant=tenant, session="s") for word in "abc")
    assert [result.output for result in await asyncio.gather(*runs)] == ["a", "a b", "a b c"]


async def test_a_session_belongs_to_its_tenant_and_user(tenant):
    ours = {"tenant": tenant, "user": "ada", "session": "s"}
    await RECITER.run("private", **ours)
    others = {"tenant": f"{tenant}2"}, {"user": "bob"}, {"user": None}, {"session": "t"}
    for other in [*others, {"session": None}]:
        assert (await RECITER.run("hi", **ours | other)).output == "hi"
    assert (await RECITER.run("hi", **ours)).output == "private hi"


async def test_the_session_used_longest_ago_is_forgotten_first(tenant, monkeypatch):
    monkeypatch.setattr(library_sessions, "MAX_SESSIONS", 2)
    monkeypatch.setattr(library_sessions, "_conversations", library_sessions.OrderedDict())
    outputs = [(await RECITER.run(name, tenant=tenant, session=name)).output for name in "abacab"]
    assert outputs[-2:] == ["a a a", "b"]


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_after_a_cancel_during_a_tool_the_history_is_accepted(provider, tenant, effect):
    started = asyncio.Event()

    @tool(effect=effect)
    async def slow():
        started.set()
        await for_ever()

    calls = [call("quick"), call("slow"), call("quick")]
    agent = Agent("a", tools=[tool(lambda: "quick", name="quick"), slow])
    async with provider([Answer("On it.", calls, thinking="Hm."), "Stopped."]) as fake:
        settings = Settings(models={"smart": fake.config()})
        options = {"tenant": tenant, "session": "s", "settings": settings}
        running = asyncio.create_task(agent.run("Do it.", **options))
        await started.wait()
        running.cancel()
        await asyncio.wait([running])
        assert (await agent.run("Never mind.", **options)).output == "Stopped."
    done, cut, unmade = fake.requests[-1].conversation.results
    assert (done, fake.rejections) == ("quick", [])
    assert ("is not known" in cut) == (effect == "write") and "was not made" in unmade


async def test_a_blocked_answer_and_a_changed_prompt_leave_a_history_that_is_accepted(
    provider, tenant
):
    turns = [Answer("Hello.", thinking="Hm."), "forbidden", "Still here."]
    rule = {"name": "r", "guard": "content", "action": "block", "terms": ["forbidden"]}
    async with provider(lambda _: turns.pop(0)) as fake:
        settings = Settings(models={"smart": fake.config()}, guards=settings_with(rule).guards)
        options = {"tenant": tenant, "session": "s", "settings": settings}
        await Agent("a").run("One.", **options)
        with pytest.raises(GuardBlocked):
            await Agent("a").run("Two.", **options)
        await Agent("a", instructions="New.").run("Three.", **options)
    assert fake.rejections == []
    assert "Hello." in str(fake.requests[-1].body) and "forbidden" not in str(
        fake.requests[-1].body
    )
