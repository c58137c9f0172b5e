"""The memory service as a plain class. Any number of them may share one database."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from msgspec import structs

from tailrace.bus import Bus
from tailrace.bus.remote import RemoteGuardrail
from tailrace.config import MemoryConfig, Settings
from tailrace.door import screen
from tailrace.errors import ConfigError, GuardBlocked, InvalidInput, TailraceError
from tailrace.memory.retrieval_ports import Embedder, Reranker, VectorStore
from tailrace.ports import Guardrail
from tailrace.postgres import Pool, open_schema, reachable
from tailrace.tasks import Spawned, background, until_available
from tailrace_memory import catalogue, documents
from tailrace_memory.backfill import Backfill
from tailrace_memory.catalogue import Model
from tailrace_memory.lazy import Lazy
from tailrace_memory.local_models import LocalEmbedder, LocalReranker
from tailrace_memory.memories import MemoryKeeper
from tailrace_memory.metering import AGENT, Meter
from tailrace_memory.mirror import Mirror
from tailrace_memory.restoring import drop_leftovers
from tailrace_memory.searching import Searcher
from tailrace_schemas.retrieval import (
    CollectionList,
    Document,
    DocumentList,
    Hits,
    Removed,
    Stored,
    Unembedded,
)
from tailrace_schemas.retrieval_calls import (
    Await,
    CollectionKey,
    Fetch,
    Find,
    ListDocuments,
    Remove,
    Scope,
    Store,
)

if TYPE_CHECKING:
    from tailrace_memory.working_redis import RedisWorking

log = logging.getLogger("tailrace.memory")

_SCHEMA = "memory"
_TIDY_SECONDS = 10
_RESUME_SECONDS = 60


class Memory:
    """A Retrieval. See `open_memory`."""

    def __init__(
        self,
        config: MemoryConfig,
        pool: Pool,
        guardrail: Guardrail,
        model: Model,
        embedder: Embedder,
        reranker: Reranker,
        store: Lazy[VectorStore],
        meter: Meter,
    ) -> None:
        self.meter = meter
        self.spawned = Spawned()
        self._pool = pool
        self._guardrail = guardrail
        self._model = model
        self._store = store
        self._mirror = Mirror(pool, store, model.id, config.cached_chunks)
        self._backfill = Backfill(pool, embedder, model, self._mirror, self.spawned)
        self._searcher = Searcher(pool, self._mirror, store, model, embedder, reranker)
        indexes = self._mirror, self._backfill, self._searcher
        half_life = timedelta(days=config.half_life_days)
        self.memories = MemoryKeeper(pool, guardrail, model.id, *indexes, self.erase, half_life)

    async def store(self, asked: Store) -> Stored:
        scope = asked.key.scope
        screened = await asyncio.gather(*(self._screened(scope, d) for d in asked.documents))
        with reachable():
            collection = await catalogue.find_or_create(self._pool, asked.key)
            # After Postgres is restored, this clears the store of ids that are about to be reused.
            await self._mirror.view(collection)
            clean = [document for document, _ in screened]
            stored = await documents.save(self._pool, collection, self._model.id, clean)
            mark = await self._backfill.mark(collection)
        if mark or stored.added or stored.replaced:
            self._backfill.start(collection)
        return structs.replace(stored, redacted=sum(found for _, found in screened), mark=mark)

    async def await_vectors(self, asked: Await) -> Unembedded:
        with reachable():
            collection = await catalogue.find(self._pool, asked.key)
            return Unembedded(await self._backfill.wait(collection, asked.mark))

    async def search(self, asked: Find) -> Hits:
        with reachable():
            return Hits(await self._searcher.search(asked.key, asked.search))

    async def collections(self, scope: Scope) -> CollectionList:
        with reachable():
            return await catalogue.summaries(self._pool, scope, self._model.id)

    async def documents(self, asked: ListDocuments) -> DocumentList:
        with reachable():
            collection = await catalogue.find(self._pool, asked.key)
            return await documents.page(self._pool, collection, asked.page)

    async def fetch(self, asked: Fetch) -> Document:
        with reachable():
            collection = await catalogue.find(self._pool, asked.key)
            return await documents.fetch(self._pool, collection, asked.id)

    async def remove(self, asked: Remove) -> Removed:
        with reachable():
            collection = await catalogue.find(self._pool, asked.key)
            removed = await documents.remove(self._pool, collection, asked.ids)
            await self._mirror.view(await catalogue.find(self._pool, asked.key))
        return Removed(removed)

    async def drop(self, key: CollectionKey) -> Removed:
        store = await self._store.get()
        with reachable():
            collection = await catalogue.find(self._pool, key)
            erase = partial(store.erase, key.scope.tenant, collection=collection.id)
            await erase()  # If the store is away, the collection stays, to be dropped again.
            removed = await catalogue.delete(self._pool, collection)
            await erase()  # Whatever was on its way there meanwhile.
            await self._mirror.discard(collection.id)
        return Removed(removed)

    async def erase(self, tenant: str, user: str | None = None) -> Removed:
        """Delete a user's collections, or all a tenant's. If it is cut short, call it again.

        Other replicas can serve none of it once this returns, and let go of their own indexes
        of it at their next `tidy`.
        """
        if user == "":
            raise InvalidInput("An empty name is no user's.")
        store = await self._store.get()
        with reachable():
            removed = await catalogue.delete_all(self._pool, tenant, user)
            await store.erase(tenant, user=user and catalogue.user_tag(tenant, user))
            await self._mirror.tidy()
        return Removed(removed)

    async def tidy(self) -> None:
        with reachable():
            await self._mirror.tidy()

    async def resume(self) -> None:
        """Take up the embedding that any replica left unfinished."""
        with reachable():
            await self._backfill.resume(self._store)

    async def _screened(self, scope: Scope, document: Document) -> tuple[Document, bool]:
        """Without its secrets, and without NUL, which Postgres cannot keep."""
        title = document.title and document.title.replace("\0", "\ufffd")
        text = document.text.replace("\0", "\ufffd")
        given = [document.id, title, text, document.metadata, document.source]
        try:
            # A document is what a search will return, so it is judged as a tool's result is.
            clean, _ = await screen(
                self._guardrail, scope.tenant, scope.agent or AGENT, "tool_result", given
            )
        except GuardBlocked as error:
            raise GuardBlocked(f"Document {document.id!r}: {error}", code=error.code) from None
        name, title, text, metadata, source = clean
        if name != document.id:
            raise InvalidInput(f"The id of document {name!r} holds a secret. Give it another.")
        return Document(name, text, title, document.format, metadata, source), clean != given


@asynccontextmanager
async def open_memory(
    settings: Settings,
    bus: Bus,
    *,
    embedder: Embedder | None = None,
    reranker: Reranker | None = None,
    store: VectorStore | None = None,
) -> AsyncIterator[Memory]:
    """Whatever is not given is as configured. All three are closed on exit."""
    config, guardrail = settings.memory, RemoteGuardrail(bus)
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(open_schema(settings, _SCHEMA, "tailrace_memory"))
        meter = Meter(bus, pool)
        chosen = embedder or _embedder(config, meter, guardrail)
        stack.push_async_callback(chosen.aclose)

        async def register() -> tuple[Model, str]:
            with reachable():
                model = await Model.choose(pool, chosen.name)
                return model, await pool.fetchval("SELECT id FROM deployment")

        model, deployment = await until_available(register)
        vectors = Lazy(lambda: store or _store(settings, pool, deployment))
        stack.push_async_callback(_close, vectors)
        reranker = reranker or LocalReranker(config)
        memory = Memory(config, pool, guardrail, model, chosen, reranker, vectors, meter)
        stack.push_async_callback(memory.spawned.finish)
        if config.redis_url is not None:
            redis = _redis(config.redis_url.get_secret_value(), deployment)
            stack.push_async_callback(redis.aclose)
            memory.memories.working_store = lambda _: redis
        async with background(
            _repeat(memory.tidy, _TIDY_SECONDS),
            _repeat(memory.memories.tidy, _TIDY_SECONDS),
            _repeat(memory.resume, _RESUME_SECONDS),
            _repeat(meter.tidy, _RESUME_SECONDS),
            drop_leftovers(settings, deployment),
        ):
            yield memory


def _embedder(config: MemoryConfig, meter: Meter, guardrail: Guardrail) -> Embedder:
    if config.embeddings.api == "local":
        return LocalEmbedder(config)
    from tailrace_memory.provider import ProviderEmbedder

    return ProviderEmbedder(config.embeddings, meter, guardrail)


def _store(settings: Settings, pool: Pool, deployment: str) -> VectorStore:
    config = settings.memory
    if config.vector_store == "pgvector":
        from tailrace_memory.store_pgvector import PgVector

        return PgVector(pool)
    if config.qdrant_url is None:
        from tailrace_memory.store_embedded import EmbeddedQdrant

        return EmbeddedQdrant()
    from tailrace_memory.store_qdrant import QdrantServer, client_for

    return QdrantServer(client_for(config, settings.tls.qdrant), deployment)


def _redis(url: str, deployment: str) -> "RedisWorking":
    try:
        from tailrace_memory.working_redis import RedisWorking
    except ModuleNotFoundError:
        raise ConfigError("memory.redis_url needs `pip install 'tailrace[redis]'`.") from None
    return RedisWorking(url, deployment)


async def _close(store: Lazy[VectorStore]) -> None:
    if made := await store.if_made():
        await made.aclose()


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> NoReturn:
    while True:
        try:
            await chore()
        except TailraceError as error:
            log.info("%s must wait: %s", chore.__qualname__, error)
        await asyncio.sleep(seconds)
