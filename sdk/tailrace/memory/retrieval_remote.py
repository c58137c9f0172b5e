"""The memory service, as a port that reaches it over the bus."""

import asyncio
from collections.abc import Iterable

from tailrace.bus.calls import Caller, Method
from tailrace.bus.connection import Bus
from tailrace.errors import Unavailable
from tailrace.memory import reach
from tailrace.memory.retrieval_ports import Retrieval
from tailrace.tasks import backoff
from tailrace_schemas.retrieval import (
    CollectionList,
    Document,
    DocumentList,
    Hits,
    Removed,
    Stored,
    Unembedded,
    in_batches,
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

STORE = Method("memory", "store", Store, Stored, timeout=30)
AWAIT_VECTORS = Method("memory", "await_vectors", Await, Unembedded, timeout=4)
SEARCH = Method("memory", "search", Find, Hits, timeout=30, for_pools=reach.searches_its_tenants)
COLLECTIONS = Method("memory", "collections", Scope, CollectionList, timeout=30)
DOCUMENTS = Method("memory", "documents", ListDocuments, DocumentList, timeout=30)
FETCH = Method("memory", "fetch", Fetch, Document, timeout=30)
REMOVE = Method("memory", "remove", Remove, Removed, timeout=30)
DROP = Method("memory", "drop", CollectionKey, Removed, timeout=30)


class RemoteRetrieval:
    def __init__(self, bus: Bus, *, patience: float = 5.0) -> None:
        """An outage is ridden out for `patience` seconds: enough for the service to start."""
        self._bus = bus
        self._patience = patience

    async def store(self, asked: Store) -> Stored:
        return await self._ask(STORE, asked)

    async def await_vectors(self, asked: Await) -> Unembedded:
        return await self._ask(AWAIT_VECTORS, asked, repeat_slow=True)

    async def search(self, asked: Find) -> Hits:
        return await self._ask(SEARCH, asked)

    async def collections(self, scope: Scope) -> CollectionList:
        return await self._ask(COLLECTIONS, scope)

    async def documents(self, asked: ListDocuments) -> DocumentList:
        return await self._ask(DOCUMENTS, asked)

    async def fetch(self, asked: Fetch) -> Document:
        return await self._ask(FETCH, asked)

    async def remove(self, asked: Remove) -> Removed:
        return await self._ask(REMOVE, asked)

    async def drop(self, key: CollectionKey) -> Removed:
        return await self._ask(DROP, key)

    async def _ask[Question, Answer](
        self, method: Method[Question, Answer], question: Question, *, repeat_slow: bool = False
    ) -> Answer:
        """With `repeat_slow`, it is asked again even if a replica died with it in hand."""
        now = asyncio.get_running_loop().time
        give_up_at, failures = now() + self._patience, 0
        while True:
            try:
                # A Caller of its own, so that no search shares a message with a slow call.
                return await Caller(self._bus, method)(question)
            except Unavailable:
                if repeat_slow and not failures:
                    give_up_at = now() + self._patience
                if now() >= give_up_at:
                    raise
            failures += 1
            await asyncio.sleep(backoff(failures, first=0.02, cap=0.25))


async def store_all(memory: Retrieval, key: CollectionKey, documents: Iterable[Document]) -> Stored:
    """Any number of documents. With none, the collection is still made."""
    total = Stored()
    for batch in list(in_batches(documents)) or [[]]:
        total += await memory.store(Store(key, batch))
    return total


async def until_embedded(memory: Retrieval, key: CollectionKey, stored: Stored) -> None:
    while stored.mark and (await memory.await_vectors(Await(key, stored.mark))).chunks:
        pass
