"""Giving chunks their vectors: new chunks, and all of them after a change of model.

What is left to do is whatever Postgres shows to lack a vector of the model in force, and each
batch is committed by itself. So there is no job to lose, and a crash costs one batch.
"""

import asyncio
import logging

from tailrace.errors import ConfigError, NotFound, TailraceError
from tailrace.memory.retrieval_ports import Embedder, VectorStore
from tailrace.postgres import Connection, Pool, reachable
from tailrace.tasks import Spawned
from tailrace_memory import catalogue
from tailrace_memory.catalogue import Collection, Model
from tailrace_memory.chunking import with_context
from tailrace_memory.lazy import Lazy
from tailrace_memory.mirror import Mirror, packed

log = logging.getLogger("tailrace.memory")

_WAIT_SECONDS = 1.0
_COLLECTIONS_AT_ONCE = 2

# With `id + 0`, Postgres cannot choose to walk the primary key through every tenant's chunks.
_NEW = "FROM chunks WHERE model = 0 AND collection = $1"
_OTHER_MODELS = "ARRAY(SELECT id FROM models WHERE id <> $1)"
_BEHIND = f"SELECT DISTINCT collection FROM chunks WHERE model = ANY ({_OTHER_MODELS})"
# New chunks (model 0) come first, so that an ingest does not wait for a reindex. BETWEEN leaves the
# planner only the right index: its statistics of `model` are always out of date.
_NEXT = f"""
    SELECT c.id, c.digest, c.section, c.body,
        (SELECT title FROM documents WHERE collection = $2 AND id = c.document),
        (SELECT vector FROM cached_vector(c.digest, $1)) AS cached
    FROM (
        SELECT due.* FROM unnest({_OTHER_MODELS}) AS other (id), LATERAL (
            SELECT * FROM chunks WHERE (model, collection) BETWEEN (other.id, $2) AND (other.id, $2)
            ORDER BY model, collection, id LIMIT $3
        ) due ORDER BY due.model, due.id LIMIT $3
    ) c
"""
_SAVE = """
    UPDATE chunks SET model = $1, revision = $2, vector = ($4::bytea[])[array_position($3, id)]
    WHERE id = ANY ($3::bigint[])
"""
# The lock keeps replicas from paying twice for a batch. A dead replica's goes with its connection,
# and a frozen one's with this timeout.
_TAKE_TURN = """
    SELECT set_config('idle_in_transaction_session_timeout', '10min', true),
        pg_try_advisory_xact_lock(hashtextextended('memory backfill', $1))
"""


class Backfill:
    def __init__(
        self, pool: Pool, embedder: Embedder, model: Model, mirror: Mirror, spawned: Spawned
    ) -> None:
        self._pool = pool
        self._embedder = embedder
        self._model = model
        self._mirror = mirror
        self._spawned = spawned
        self._workers: dict[int, asyncio.Task[TailraceError | None]] = {}
        self._wanted: set[int] = set()
        # First come, first served, and a batch at a time: no collection waits for all of another.
        self._turns = asyncio.Semaphore(_COLLECTIONS_AT_ONCE)

    def start(self, collection: Collection) -> asyncio.Task[TailraceError | None]:
        self._wanted.add(collection.id)
        if collection.id not in self._workers:
            self._workers[collection.id] = self._spawned.start(self._work(collection))
        return self._workers[collection.id]

    async def mark(self, collection: Collection) -> int:
        query = f"SELECT max(id + 0) {_NEW}"
        return await self._pool.fetchval(query, collection.id) or 0

    async def wait(self, collection: Collection, mark: int) -> int:
        """How many chunks up to the mark still have no vector, after a short wait for them."""
        worker = self.start(collection)
        await asyncio.wait([worker], timeout=_WAIT_SECONDS)
        query = f"SELECT count(*) {_NEW} AND id + 0 <= $2"
        left: int = await self._pool.fetchval(query, collection.id, mark)
        if left and worker.done() and (error := worker.result()):
            raise error
        return left

    async def resume(self, store: Lazy[VectorStore]) -> None:
        """Take up whatever is unfinished. Once nothing is, earlier models' vectors can go."""
        if not await self._model.is_in_force(self._pool):
            return
        behind = [row[0] for row in await self._pool.fetch(_BEHIND, self._model.id)]
        for collection in (await catalogue.by_ids(self._pool, behind)).values():
            self.start(collection)
        unused = await self._pool.fetch(
            "SELECT id FROM models m WHERE id NOT IN (0, $1) AND dimension IS NOT NULL"
            " AND NOT EXISTS (SELECT FROM chunks WHERE model = m.id)",
            self._model.id,
        )
        for (model,) in unused:
            await (await store.get()).drop_model(model)
            await self._pool.execute("UPDATE models SET dimension = NULL WHERE id = $1", model)

    async def _work(self, collection: Collection) -> TailraceError | None:
        try:
            with reachable():
                while collection.id in self._wanted:
                    self._wanted.remove(collection.id)
                    if await self._step(collection):
                        self._wanted.add(collection.id)
                    for now in (await catalogue.by_ids(self._pool, [collection.id])).values():
                        await self._mirror.view(now)
        except TailraceError as error:
            if not isinstance(error, NotFound):
                whose = f"{collection.scope.tenant}/{collection.name}"
                log.warning("Embedding of %s stops for now: %s", whose, error)
            return error
        finally:
            del self._workers[collection.id]
        return None

    async def _step(self, collection: Collection) -> bool:
        """False if there was nothing to do."""
        async with self._turns, self._pool.acquire() as db, db.transaction():
            turn = await db.fetchrow(_TAKE_TURN, collection.id)
            if turn is not None and turn[1]:
                return await self._embed_batch(db, collection)  # type: ignore[arg-type]
        await asyncio.sleep(_WAIT_SECONDS / 4)  # Another replica is at it.
        return True

    async def _embed_batch(self, db: Connection, collection: Collection) -> bool:
        if not await self._model.is_in_force(db):
            raise ConfigError(
                f"This replica embeds with {self._model.name}, but one that started later uses "
                "another model. Give all the same memory.embeddings, and restart them."
            )
        rows = await db.fetch(_NEXT, self._model.id, collection.id, self._embedder.batch_size)
        if not rows:
            return False
        vectors = {row["digest"]: row["cached"] for row in rows if row["cached"]}
        if texts := {
            row["digest"]: with_context(row["title"], row["section"], row["body"])
            for row in rows
            if row["digest"] not in vectors
        }:
            made = await self._embedder.embed(list(texts.values()), collection.scope)
            await self._model.require_fit(made)
            vectors.update(zip(texts, map(packed, made), strict=True))
        revision = await catalogue.next_revision(db, collection)
        ids, in_order = [row["id"] for row in rows], [vectors[row["digest"]] for row in rows]
        await db.execute(_SAVE, self._model.id, revision, ids, in_order)
        return True
