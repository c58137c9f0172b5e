"""Agents with memory, and memory over HTTP, on the whole stack."""

import asyncio
import json
import re
from decimal import Decimal

import pytest
from pydantic import BaseModel

from tailrace import AccessDenied, Agent, Client, Memory, RequestError, RunError, ToolContext, tool
from tailrace.errors import Unavailable
from tailrace.memory import Document, Episode, Fact, Term, memory_remote
from tailrace.memory.memory_remote import RemoteMemories
from tailrace.models.scripted import ScriptedModel, call
from tailrace_gateway.extractions import begin_extraction
from tailrace_schemas.conversation import ToolResult
from tailrace_schemas.remembering_calls import Erase
from tests.memory.fake_embeddings import KEY, PRICE
from tests.memory.remembering import day
from tests.support.servers import TOKENS
from tests.support.waiting import eventually, impatient


class Profile(BaseModel):
    city: str
    diet: str = "any"


@tool(effect="read", trusted=True)
async def pin(ctx: ToolContext[None], note: str) -> str:
    await ctx.memory.set_working("pinned", note)
    return "Pinned."


def obedient(request):
    """Makes the call that its task spells out in JSON, and otherwise says what it was told."""
    last = request.messages[-1]
    if request.output_schema:
        city = re.search(r"moved to (\w+)", last.text)[1]
        fact = {"subject": "user", "predicate": "lives in", "object": city}
        return {"facts": [{"text": f"Lives in {city}.", **fact}], "profile": {"city": city}}
    if isinstance(last, ToolResult):
        return last.content
    if last.text.startswith("["):
        name, arguments = json.loads(last.text)
        return call(name, **arguments)
    return request.messages[0].text


def agent(name="a", script=obedient, **memory):
    return Agent(name, model=ScriptedModel(script), tools=[pin], memory=Memory(**memory))


def order(name, **arguments):
    return json.dumps([name, arguments])


@pytest.fixture
async def up(stack):
    async with Client(stack.url, TOKENS["acme"], retry_for=0) as client:

        async def up(*agents):
            await stack.up(*agents or [agent()])
            await stack.start("memory")
            return client

        yield up


async def texts(memory):
    return sorted([each.text async for each in memory.all()])


async def test_all_kinds_reach_the_model_once_and_are_on_the_record(stack, up):
    client = await up(agent(profile=Profile, collections=["docs"]), agent("b", collections=["no"]))
    ann = client.memory(user="ann")
    await client.collection("docs").add([Document("care", "A car needs oil.")])
    await client.vocabulary.define(Term("vehicle", "What we service.", ("automobile",)))
    await ann.set_profile(Profile(city="Oslo"))
    await client.memory(user="bob").remember("Bob's car is blue.")
    await client.run("a", order("remember", text="Her car is red. Mail a@example.com"), user="ann")
    await client.run("a", order("pin", note="Wants a quote."), user="ann")

    result = await client.run("a", "About my automobile", user="ann")

    told = ["Oslo", "Wants a quote", "What we service", "[care#0-16]", "Her car is red", "Pinned."]
    assert [each for each in told if each not in result.output] == []
    assert "blue" not in result.output and "a@example.com" not in result.output
    await ann.clear()
    prompt = await stack.http("GET", f"/v1/runs/{result.run_id}/prompt", step=1)
    assert b"Her car is red" in prompt.body
    with pytest.raises(RunError, match="no collection named 'no'"):
        await client.run("b", "Hi.")


@pytest.mark.parametrize("across_users", [False, True])
async def test_an_agent_that_clears_its_users_memory_touches_no_one_elses(stack, up, across_users):
    shared = agent("shared", scope="project", across_users=across_users)
    shared.memory.forget.authorize(lambda: True)
    client = await up(agent(), shared)
    async with Client(stack.url, TOKENS["globex"]) as other:
        others = [client.memory(**{kind: "ann"}) for kind in ("agent", "project")]
        others += [client.memory(user="bob"), other.memory(user="ann")]
        ann, ids = client.memory(user="ann"), []
        for memory in (*others, ann):
            ids += (await memory.remember("Kept.", trusted=True)).ids
            await memory.set_profile({"city": "Oslo"}, trusted=True)
            await memory.set_working("key", 1, trusted=True)
        for user in ("ann", "bob"):
            await client.run("shared", order("remember", text=user), user=user, project="p")

        for aim in ({"ids": ids[:-1]}, {"everything": True, "user": "bob"}, {"everything": True}):
            assert await texts(ann)
            await client.run("a", order("forget", **aim), user="ann")
        await client.run("shared", order("forget", everything=True), user="ann", project="p")

        assert (await texts(ann), await ann.profile(), await ann.working()) == ([], {}, {})
        for memory in others:
            held = await texts(memory), await memory.profile(), await memory.working()
            assert held == (["Kept."], {"city": "Oslo"}, {"key": 1})
    assert await texts(client.memory(project="p", user="ann")) == []
    left = await texts(client.memory(project="p", user="bob" if not across_users else None))
    assert left[0] == "bob" and "ann" not in str(left)


async def test_facts_are_extracted_once_by_a_run_of_their_own(stack, up, provider, monkeypatch):
    failures = [False]

    async def unreliable(journal, result):
        """The first time it is begun, the leader does not learn that it was."""
        return await begin_extraction(journal, result) and (not failures or failures.pop())

    monkeypatch.setattr("tailrace_gateway.results.begin_extraction", unreliable)
    client = await up(agent(profile=Profile, extract=True))
    results = await stack.subscribed("tailrace.results.>")
    runs = []
    for city in ("Paris", "Berlin"):
        runs.append(await stack.result(await stack.submit("a", f"I moved to {city}.", user="ann")))
        await eventually(lambda: stack.ok("GET", f"/v1/runs/{runs[-1]['extraction']}"))
        runs.append(await stack.result(runs[-1]["extraction"]))

    ann = client.memory(user="ann")
    [fact] = await ann.recall(kind="fact")
    assert (fact.text, fact.provenance.run) == ("Lives in Berlin.", runs[2]["run_id"])
    assert await ann.profile(Profile) == Profile(city="Berlin")
    assert len(await texts(ann)) == 4 and Decimal(runs[1]["cost_usd"]) > 0

    async def all_is_charged():
        usage = await stack.ok("GET", "/v1/usage")
        embeddings = Decimal(provider.nanos) / 10**9
        events = [event for run in runs for event in await stack.events(run["run_id"])]
        counted = sum(Decimal(e["data"]["usd"]) for e in events if "embedding" in e["type"])
        costs = sum(Decimal(run["cost_usd"]) for run in runs)
        assert Decimal(usage["spent_usd"]) - embeddings == costs - counted
        return True

    await eventually(all_is_charged)
    delivered = [json.loads((await results.next_msg()).data) for _ in range(results.pending_msgs)]
    assert {each["data"]["run_id"] for each in delivered} == {r["run_id"] for r in runs[::2]}


async def test_a_run_waits_for_memory_and_an_erasure_outlasts_it(stack, up, bus):
    asked, go_on = asyncio.Event(), asyncio.Event()

    async def slow(request):
        asked.set()
        await go_on.wait()
        return obedient(request)

    client = await up(agent(script=slow, extract=True))
    await client.memory(user="ann").remember("Likes tea.")
    await stack.stop("memory")
    with impatient(*memory_remote.METHODS):
        run = await stack.submit("a", "I moved to Rome.", user="ann")
        with pytest.raises(Unavailable):
            await RemoteMemories(bus, patience=0.3).erase(Erase("acme", "ann"))
        assert not asked.is_set()
        await stack.start("memory")
    await asked.wait()
    await RemoteMemories(bus).erase(Erase("acme", "ann"))
    go_on.set()

    result = await stack.result(run)
    assert "Likes tea" in result["output"]
    await eventually(lambda: stack.ok("GET", f"/v1/runs/{result['extraction']}"))
    assert (await stack.result(result["extraction"]))["error"]["code"] == "conflict"
    assert await texts(client.memory(user="ann")) == []


async def test_library_mode_takes_the_port(up, bus):
    await up()
    options = {"tenant": "acme", "user": "ann", "memory": RemoteMemories(bus)}
    await agent(profile=Profile, extract=True).run("I moved to Lima.", **options)
    assert "Lives in Lima." in (await agent().run("Where?", **options)).output


async def test_the_api_holds_a_users_token_to_that_user(stack, up):
    client = await up()
    [bobs] = (await client.memory(user="bob").remember("Bob's.")).ids
    token = (await stack.ok("POST", "/v1/tokens", {"user": "ann"}))["token"]
    async with Client(stack.url, token) as ann:
        own = ann.memory()
        moved = Fact("In Oslo.", "Ann", "lives in", "Oslo", valid_from=day(2020))
        await own.remember(moved, Episode("Called.", day(2021)), source="form")
        await own.set_working("a/b c?", [1])
        assert await own.working() == {"a/b c?": [1]}
        assert [m.text for m in await own.recall(as_of=day(2020, 6))] == ["In Oslo."]
        assert (await own.walk("oslo")).relations[0].subject == "Ann"
        assert await own.forget(bobs) == 0
        for whose in ({"user": "bob"}, {"agent": "a"}, {"project": "p"}):
            for act in (ann.memory(**whose).recall, ann.memory(**whose).clear):
                with pytest.raises(AccessDenied):
                    await act()
        with pytest.raises(AccessDenied):
            await ann.vocabulary.define(Term("x"))
        assert await own.clear() == 3
    assert await texts(client.memory(user="bob")) == ["Bob's."]
    assert await client.collections() == []

    for whose in ({}, {"agent": "a", "project": "p"}):
        with pytest.raises(RequestError, match="exactly one"):
            await client.memory(**whose).recall()
    for wrong in (
        {"text": " "},
        {"text": "x", "subject": "alone"},
        {"text": "x", "valid_from": "2024-01-01T00:00:00"},
        {"text": "x", "valid_from": "0001-01-01T00:00:00+01:00"},
    ):
        body = {"memories": [{"kind": "fact", **wrong}]}
        assert (await stack.http("POST", "/v1/memory", body, user="ann")).status == 400


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_the_commands(deployment, provider):
    deployment.write(
        'app = "tests.client.agents"\n[tenants.acme]\n[memory.embeddings]\napi = "openai"\n'
        f'model = "fake-small"\nprice = "{PRICE}"\nbase_url = "{provider.base_url}"\n'
        'api_key_env = "EMBEDDING_KEY"\n'
    ).dev(env={"EMBEDDING_KEY": KEY})

    async def said(*words):
        whose = ["--user", "ann"] if words[0] == "memory" else []
        return (await asyncio.to_thread(deployment.cli, *words, *whose)).stdout

    lives = "--relation", "Ann", "lives in"
    await said("memory", "add", "In Paris.", *lives, "Paris", "--at", "2020-01-01")
    assert "supersedes" in await said("memory", "add", "In [b]Oslo\x1b.", *lives, "Oslo")
    assert "In Paris." in await said("memory", "recall", "where", "--as-of", "2021-01-01")
    assert "[b]Oslo\\x1b." in await said("memory", "list")
    assert "Oslo" in await said("memory", "walk", "ann")
    assert "vegan" in await said("memory", "profile", '{"diet": "vegan"}')
    assert json.loads(await said("memory", "working", "cart", "[1]", "--json")) == {"cart": [1]}
    assert await said("memory", "clear") == "Removed 4 items.\n"
    await said("vocabulary", "set", "vehicle", "What we service.", "car")
    assert "What we service." in await said("vocabulary", "lookup", "two cars")
    await said("vocabulary", "remove", "vehicle")
    assert await said("vocabulary", "list") == "No terms.\n"
