"""The collections in Postgres, and the model that their vectors are to be of."""

from collections.abc import Sequence
from dataclasses import dataclass

import asyncpg

from tailrace.errors import ConfigError, NotFound
from tailrace.memory.retrieval_ports import Place, Vector
from tailrace.postgres import Connection, Pool
from tailrace_schemas import names
from tailrace_schemas.retrieval import CollectionList, CollectionSummary
from tailrace_schemas.retrieval_calls import CollectionKey, Scope

_COLUMNS = "id, revision, removed_at, name, tenant, user_id, agent, project"
_IN_SCOPE = "tenant = $1 AND user_id = $2 AND agent = $3 AND project = $4"
_SUMMARIES = f"""
    SELECT name, (SELECT count(*) FROM documents WHERE collection = c.id), counted.*
    FROM collections c, LATERAL (
        SELECT count(*), count(*) FILTER (WHERE model <> $5) FROM chunks WHERE collection = c.id
    ) counted
    WHERE {_IN_SCOPE} AND NOT starts_with(name, '_') ORDER BY name
"""
_CHOOSE = """
    INSERT INTO models (name, chosen_at) VALUES ($1, clock_timestamp())
    ON CONFLICT (name) DO UPDATE SET chosen_at = excluded.chosen_at RETURNING id
"""


@dataclass(frozen=True, slots=True)
class Collection:
    """As it was when it was read. Its id is never used again."""

    id: int
    revision: int
    removed_at: int
    name: str
    scope: Scope

    @classmethod
    def of(cls, row: asyncpg.Record) -> "Collection":
        return cls(row[0], row[1], row[2], row[3], Scope(*row[4:]))

    def place(self, model: int) -> Place:
        scope = self.scope
        return Place(
            model, scope.tenant, self.id, scope.user and user_tag(scope.tenant, scope.user)
        )


def user_tag(tenant: str, user: str) -> str:
    return names.digest(tenant, user)


def _values(scope: Scope) -> tuple[str, str, str, str]:
    return scope.tenant, scope.user, scope.agent, scope.project


def _missing(name: str) -> NotFound:
    return NotFound(f"There is no collection named {name!r}.")


async def find(pool: Pool | Connection, key: CollectionKey) -> Collection:
    query = f"SELECT {_COLUMNS} FROM collections WHERE {_IN_SCOPE} AND name = $5"
    row = await pool.fetchrow(query, *_values(key.scope), key.name)
    if row is None:
        raise _missing(key.name)
    return Collection.of(row)


async def find_or_create(pool: Pool | Connection, key: CollectionKey) -> Collection:
    try:
        return await find(pool, key)
    except NotFound:
        await pool.execute(
            "INSERT INTO collections (tenant, user_id, agent, project, name)"
            " VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
            *_values(key.scope),
            key.name,
        )
    return await find(pool, key)


async def by_ids(pool: Pool, ids: Sequence[int]) -> dict[int, Collection]:
    rows = await pool.fetch(f"SELECT {_COLUMNS} FROM collections WHERE id = ANY ($1)", ids)
    return {row["id"]: Collection.of(row) for row in rows}


async def summaries(pool: Pool, scope: Scope, model: int) -> CollectionList:
    rows = await pool.fetch(_SUMMARIES, *_values(scope), model)
    return CollectionList([CollectionSummary(*row) for row in rows])


async def next_revision(db: Connection, collection: Collection) -> int:
    """Begins every write, and keeps other writers out until the transaction ends."""
    query = "UPDATE collections SET revision = revision + 1 WHERE id = $1 RETURNING revision"
    revision: int | None = await db.fetchval(query, collection.id)
    if revision is None:
        raise _missing(collection.name)
    return revision


async def note_removal(db: Connection, collection: Collection) -> None:
    await db.execute("UPDATE collections SET removed_at = revision WHERE id = $1", collection.id)


async def delete(pool: Pool, collection: Collection) -> int:
    """Return how many documents it had."""
    query = """
        WITH gone AS (DELETE FROM collections WHERE id = $1)
        SELECT count(*) FROM documents WHERE collection = $1
    """
    return int(await pool.fetchval(query, collection.id, timeout=3600))


async def delete_all(pool: Pool, tenant: str, user: str | None) -> int:
    """Return how many documents they had."""
    query = """
        WITH gone AS (
            DELETE FROM collections WHERE tenant = $1 AND user_id = coalesce($2, user_id)
            RETURNING id
        )
        SELECT count(*) FROM documents WHERE collection IN (SELECT id FROM gone)
    """
    return int(await pool.fetchval(query, tenant, user, timeout=3600))


class Model:
    """This replica's embedding model. The replica that started last decides which is in force."""

    def __init__(self, pool: Pool, id: int, name: str) -> None:
        self.id = id
        self.name = name
        self._pool = pool
        self._dimension: int | None = None

    @classmethod
    async def choose(cls, pool: Pool, name: str) -> "Model":
        return cls(pool, await pool.fetchval(_CHOOSE, name), name)

    async def is_in_force(self, db: Connection | Pool) -> bool:
        chosen: int = await db.fetchval("SELECT id FROM models ORDER BY chosen_at DESC LIMIT 1")
        return chosen == self.id

    async def require_fit(self, vectors: Sequence[Vector]) -> None:
        """A server may put another model behind the same name."""
        for vector in vectors:
            self._dimension = self._dimension or await self._pool.fetchval(
                "UPDATE models SET dimension = coalesce(dimension, $2) WHERE id = $1"
                " RETURNING dimension",
                self.id,
                len(vector),
            )
            if len(vector) != self._dimension:
                raise ConfigError(
                    f"{self.name} gave a vector of {len(vector)} dimensions, but the stored ones "
                    f"have {self._dimension}. Give a new model a new memory.embeddings.model."
                )
