"""Facts and episodes in Postgres: adding them, superseding them, and removing them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

import asyncpg

from tailrace.errors import InvalidInput, RequestError
from tailrace.memory.memory_ports import GraphStore
from tailrace.postgres import Connection, Pool
from tailrace_memory import catalogue, documents
from tailrace_memory.catalogue import Collection
from tailrace_memory.graph import identity
from tailrace_memory.writes import person_of, shelf_of
from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.memory import Document
from tailrace_schemas.memory_calls import CollectionKey, Scope
from tailrace_schemas.remembering import (
    MAX_MEMORIES,
    Episode,
    Fact,
    Page,
    Provenance,
    Recollection,
    Recollections,
    Relation,
)
from tailrace_schemas.remembering_calls import Write

_COLLECTION = "_memories"
"""No caller can give a collection this name."""

SELECT = """
    SELECT m.id, kind, body, subject, predicate, object, valid_from, valid_until, superseded_by,
        run, m.source, trusted, stated_at
    FROM memories m JOIN documents d USING (collection, id) WHERE collection = $1
"""
_INSERT = """
    INSERT INTO memories
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)
"""
_HOLDS = "valid_from <= $2 AND coalesce(valid_until > $2, true)"
# Another person's is not taken for the same, or erasing them would take this one's away too.
_RESTATE = f"""
    UPDATE memories SET stated_at = greatest(stated_at, $2)
    WHERE collection = $1 AND {_HOLDS} AND claim = $3 AND person = $4
        AND (trusted OR NOT $5) AND ($6::timestamptz IS NULL OR valid_until = $6)
    RETURNING id
"""
_SUPERSEDE = f"""
    UPDATE memories SET valid_until = $2, superseded_by = $3
    WHERE collection = $1 AND kind = 'fact' AND {_HOLDS} AND id <> $3
        AND (id = ANY ($4) OR (slot = $5 AND claim <> $6))
    RETURNING id
"""
_SUCCESSOR = """
    SELECT valid_from, id FROM memories
    WHERE collection = $1 AND valid_from > $2 AND valid_from < coalesce($5::timestamptz, 'infinity')
        AND slot = $3 AND claim <> $4
    ORDER BY valid_from LIMIT 1
"""
_EXCESS = """
    SELECT id FROM memories WHERE collection = $1 AND kind = $2 ORDER BY valid_from DESC OFFSET $3
"""


def key_of(scope: Scope) -> CollectionKey:
    return CollectionKey(scope, _COLLECTION)


def recollection(row: asyncpg.Record, score: float = 0.0) -> Recollection:
    return Recollection(*row[:9], Provenance(*row[9:12]), score)  # type: ignore[call-arg]


@dataclass(slots=True)
class Adding:
    """One write's changes, within its transaction."""

    db: Connection
    graph: GraphStore
    collection: Collection
    model: int
    write: Write
    now: datetime
    superseded: list[str] = field(default_factory=list)

    async def add(self, memories: Sequence[Fact | Episode]) -> list[str]:
        ids = []
        for place, memory in enumerate(memories):
            new = f"m_{names.digest(self.write.id, str(self.now), str(place))[:12]}"
            if isinstance(memory, Fact):
                ids.append(await self._fact(new, memory))
            else:
                await self._insert(new, memory, None, new, memory.at or self.now)
                ids.append(new)
        await self._keep_within_limits()
        return ids

    async def _fact(self, id: str, fact: Fact) -> str:
        db, collection, write = self.db, self.collection.id, self.write
        begins, ends, successor = fact.valid_from or self.now, fact.valid_until, None
        if ends is not None and ends <= begins:
            raise InvalidInput("A fact whose valid_until has passed needs a valid_from.")
        slot = identity(fact.subject, fact.predicate) if fact.subject and fact.predicate else None
        claim = identity(slot, fact.object) if slot and fact.object else identity(fact.text)
        rivals = None if fact.many else slot
        same = claim, person_of(write), write.provenance.trusted, ends
        kept: str = await db.fetchval(_RESTATE, collection, begins, *same) or id
        if kept == id:
            # It may be older than one that contradicts it and was written first.
            if later := await db.fetchrow(_SUCCESSOR, collection, begins, rivals, claim, ends):
                ends, successor = later
            await self._insert(id, fact, slot, claim, begins, ends, successor)
            if fact.subject and fact.predicate and fact.object:
                stated = Relation(id, fact.subject, fact.predicate, fact.object, begins, ends)
                await self.graph.put(shelf_of(write.scope), person_of(write), stated)
        if rivals or fact.replaces:
            rows = await db.fetch(
                _SUPERSEDE, collection, begins, kept, fact.replaces, rivals, claim
            )
            if ended := [row[0] for row in rows]:
                await self.graph.end(shelf_of(write.scope), ended, begins)
                self.superseded += ended
        return kept

    async def _insert(
        self,
        id: str,
        memory: Fact | Episode,
        slot: str | None,
        claim: str,
        begins: datetime,
        ends: datetime | None = None,
        successor: str | None = None,
    ) -> None:
        write, origin = self.write, self.write.provenance
        what: tuple[str | None, ...] = "episode", None, None, None
        if isinstance(memory, Fact):
            what = "fact", memory.subject, memory.predicate, memory.object
        await documents.add(self.db, self.collection, self.model, Document(id, memory.text))
        await self.db.execute(
            _INSERT,
            *(self.collection.id, id, write.scope.tenant, person_of(write), *what, slot, claim),
            *(begins, ends, successor, begins, origin.run, origin.source, origin.trusted),
        )

    async def _keep_within_limits(self) -> None:
        if await self.db.fetch(_EXCESS, self.collection.id, "fact", MAX_MEMORIES):
            message = f"A scope holds at most {MAX_MEMORIES:,} facts. Forget some first."
            raise RequestError(message, code=ErrorCode.TOO_LARGE)
        if oldest := await self.db.fetch(_EXCESS, self.collection.id, "episode", MAX_MEMORIES):
            await remove(self.db, self.collection, [row[0] for row in oldest], None)


async def remove(
    db: Connection, collection: Collection, ids: Sequence[str] | None, person: str | None
) -> list[str]:
    """Those that there were. None, for the ids or the person, stands for any."""
    await catalogue.next_revision(db, collection)
    rows = await db.fetch(
        """
        DELETE FROM documents d USING memories m
        WHERE (d.collection, d.id) = (m.collection, m.id) AND m.collection = $1
            AND ($2::text[] IS NULL OR m.id = ANY ($2)) AND person = coalesce($3, person)
        RETURNING d.id
        """,
        collection.id,
        ids,
        person,
    )
    if rows:
        await catalogue.note_removal(db, collection)
    return [row[0] for row in rows]


async def written_in(pool: Pool, tenant: str, person: str | None) -> list[Collection]:
    query = """
        SELECT DISTINCT collection FROM memories WHERE tenant = $1 AND person = coalesce($2, person)
    """
    ids = [row[0] for row in await pool.fetch(query, tenant, person)]
    return list((await catalogue.by_ids(pool, ids)).values())


async def shared_with_removals(pool: Pool, tenant: str) -> list[Collection]:
    query = """
        SELECT id FROM collections
        WHERE tenant = $1 AND user_id = '' AND name = $2 AND removed_at > 0
    """
    ids = [row[0] for row in await pool.fetch(query, tenant, _COLLECTION)]
    return list((await catalogue.by_ids(pool, ids)).values())


async def page(pool: Pool, collection: Collection, wanted: Page) -> Recollections:
    query = f"{SELECT} AND id > $2 ORDER BY id LIMIT $3"
    rows = await pool.fetch(query, collection.id, wanted.after or "", wanted.limit + 1)
    found = [recollection(row) for row in rows[: wanted.limit]]
    return Recollections(found, found[-1].id if len(rows) > wanted.limit else None)
