"""This replica's indexes of the collections in use, kept in step with Postgres.

Each search reads its collection's revision, and first takes in whatever has changed since this
replica last looked. So a write through any replica is seen by the next search through any other,
and an index that was lost is rebuilt by the same steps.
"""

import asyncio
from array import array
from collections import OrderedDict
from collections.abc import Container
from importlib import import_module
from itertools import batched
from typing import TYPE_CHECKING

from tailrace.memory.retrieval_ports import Vector, VectorStore
from tailrace.postgres import Pool
from tailrace_memory import catalogue
from tailrace_memory.catalogue import Collection
from tailrace_memory.lazy import Lazy

if TYPE_CHECKING:
    from tailrace_memory.keywords import KeywordIndex

_PAGE = 2048
_VECTORS_AT_ONCE = 128
_LAST_ID = 2**63 - 1
_CHUNKS_PER_VIEW = 32
"""What a view is counted as holding, however little it has."""

_CHANGES = """
    SELECT revision, id, model = $4 AS is_embedded, terms FROM chunks
    WHERE collection = $1 AND (revision, id) > ($2, $3) ORDER BY revision, id LIMIT $5
"""


class View:
    def __init__(self, collection: Collection, keywords: "KeywordIndex") -> None:
        self.collection = collection
        self.revision = -1
        self.keywords = keywords
        self.chunks: set[int] = set()
        self.embedded: set[int] = set()
        """Those whose vectors are in the store."""
        self.queries: OrderedDict[str, array[float]] = OrderedDict()
        """The vectors of recent queries. Kept here, they go when the collection does."""
        self.changing = asyncio.Lock()


class Mirror:
    def __init__(self, pool: Pool, store: Lazy[VectorStore], model: int, capacity: int) -> None:
        """About `capacity` chunks are kept, of the collections that were used last."""
        self._pool = pool
        self._store = store
        self._model = model
        self._capacity = capacity
        self._views: OrderedDict[int, View] = OrderedDict()
        self._keywords = Lazy(lambda: import_module("tailrace_memory.keywords").KeywordIndex())
        self._copying = asyncio.Semaphore(2)  # Each may need two of the pool's connections.

    async def view(self, collection: Collection) -> View:
        """At least as new as `collection`."""
        empty = await self._keywords.get()
        while True:
            if (view := self._views.get(collection.id)) is None:
                view = self._views[collection.id] = View(collection, empty)
            self._views.move_to_end(collection.id)
            if view.revision >= collection.revision or await self._catch_up(view, collection):
                return view

    async def discard(self, collection: int) -> None:
        """Forget what is held here. If the collection is used again, it is loaded again."""
        if view := self._views.get(collection):
            async with view.changing:
                store = await self._store.get()
                if self._views.get(collection) is not view:
                    return
                view.revision = -1
                if not store.is_shared:
                    await store.erase(view.collection.scope.tenant, collection=collection)
                del self._views[collection]

    def forget_queries(self, tenants: Container[str]) -> None:
        for view in self._views.values():
            if view.collection.scope.tenant in tenants:
                view.queries.clear()

    async def tidy(self) -> None:
        """Follow what other replicas have deleted, and keep within the capacity."""
        views = dict(self._views)
        current = await catalogue.by_ids(self._pool, list(views)) if views else {}
        excess = sum(len(v.chunks) + _CHUNKS_PER_VIEW for v in views.values()) - self._capacity
        for held, view in views.items():
            if held not in current or (excess > 0 and held != next(reversed(views))):
                excess -= len(view.chunks) + _CHUNKS_PER_VIEW
                await self.discard(held)
            elif current[held].removed_at > view.revision:
                await self._catch_up(view, current[held])

    async def _catch_up(self, view: View, collection: Collection) -> bool:
        """False if the view was discarded meanwhile. After a failure it can simply be repeated."""
        async with view.changing:
            if self._views.get(collection.id) is not view:
                return False
            if view.revision >= collection.revision:
                return True
            store, place = await self._store.get(), collection.place(self._model)
            # Listed before Postgres is read, so whatever only the store has is surely deleted.
            stored = await store.ids(place) if view.revision < 0 else set()
            await self._take_in(view, stored)
            if view.revision < 0 or collection.removed_at > view.revision:
                query = "SELECT array_agg(id) FROM chunks WHERE collection = $1"
                live = await self._pool.fetchval(query, collection.id) or ()
                if gone := (view.chunks | stored).difference(live):
                    await store.remove(place, gone)
                    view.keywords = await asyncio.to_thread(view.keywords.removing, gone)
                    view.chunks -= gone
                    view.embedded -= gone
            view.revision = collection.revision
            return True

    async def _take_in(self, view: View, stored: set[int]) -> None:
        after = view.revision, _LAST_ID
        while True:
            rows = await self._pool.fetch(_CHANGES, view.collection.id, *after, self._model, _PAGE)
            if new := {row["id"]: row["terms"] for row in rows if row["id"] not in view.chunks}:
                view.keywords = await asyncio.to_thread(view.keywords.adding, new)
                view.chunks.update(new)
            embedded = {row["id"] for row in rows if row["is_embedded"]}
            for ids in batched(embedded - view.embedded - stored, _VECTORS_AT_ONCE):
                await self._copy(view.collection, ids)
            view.embedded.difference_update(row["id"] for row in rows)
            view.embedded |= embedded
            if len(rows) < _PAGE:
                return
            after = rows[-1]["revision"], rows[-1]["id"]

    async def _copy(self, collection: Collection, ids: tuple[int, ...]) -> None:
        store = await self._store.get()
        async with self._copying, self._pool.acquire() as db, db.transaction():
            # Deleting the collection waits for this, so no vector arrives after its erasure.
            await db.execute("SELECT FROM collections WHERE id = $1 FOR KEY SHARE", collection.id)
            rows = await db.fetch("SELECT id, vector, model FROM chunks WHERE id = ANY ($1)", ids)
            vectors = {r["id"]: unpacked(r["vector"]) for r in rows if r["model"] == self._model}
            await store.put(collection.place(self._model), vectors)


def packed(vector: Vector) -> bytes:
    return array("f", vector).tobytes()


def unpacked(vector: bytes) -> Vector:
    return array("f", vector).tolist()
