"""Qdrant, Redis and pgvector's tables are in no backup, and may outlive what is restored."""

from contextlib import asynccontextmanager
from functools import partial

import asyncpg
import pytest
from qdrant_client import AsyncQdrantClient
from redis.asyncio import Redis

from tailrace import Client
from tailrace_cli.backup.saving import back_up
from tests.backup.kit import empty_stack, restore, resume
from tests.memory.conftest import pgvector_server  # noqa: F401
from tests.memory.qdrant_stand_in import qdrant_stand_in
from tests.memory.test_memories import start_redis
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

KEY = "qdrant-key"


@pytest.fixture
async def outside(tmp_path):
    """The `memory` settings for both servers, and a function that lists all that they hold."""
    process, redis_url = start_redis(tmp_path)
    try:
        async with qdrant_stand_in(KEY) as url, Redis.from_url(redis_url) as redis:
            qdrant = AsyncQdrantClient(url, api_key=KEY, check_compatibility=False)

            async def held():
                names = [each.name for each in (await qdrant.get_collections()).collections]
                points = {(name, p) for name in names for p in await owners(qdrant, name)}
                return points | {(key.decode(), None) for key in await redis.keys()}

            yield {"qdrant_url": url, "qdrant_api_key": KEY, "redis_url": redis_url}, held
            await qdrant.close()
    finally:
        process.kill()


async def owners(qdrant, name):
    return {point.payload["user"] for point in (await qdrant.scroll(name, limit=100))[0]}


@asynccontextmanager
async def serving(stack, **memory):
    await stack.up(without=["runner"])
    await stack.start("memory", memory=memory)
    await resume(stack)
    async with Client(stack.url, TOKENS["acme"]) as client:
        yield client
    await stack.down()


async def note(client, user, text):
    await client.memory(user=user).remember(text)
    await client.memory(user=user).set_working("last", text)
    assert text in str(await client.memory(user=user).recall(text))


@pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")
async def test_nothing_that_qdrant_or_redis_held_outlives_a_restore(
    stack, outside, make_settings, postgres_server, folder, tmp_path, monkeypatch
):
    memory, held = outside
    empty = partial(empty_stack, make_settings, postgres_server, monkeypatch=monkeypatch)
    async with serving(stack, **memory) as client:
        await note(client, "ann", "Ann grows tomatoes.")
        await back_up(stack.settings, folder)
        await note(client, "bob", "Bob sails.")

    original = await held()
    async with empty(tmp_path / "copy") as copy:
        await restore(copy, folder, is_copy=True)
        async with serving(copy, **memory) as client:
            await note(client, "cat", "Cat paints.")
    copied = await held() - original
    assert copied and original <= await held()

    # The second time, what is left over has a name that the backup has never heard of.
    for attempt in "first", "second":
        stale = await held() - copied
        assert stale

        async def is_gone(stale=stale):
            return not stale & await held()

        async with empty(tmp_path / attempt) as restored:
            await restore(restored, folder)
            async with serving(restored, **memory) as client:
                await eventually(is_gone)
                assert "tomatoes" in str(await client.memory(user="ann").recall("tomatoes"))
                assert not await client.memory(user="ann").working()
                assert "sails" not in str(await client.memory(user="bob").recall("Bob sails."))
                if attempt == "second":
                    await client.erase_user("ann")
    assert await held() == copied


async def test_pgvector_s_index_is_built_again_and_no_old_row_stays(
    make_settings,
    pgvector_server,  # noqa: F811
    folder,
    tmp_path,
    monkeypatch,
):
    empty = partial(empty_stack, make_settings, pgvector_server, monkeypatch=monkeypatch)
    async with empty(tmp_path / "nats") as stack, empty(tmp_path / "new") as restored:
        first, db = [
            await asyncpg.connect(each.settings.postgres_url.get_secret_value())
            for each in (stack, restored)
        ]
        for each in first, db:
            await each.execute("CREATE EXTENSION vector")
        await first.close()
        async with serving(stack, vector_store="pgvector") as client:
            await note(client, "ann", "Ann grows tomatoes.")
            await back_up(stack.settings, folder)

        # As if every table that the backup names had been dropped, and no other.
        await restored.settings_of("memory")
        await db.execute(
            "CREATE TABLE memory.vectors_1 AS SELECT 1 AS id, 'bob' AS owner;"
            "ALTER TABLE memory.vectors_1 OWNER TO tailrace_memory"
        )
        await restore(restored, folder)
        async with serving(restored, vector_store="pgvector") as client:
            assert "tomatoes" in str(await client.memory(user="ann").recall("tomatoes"))
            assert await db.fetchval("SELECT array_agg(owner <> 'bob') FROM memory.vectors_1") == [
                True
            ]
        await db.close()
