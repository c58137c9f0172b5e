"""An agent's and a project's memory, where one user's words could become another's."""

import asyncpg
import pytest

from tailrace import Client
from tailrace.memory import Fact
from tests.erasure.searching import ADA, MARK, in_files, in_nats, in_postgres, overwritten
from tests.memory.test_agents import Profile, agent, order, texts
from tests.support.servers import TOKENS


@pytest.fixture
async def acme(stack):
    async with Client(stack.url, TOKENS["acme"], retry_for=0) as client:
        yield client


@pytest.mark.parametrize("scope", ["agent", "project"])
async def test_no_word_of_an_erased_user_stays_with_another_who_loses_nothing(
    stack, acme, nats_server, postgres_url, scope
):
    await stack.up(agent("team", scope=scope, profile=Profile))
    await stack.start("memory")
    common = acme.memory(**{scope: "team"})
    await common.remember(Fact("We ship on Fridays.", "we", "ship on", "Fridays"), trusted=True)
    await common.set_profile({"city": "Oslo", "diet": "fish"}, trusted=True)
    await common.set_working("pinned", "Welcome.", trusted=True)

    async def run(user, task):
        """Its model repeats all that it is told, to the answer, the episode and the session."""
        session = {"session": "chat"} if task.startswith("[") else {}
        return await acme.run("team", task, user=user, project="team", **session)

    await run("bob", order("remember", text="Bob packs the boxes."))
    contradiction = {"subject": "we", "predicate": "ship on", "object": MARK}
    await run(ADA, order("remember", text=f"We ship on {MARK}.", **contradiction))
    await run(ADA, order("update_profile", fields={"city": MARK}))
    await run(ADA, order("pin", note=MARK))
    told = (await run(ADA, "When do we ship?")).output
    assert f'"city": "{MARK}"' in told and f'"pinned": "{MARK}"' in told
    assert f"We ship on {MARK}." in told and '"diet": "fish"' in told and "Fridays" in told
    others = [
        await run(user, task)
        for user in ("bob", None)
        for task in ("When do we ship?", order("recall", query="ship"))
    ]

    async def what_the_others_have():
        parts = common, acme.memory(user="bob", **{scope: "team"})
        held = [(await texts(each), await each.profile(), await each.working()) for each in parts]
        return held, [await stack.events(each.run_id) for each in others]

    before = await what_the_others_have()
    await acme.erase_user(ADA)

    assert await in_nats(nats_server) | await in_postgres(postgres_url) == set()
    assert overwritten(in_files(nats_server)) == set()
    assert await what_the_others_have() == before
    told = (await run("bob", "When do we ship?")).output
    assert all(each in told for each in ("Fridays", "Oslo", "Welcome.", "Bob packs"))
    assert "Fridays" in (await run("bob", order("recall", query="ship"))).output


async def test_what_was_shared_across_users_is_recalled_no_more(stack, acme, postgres_url):
    await stack.up(agent("team", scope="agent", across_users=True))
    await stack.start("memory")
    await acme.run("team", order("remember", text=f"We ship on {MARK}."), user=ADA)
    await acme.run("team", order("remember", text="Bob packs the boxes."), user="bob")
    assert await in_postgres(postgres_url)

    await acme.erase_user(ADA)

    db = await asyncpg.connect(postgres_url)
    planned = "SELECT reltuples FROM pg_class WHERE oid = 'memory.memories'::regclass"
    assert await db.fetchval(planned) == 2  # Bob's fact and episode: the table was analysed.
    await db.close()
    told = (await acme.run("team", "When do we ship?", user="cy")).output
    assert "Bob packs" in told and await in_postgres(postgres_url) == set()
