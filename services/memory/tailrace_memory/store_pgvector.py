"""pgvector in the service's own schema, with a table and an HNSW index for each model."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress

import asyncpg

from tailrace.errors import ConfigError
from tailrace.memory.retrieval_ports import Place, Scores, Vector
from tailrace.postgres import Connection, Pool, reachable

# The extension may have been installed in any schema. The scan of the index goes on until enough
# rows pass the filter.
_SESSION = """
    SELECT set_config('search_path', current_schema() || ', ' || extnamespace::regnamespace, true),
        set_config('hnsw.iterative_scan', 'strict_order', true),
        set_config('hnsw.ef_search', '200', true),
        set_config('plan_cache_mode', 'force_custom_plan', true)
    FROM pg_extension WHERE extname = 'vector'
"""
# Half precision, since that lets HNSW take 4,000 dimensions instead of 2,000. No statistics,
# since they would keep vectors that have been erased.
_CREATE = """
    CREATE TABLE IF NOT EXISTS {table} (
        id bigint PRIMARY KEY, tenant text NOT NULL, collection bigint NOT NULL,
        owner text NOT NULL, embedding halfvec({dimension}) NOT NULL
    );
    ALTER TABLE {table} ALTER embedding SET STATISTICS 0;
    CREATE INDEX IF NOT EXISTS {table}_place ON {table} (tenant, collection);
    CREATE INDEX IF NOT EXISTS {table}_hnsw ON {table} USING hnsw (embedding halfvec_cosine_ops)
"""
_PUT = """
    INSERT INTO {table} VALUES ($1, $2, $3, $4, l2_normalize($5::real[]::vector)::halfvec)
    ON CONFLICT (id) DO UPDATE SET (tenant, collection, owner, embedding)
        = (excluded.tenant, excluded.collection, excluded.owner, excluded.embedding)
"""
_NEAREST = """
    SELECT id, 1 - (embedding <=> l2_normalize($3::real[]::vector)::halfvec) FROM {table}
    WHERE tenant = $1 AND collection = $2 AND ($5::bigint[] IS NULL OR id = ANY ($5))
    ORDER BY {order} LIMIT $4
"""
_BY_INDEX = "embedding <=> l2_normalize($3::real[]::vector)::halfvec"
_TABLES = """
    SELECT tablename FROM pg_tables
    WHERE schemaname = current_schema() AND tablename ~ '^vectors_[0-9]+$'
"""
_ERASE = """
    DELETE FROM {table}
    WHERE tenant = $1 AND owner = coalesce($2, owner) AND collection = coalesce($3, collection)
"""


class PgVector:
    is_shared = True

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def put(self, place: Place, vectors: Mapping[int, Vector]) -> None:
        table = _table(place.model)
        rows = [(n, place.tenant, place.collection, place.user, v) for n, v in vectors.items()]
        with reachable():
            if rows and not await self._pool.fetchval("SELECT to_regclass($1)", table):
                await self._create(table, len(rows[0][-1]))
        if rows:
            async with self._session() as db:
                await db.executemany(_PUT.format(table=table), sorted(rows))

    async def nearest(
        self, place: Place, vector: Vector, limit: int, among: Collection[int] | None = None
    ) -> Scores:
        ids = None if among is None else list(among)
        values = place.tenant, place.collection, vector, limit, ids
        rows = []
        with suppress(asyncpg.UndefinedTableError, asyncpg.UndefinedObjectError):
            async with self._session() as db:
                # The index gives up on a filter that few rows pass. Those few are then scanned.
                for order in (_BY_INDEX, "2 DESC"):
                    query = _NEAREST.format(table=_table(place.model), order=order)
                    if len(rows := await db.fetch(query, *values)) == limit:
                        break
        return {row[0]: row[1] for row in rows}

    async def ids(self, place: Place) -> set[int]:
        query = f"SELECT id FROM {_table(place.model)} WHERE tenant = $1 AND collection = $2"
        with suppress(asyncpg.UndefinedTableError), reachable():
            return {row[0] for row in await self._pool.fetch(query, place.tenant, place.collection)}
        return set()

    async def remove(self, place: Place, ids: Collection[int]) -> None:
        with suppress(asyncpg.UndefinedTableError), reachable():
            await self._pool.execute(
                f"DELETE FROM {_table(place.model)}"
                " WHERE tenant = $1 AND collection = $2 AND id = ANY ($3)",
                place.tenant,
                place.collection,
                list(ids),
            )

    async def erase(
        self, tenant: str, *, user: str | None = None, collection: int | None = None
    ) -> None:
        with reachable():
            for (table,) in await self._pool.fetch(_TABLES):
                with suppress(asyncpg.UndefinedTableError):
                    await self._pool.execute(_ERASE.format(table=table), tenant, user, collection)

    async def drop_model(self, model: int) -> None:
        with reachable():
            await self._pool.execute(f"DROP TABLE IF EXISTS {_table(model)}")

    async def aclose(self) -> None:
        """The pool is the service's."""

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[Connection]:
        with reachable():
            async with self._pool.acquire() as db, db.transaction():
                await db.execute(_SESSION)
                yield db  # type: ignore[misc]

    async def _create(self, table: str, dimension: int) -> None:
        try:
            async with self._pool.acquire() as db, db.transaction():
                await db.execute("SELECT pg_advisory_xact_lock(hashtext('memory pgvector'))")
                await db.execute("CREATE EXTENSION IF NOT EXISTS vector")
                await db.execute(_SESSION)
                await db.execute(_CREATE.format(table=table, dimension=dimension))
        except (
            asyncpg.FeatureNotSupportedError,
            asyncpg.UndefinedFileError,
            asyncpg.SyntaxOrAccessError,
            asyncpg.ProgramLimitExceededError,
        ) as error:
            raise ConfigError(
                'memory.vector_store = "pgvector" needs the extension, 0.8 or later, and a model '
                f"of at most 4,000 dimensions. Postgres says: {error.args[0]}"
            ) from None


def _table(model: int) -> str:
    return f"vectors_{model:d}"
