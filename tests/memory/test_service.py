"""Replicas, restarts, changes of model and erasure, on the service as a plain class."""

import asyncio
import math
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from tailrace.config import MemoryConfig
from tailrace.errors import ConfigError, NotFound
from tailrace.memory import Document
from tailrace.memory.retrieval_ports import Place
from tailrace.memory.retrieval_remote import RemoteRetrieval, store_all, until_embedded
from tailrace.postgres import open_schema
from tailrace_guardrail.server import running as guardrail
from tailrace_memory.memory import open_memory
from tailrace_memory.server import running
from tailrace_memory.store_embedded import EmbeddedQdrant
from tailrace_memory.store_pgvector import PgVector
from tailrace_schemas.retrieval import DocumentPage, Search
from tailrace_schemas.retrieval_calls import (
    CollectionKey,
    Fetch,
    Find,
    ListDocuments,
    Remove,
    Scope,
)
from tests.memory.fake_embeddings import vector_of
from tests.support.waiting import eventually

NOTES = CollectionKey(Scope("acme"), "notes")
CAR, DOCTOR = Document("car", "The car needs oil."), Document("doctor", "See a doctor.")
FILLER = [Document(f"n{n}", f"Entry code{n}.") for n in range(40)]


class Embedder:
    """Past `batches` of documents, it never answers."""

    batch_size = 8

    def __init__(self, name="first", batches=math.inf):
        self.name, self.batches, self.texts = name, batches, []

    async def embed(self, texts, payer):
        self.batches -= 1
        if self.batches < 0:
            await asyncio.Event().wait()
        self.texts += texts
        return [await self.embed_query(text, payer) for text in texts]

    async def embed_query(self, text, payer):
        return vector_of(text, self.name, 1000 + len(self.name))

    async def aclose(self):
        pass


@pytest.fixture
async def replica(settings, bus):
    @asynccontextmanager
    async def opened(embedder=None, settings=settings, **parts):
        async with open_memory(settings, bus, embedder=embedder or Embedder(), **parts) as memory:
            yield memory

    async with guardrail(settings, bus):
        yield opened


async def add(memory, *documents, key=NOTES):
    await until_embedded(memory, key, await store_all(memory, key, documents))


async def best(memory, query, key=NOTES, **options):
    return [
        h.document_id for h in (await memory.search(Find(key, Search(query, 1, **options)))).hits
    ]


async def unembedded(memory):
    return (await memory.collections(NOTES.scope)).collections[0].unembedded


async def all_embedded(memory):
    async def is_done():
        return await unembedded(memory) == 0

    await eventually(is_done)


@pytest.mark.parametrize("remote", [False, True])
async def test_the_class_and_its_binding_answer_alike(replica, make_settings, bus, remote):
    async with running(make_settings(memory={"embeddings": {"price": "0"}}), bus) as service:
        memory = RemoteRetrieval(bus) if remote else service
        await add(memory, CAR, DOCTOR)
        assert await best(memory, "automobile") == ["car"]
        assert await memory.fetch(Fetch(NOTES, "car")) == CAR
        assert (await memory.remove(Remove(NOTES, ["car"]))).documents == 1
        listed = await memory.documents(ListDocuments(NOTES, DocumentPage()))
        assert [each.id for each in listed.documents] == ["doctor"]
        assert (await memory.drop(NOTES)).documents == 1
        with pytest.raises(NotFound):
            await best(memory, "doctor")


async def test_replicas_see_each_other_s_writes_and_embed_nothing_twice(replica):
    first, second = Embedder(), Embedder()
    async with replica(first) as one, replica(second) as other:
        await asyncio.gather(add(one, *FILLER[:20], CAR), add(other, *FILLER[20:], DOCTOR))
        assert len(first.texts + second.texts) == len(FILLER) + 2
        assert await best(other, "automobile") == ["car"]
        assert await best(one, "physician") == ["doctor"]

        await add(one, Document("car", "Sold."), Document("van", "A car for loads."))
        assert await best(other, "automobile") == ["van"]
        await one.drop(NOTES)
        await add(one, DOCTOR)
        assert await best(other, "automobile") == ["doctor"]


async def test_an_ingest_stalls_no_search_and_resumes_by_itself_after_a_crash(replica):
    stuck, fresh = Embedder(batches=2), Embedder()
    async with replica(stuck) as memory:
        await store_all(memory, NOTES, [CAR, *FILLER, DOCTOR])
        await eventually(lambda: stuck.batches < 0)
        assert await best(memory, "automobile") == ["car"]
        assert await best(memory, "doctor") == ["doctor"]

    async with replica(fresh) as memory:
        await all_embedded(memory)
        assert await best(memory, "physician") == ["doctor"]
    assert len(stuck.texts + fresh.texts) == len(FILLER) + 2


async def test_a_new_model_reindexes_resumably_while_search_goes_on(replica):
    stuck, fresh = Embedder("second", batches=2), Embedder("second")
    async with replica() as old:
        await add(old, CAR, *FILLER, DOCTOR)
        async with replica(stuck) as memory:
            await eventually(lambda: stuck.batches < 0)
            assert await unembedded(memory) == len(FILLER) + 2 - 16
            assert await best(memory, "automobile") == await best(old, "car") == ["car"]
            assert await best(memory, "doctor") == await best(old, "physician") == ["doctor"]
        with pytest.raises(ConfigError, match="one that started later uses another model"):
            await add(old, Document("late", "Late."))

    async with replica(fresh) as memory:
        await all_embedded(memory)
        assert await best(memory, "physician") == ["doctor"]
    assert len(stuck.texts + fresh.texts) == len(FILLER) + 3


async def test_a_lost_or_evicted_index_is_rebuilt_for_nothing(replica, settings):
    embedder, store = Embedder(), EmbeddedQdrant()
    small = settings.model_copy(update={"memory": MemoryConfig(cached_chunks=1)})
    async with replica(embedder, small, store=store) as memory:
        await add(memory, CAR, DOCTOR)
        await store.erase("acme")
        assert await best(memory, "physician") == ["doctor"]

        later = CollectionKey(Scope("acme"), "later")
        await add(memory, CAR, key=later)
        assert await best(memory, "automobile", later) == ["car"]
        await memory.tidy()
        assert await in_store(store) == {2}
        assert await best(memory, "physician") == ["doctor"]
    assert len(embedder.texts) == 2


async def in_store(store, tenants=("acme", "globex")):
    """Which of the first few collections have vectors in the store."""
    return {n for t in tenants for n in range(9) if await store.ids(Place(1, t, n))}


async def test_erasure_reaches_rows_and_every_replica_s_vectors_and_nobody_else_s(replica, db):
    scopes = [Scope("acme", "ada"), Scope("acme", "ada", "bot"), Scope("acme", "bob")]
    keys = [CollectionKey(s, "notes") for s in (*scopes, Scope("acme"), Scope("globex", "ada"))]
    stores = EmbeddedQdrant(), EmbeddedQdrant()
    async with replica(store=stores[0]) as memory, replica(store=stores[1]) as other:
        for number, key in enumerate(keys, 1):
            await add(memory, Document(f"d{number}", f"Private{number}."), key=key)
            assert await best(other, "private1", key) == [f"d{number}"]

        for user, left in [("ada", {3, 4, 5}), (None, {5})]:
            await memory.erase("acme", user)
            with pytest.raises(NotFound):
                await best(other, "private1", keys[0])
            await other.tidy()
            assert [await in_store(store) for store in stores] == [left, left]
            for table in ("documents", "chunks"):
                assert {r[0] for r in await db.fetch(f"SELECT collection FROM {table}")} == left


async def test_a_reranker_reorders_the_candidates(replica):
    class Shortest:
        async def rerank(self, query, texts):
            return [1 / len(text) for text in texts]

    async with replica(reranker=Shortest()) as memory:
        await add(memory, CAR, DOCTOR)
        assert await best(memory, "car") == ["car"]
        assert await best(memory, "car", rerank=True) == ["doctor"]


async def test_on_pgvector_an_old_model_s_vectors_go_after_a_reindex(
    replica, make_settings, pgvector_url
):
    settings = make_settings(postgres_url=pgvector_url, memory={"vector_store": "pgvector"})
    async with replica(settings=settings) as memory:
        await add(memory, CAR, DOCTOR)
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(open_schema(settings, "memory", "tailrace_memory"))
        assert await in_store(PgVector(pool)) == {1}
        memory = await stack.enter_async_context(replica(Embedder("second"), settings))
        await all_embedded(memory)
        assert await best(memory, "physician") == ["doctor"]
        await memory.resume()
        assert await in_store(PgVector(pool)) == set()
