"""Runs with one `session` continue one conversation."""

import asyncio

import pytest

from tailrace import Agent, GuardBlocked, Image, ModelError, Phrases, library_sessions, tool
from tailrace.config import Settings
from tailrace.models import scripted
from tailrace.models.scripted import ScriptedModel
from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode
from tests.kit.probe import Probe, for_ever, is_paired, is_summary, settings_with, windowed
from tests.models.samples import picture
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


BROKEN = Image(media_type="image/png", data=b"<html>404</html>")
FILTERED = CallFailed("Filtered.", code=ErrorCode.MODEL_REFUSED, maybe_billed=False)


@pytest.mark.parametrize("source", ["prompt", "result"])
async def test_what_a_provider_refused_is_not_sent_again(tenant, source):
    def filtering(request):
        assert is_paired(request.messages)
        if "BAD" in str(request.messages):
            return FILTERED
        if getattr(request.messages[-1], "text", "") == "Fetch.":
            return scripted.call("fetch")
        return request.messages[0].text

    agent = Agent("a", model=ScriptedModel(filtering), tools=[tool(lambda: "BAD", name="fetch")])
    await agent.run("First.", tenant=tenant, session="s")
    with pytest.raises(ModelError, match="Filtered"):
        await agent.run("BAD" if source == "prompt" else "Fetch.", tenant=tenant, session="s")
    assert (await agent.run("Sorry.", tenant=tenant, session="s")).output == "First."


async def test_a_summary_outlives_the_refusal_of_the_message_after_it(tenant):
    def filtering(request):
        if is_summary(request):
            return "The gist."
        return FILTERED if "BAD" in request.messages[-1].text else request.messages[0].text[:99]

    agent = Agent("a", model=windowed(filtering, 2000))
    await agent.run("word " * 900, tenant=tenant, session="s")
    with pytest.raises(ModelError, match="Filtered"):
        await agent.run("BAD " * 600, tenant=tenant, session="s")
    assert "The gist." in (await agent.run("Sorry.", tenant=tenant, session="s")).output


async def test_an_image_breaks_no_later_turn_whether_damaged_or_beyond_the_model(provider, tenant):
    async with provider(lambda _: "ok") as fake:
        models = {
            name: fake.config(capabilities={"vision": name == "smart"})
            for name in ("smart", "blind")
        }
        options = {"tenant": tenant, "session": "s", "settings": Settings(models=models)}
        with pytest.raises(ModelError, match="not a sound PNG"):
            await Agent("a", input=Image).run(BROKEN, **options)
        await Agent("a", input=Image).run(Image(media_type="image/png", data=picture()), **options)
        await Agent("a", model="blind").run("And now?", **options)
    seen, unseen = fake.requests
    assert (len(seen.conversation.media), len(unseen.conversation.media)) == (1, 0)
    assert "which this model cannot read" in str(unseen.body)


@pytest.mark.parametrize(("effect", "outcome"), [("read", "failed"), ("write", "ok")])
async def test_a_tools_damaged_image_does_not_fail_the_run(provider, effect, outcome):
    agent, journal = Agent("a", tools=[tool(lambda: BROKEN, name="shot", effect=effect)]), Probe()
    async with provider([call("shot"), "Done."]) as fake:
        settings = Settings(models={"smart": fake.config(capabilities={"vision": True})})
        await agent.run("Go.", settings=settings, tracer=journal)
    assert journal.outcomes == [outcome]
    assert Phrases().unusable in fake.requests[-1].conversation.results[0]
