"""One suite for every VectorStore.

Qdrant's API is a stand-in's, unless QDRANT_TEST_URL (and QDRANT_TEST_API_KEY) name a server.
"""

import os
import random
import secrets
import tempfile
from array import array
from contextlib import AsyncExitStack, aclosing

import pytest

from tailrace.config import MemoryConfig, Settings
from tailrace.errors import ConfigError, Unavailable
from tailrace.memory.retrieval_ports import Place
from tailrace.postgres import open_schema
from tailrace_memory.store_embedded import EmbeddedQdrant
from tailrace_memory.store_pgvector import PgVector
from tailrace_memory.store_qdrant import QdrantServer, client_for
from tests.memory.qdrant_stand_in import qdrant_stand_in

pytestmark = pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")

HERE = Place(1, "acme", 1)
X, Y, Z, XY = [1.0, 0, 0], [0, 1.0, 0], [0, 0, 1.0], [3.0, 3.0, 0]


@pytest.fixture(params=["embedded", "qdrant", "pgvector"])
def kind(request):
    """With the database's URL, which only a plain fixture can ask for on demand."""
    return request.param, request.param == "pgvector" and request.getfixturevalue("pgvector_url")


def schema_in(url):
    return open_schema(Settings(postgres_url=url), "memory", "tailrace_memory")


def qdrant_at(url, key="key"):
    config = MemoryConfig(qdrant_url=url, qdrant_api_key=key)
    return QdrantServer(client_for(config), secrets.token_hex(6))


@pytest.fixture
async def store(kind):
    name, postgres = kind
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if name == "pgvector":
            store = PgVector(await enter(schema_in(postgres)))
        elif name == "qdrant" and (url := os.getenv("QDRANT_TEST_URL")):
            store = qdrant_at(url, os.getenv("QDRANT_TEST_API_KEY"))
        elif name == "qdrant":
            store = qdrant_at(await enter(qdrant_stand_in("key")))
        else:
            store = EmbeddedQdrant()
        yield await enter(aclosing(store))
        for model in (1, 2):
            await store.drop_model(model)


async def test_the_nearest_come_first_with_their_cosines(store):
    await store.put(HERE, {1: X, 2: Y, 3: XY, 2**53: [-1.0, 0, 0]})
    found = await store.nearest(HERE, [5.0, 0, 0], 10)

    assert list(found) == [1, 3, 2, 2**53]
    assert list(found.values()) == pytest.approx([1, 0.707, 0, -1], abs=0.001)
    assert list(await store.nearest(HERE, X, 2)) == [1, 3]
    assert list(await store.nearest(HERE, X, 2, among=[2, 3, 99])) == [3, 2]
    assert await store.nearest(HERE, X, 2, among=[]) == {}


async def test_putting_again_replaces_and_removing_is_idempotent(store):
    await store.put(HERE, {1: X, 2: XY})
    await store.put(HERE, {1: Z})
    assert list(await store.nearest(HERE, X, 10)) == [2, 1]
    for _ in range(2):
        await store.remove(HERE, [2, 99])
        assert await store.ids(HERE) == {1}


async def test_an_empty_store_answers_everything(store):
    await store.put(HERE, {})
    await store.remove(HERE, [1])
    await store.erase("acme")
    await store.drop_model(1)
    assert (await store.ids(HERE), await store.nearest(HERE, X, 1)) == (set(), {})


async def test_no_call_reaches_another_tenant_even_with_its_ids(store):
    await store.put(HERE, {1: X})
    intruder = Place(1, "globex", HERE.collection)

    assert await store.nearest(intruder, X, 10) == {}
    assert await store.nearest(intruder, X, 10, among=[1]) == {}
    assert await store.ids(intruder) == set()
    await store.remove(intruder, [1])
    await store.erase("globex", collection=HERE.collection)
    await store.erase("globex", user="")
    await store.erase("globex")
    assert await store.ids(HERE) == {1}


async def test_erasure_takes_a_user_a_collection_or_a_tenant_in_every_model(store):
    owners = [("acme", 1, ""), ("acme", 2, "ada"), ("acme", 3, "bob"), ("globex", 4, "ada")]
    places = [Place(model, *owner) for model in (1, 2) for owner in owners]
    for place in places:
        await store.put(place, {place.collection: [1.0] * (place.model + 2)})

    async def left():
        return [chunk for place in places for chunk in await store.ids(place)]

    await store.erase("acme", user="ada")
    assert await left() == [1, 3, 4] * 2
    await store.erase("acme", collection=1)
    assert await left() == [3, 4] * 2
    await store.erase("acme")
    assert await left() == [4] * 2
    await store.drop_model(1)
    assert await left() == [4]


async def test_a_small_tenant_is_found_whole_among_a_large_one(store):
    rng = random.Random(1)
    crowd = {n: [rng.gauss(1, 0.3) for _ in range(8)] for n in range(100, 2600)}
    await store.put(Place(1, "globex", 2), crowd)
    await store.put(HERE, {n: [rng.gauss(-1, 0.3) for _ in range(8)] for n in range(20)})

    assert set(await store.nearest(HERE, [1.0] * 8, 100)) == set(range(20))
    assert await store.ids(Place(1, "globex", 2)) == set(crowd)
    assert next(iter(await store.nearest(Place(1, "globex", 2), crowd[777], 10))) == 777


async def test_the_embedded_store_overwrites_what_it_erases():
    vector = [0.6, 0.48, 0.64] + [0.0] * 29

    def on_disk():
        files = (file for file in store.folder.rglob("*") if "vector" in str(file.parent.name))
        return any(array("f", vector).tobytes() in f.read_bytes() for f in files if f.is_file())

    async with aclosing(EmbeddedQdrant()) as store:
        await store.put(HERE, {1: vector})
        assert on_disk()
        await store.erase("acme")
        assert not on_disk()
    assert not store.folder.exists()


async def test_an_embedded_store_removes_a_killed_process_s_folder_only(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    async with aclosing(EmbeddedQdrant()) as live:
        await live.put(HERE, {1: X})
        (tmp_path / "tailrace-vectors-killed/1").mkdir(parents=True)
        (tmp_path / "tailrace-vectors-killed-early").mkdir()
        os.utime(tmp_path / "tailrace-vectors-killed-early", (0, 0))
        async with aclosing(EmbeddedQdrant()) as new:
            assert set(tmp_path.iterdir()) == {live.folder, new.folder}


async def test_pgvector_builds_an_hnsw_index(pgvector_url):
    async with schema_in(pgvector_url) as pool:
        await PgVector(pool).put(HERE, {1: X})
        assert await pool.fetchval("SELECT count(*) FROM pg_indexes WHERE indexdef ~ 'USING hnsw'")


async def test_pgvector_leaves_no_vector_in_the_planners_statistics(pgvector_url):
    async with schema_in(pgvector_url) as pool:
        await PgVector(pool).put(HERE, {1: X, 2: Y, 3: Z})
        await pool.execute("ANALYZE vectors_1")
        sampled = "SELECT array_agg(attname::text) FROM pg_stats WHERE tablename = 'vectors_1'"
        assert set(await pool.fetchval(sampled)) == {"id", "tenant", "collection", "owner"}


async def test_a_wrong_key_and_an_absent_qdrant_server_are_typed_errors():
    async with AsyncExitStack() as stack:
        async with qdrant_stand_in("key") as url:
            store = await stack.enter_async_context(aclosing(qdrant_at(url, "wrong")))
            with pytest.raises(ConfigError, match="qdrant_api_key"):
                await store.nearest(HERE, X, 1)
        with pytest.raises(Unavailable):
            await store.ids(HERE)
