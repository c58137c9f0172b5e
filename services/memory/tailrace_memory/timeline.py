"""Facts and episodes in Postgres: adding them, superseding them, and removing them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import asyncpg

from tailrace.errors import InvalidInput, RequestError
from tailrace.memory.memory_ports import GraphStore
from tailrace.postgres import Connection, Pool
from tailrace_memory import catalogue, documents
from tailrace_memory.catalogue import Collection
from tailrace_memory.graph import identity
from tailrace_memory.spans import Ending, Span, Statement, spans_of
from tailrace_memory.writes import person_of, shelf_of
from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode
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
from tailrace_schemas.retrieval import Document
from tailrace_schemas.retrieval_calls import CollectionKey, Scope

_COLLECTION = "_memories"
"""No caller can give a collection this name."""

SELECT = """
    SELECT m.id, kind, body, subject, predicate, object, valid_from, valid_until, superseded_by,
        run, m.source, trusted, stated_at,
        CASE WHEN (SELECT user_id = '' FROM collections WHERE id = $1) THEN person END AS author
    FROM memories m JOIN documents d USING (collection, id) WHERE collection = $1
"""
_ADD_EPISODE = """
    INSERT INTO memories (collection, id, tenant, person, kind, claim, valid_from, stated_at,
        run, source, trusted)
    VALUES ($1, $2, $3, $4, 'episode', $2, $5, $5, $6, $7, $8)
"""
_STATE = """
    INSERT INTO statements
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)
"""
# The rest of a slot matters only if something in it excludes the others.
_RIVALS = """
    SELECT * FROM statements WHERE collection = $1 AND (claim = $2 OR slot = (
        SELECT slot FROM statements WHERE collection = $1 AND slot = $3 AND NOT many LIMIT 1))
"""
_ENDINGS = """
    SELECT claim, valid_from, valid_until, successor FROM endings
    WHERE collection = $1 AND claim = ANY ($2) ORDER BY valid_from, successor
"""
_FACTS = """
    SELECT statement, id, valid_from, valid_until, superseded_by, stated_at FROM memories
    WHERE collection = $1 AND claim = ANY ($2) ORDER BY valid_from, id
"""
_PUT_FACT = """
    INSERT INTO memories
    SELECT collection, $3, $8, person, 'fact', subject, predicate, object, slot, claim,
        $4, $5, $6, $7, run, source, trusted, id
    FROM statements WHERE collection = $1 AND id = $2
    ON CONFLICT (collection, id) DO UPDATE
    SET valid_from = $4, valid_until = $5, superseded_by = $6, stated_at = $7
"""
# An id that was given out stays good when its fact has merged with another.
_NAMED = """
    SELECT claim, slot, person FROM statements WHERE collection = $1 AND id = ANY ($2)
    UNION SELECT claim, slot, person FROM memories WHERE collection = $1 AND id = ANY ($2)
"""
_CHOSEN = f"""
    collection = $1 AND person = coalesce($3, person)
    AND ($2::text[] IS NULL OR (claim, person) IN (SELECT claim, person FROM ({_NAMED}) named))
"""
# What the removed statements superseded stays ended.
_REMOVE = f"""
    WITH unsaid AS (DELETE FROM statements WHERE {_CHOSEN} RETURNING *),
    gone AS (SELECT id FROM memories WHERE {_CHOSEN}),
    ended AS (
        INSERT INTO endings
        SELECT $1, m.claim, m.valid_until, (
            SELECT valid_until FROM unsaid u WHERE u.claim = heir.claim
                AND u.valid_from <= m.valid_until AND coalesce(u.valid_until > m.valid_until, true)
            ORDER BY valid_until DESC LIMIT 1)
        FROM memories m JOIN memories heir ON (heir.collection, heir.id) = ($1, m.superseded_by)
        WHERE m.collection = $1 AND heir.id IN (TABLE gone) AND m.id NOT IN (TABLE gone)
    )
    DELETE FROM documents WHERE collection = $1 AND id IN (TABLE gone) RETURNING id
"""
_DROP_IDLE_ENDINGS = """
    DELETE FROM endings e WHERE collection = $1
        AND NOT EXISTS (SELECT FROM statements WHERE collection = $1 AND claim = e.claim)
"""
_EXCESS = """
    SELECT id FROM memories WHERE collection = $1 AND kind = $2 ORDER BY valid_from DESC OFFSET $3
"""


def key_of(scope: Scope) -> CollectionKey:
    return CollectionKey(scope, _COLLECTION)


def recollection(row: asyncpg.Record, score: float = 0.0) -> Recollection:
    return Recollection(*row[:9], Provenance(*row[9:12]), score, row["author"] or "")  # type: ignore[call-arg]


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
        # This holds the collection, so that no other write settles the same facts meanwhile.
        await catalogue.next_revision(self.db, self.collection)
        ids = []
        for place, memory in enumerate(memories):
            new = f"m_{names.digest(self.write.id, str(self.now), str(place))[:12]}"
            if isinstance(memory, Fact):
                ids.append(await self._fact(new, memory, place))
            else:
                ids.append(await self._episode(new, memory))
        await self._keep_within_limits()
        return ids

    async def _episode(self, id: str, episode: Episode) -> str:
        write, origin = self.write, self.write.provenance
        await documents.add(self.db, self.collection, self.model, Document(id, episode.text))
        await self.db.execute(
            _ADD_EPISODE,
            *(self.collection.id, id, write.scope.tenant, person_of(write), episode.at or self.now),
            *(origin.run, origin.source, origin.trusted),
        )
        return id

    async def _fact(self, id: str, fact: Fact, place: int) -> str:
        db, collection, origin = self.db, self.collection.id, self.write.provenance
        begins, ends = fact.valid_from or self.now, fact.valid_until
        if ends is not None and ends <= begins:
            raise InvalidInput("A fact whose valid_until has passed needs a valid_from.")
        slot = identity(fact.subject, fact.predicate) if fact.subject and fact.predicate else None
        claim = identity(slot, fact.object) if slot and fact.object else identity(fact.text)
        await db.execute(
            _STATE,
            *(collection, id, claim, person_of(self.write), origin.trusted, fact.many),
            *(begins, ends, self.write.caused_at, place, slot, fact.text),
            *(fact.subject, fact.predicate, fact.object, origin.run, origin.source),
        )
        named = await db.fetch(_NAMED, collection, fact.replaces) if fact.replaces else []
        kept = (await self._settle(claim, slot))[id]
        for other, its_slot in {(row["claim"], row["slot"]) for row in named} - {(claim, slot)}:
            ending = "INSERT INTO endings VALUES ($1, $2, $3, $4, $5)"
            await db.execute(ending, collection, other, begins, ends, kept)
            await self._settle(other, its_slot)
        return kept

    async def _settle(self, claim: str, slot: str | None) -> dict[str, str]:
        """Bring a claim and its rivals into line with their statements. Gives each one's fact."""
        db, collection = self.db, self.collection.id
        said = {row["id"]: row for row in await db.fetch(_RIVALS, collection, claim, slot)}
        claims = list({row["claim"] for row in said.values()})
        endings = [Ending(*row) for row in await db.fetch(_ENDINGS, collection, claims)]
        spans = spans_of((Statement(*row[1:10]) for row in said.values()), endings)
        stored = {row["id"]: row for row in await db.fetch(_FACTS, collection, claims)}
        named = _named(spans, stored, str(self.now))

        if merged := list(stored.keys() - {fact for _, fact in named.values()}):
            await catalogue.next_revision(db, self.collection)
            query = "DELETE FROM documents WHERE collection = $1 AND id = ANY ($2)"
            await db.execute(query, collection, merged)
            await catalogue.note_removal(db, self.collection)
            await self.graph.remove(shelf_of(self.write.scope), merged)
        for span, (statement, fact) in named.items():
            heir = named[span.successor][1] if isinstance(span.successor, Span) else span.successor
            stated_at = max(each.valid_from for each in span.statements.values())
            row = statement, fact, span.valid_from, span.valid_until, heir, stated_at
            if fact not in stored:
                text = Document(fact, said[statement]["body"])
                await documents.add(db, self.collection, self.model, text)
            elif tuple(stored[fact]) == row:
                continue
            elif span.valid_until not in (None, stored[fact]["valid_until"]):
                self.superseded += [fact] if heir or span.valid_from == span.valid_until else []
            await db.execute(_PUT_FACT, collection, *row, self.write.scope.tenant)
            await self._relate(fact, said[statement], span)
        return {each: named[span][1] for span in reversed(spans) for each in span.statements}

    async def _relate(self, id: str, said: asyncpg.Record, span: Span) -> None:
        if said["slot"]:
            parts = said["subject"], said["predicate"], said["object"]
            relation = Relation(id, *parts, span.valid_from, span.valid_until)
            await self.graph.put(shelf_of(self.write.scope), said["person"], relation)

    async def _keep_within_limits(self) -> None:
        if await self.db.fetch(_EXCESS, self.collection.id, "fact", MAX_MEMORIES):
            message = f"A scope holds at most {MAX_MEMORIES:,} facts. Forget some first."
            raise RequestError(message, code=ErrorCode.TOO_LARGE)
        if oldest := await self.db.fetch(_EXCESS, self.collection.id, "episode", MAX_MEMORIES):
            await remove(self.db, self.collection, [row[0] for row in oldest], None)


def _named(
    spans: Sequence[Span], stored: Mapping[str, asyncpg.Record], salt: str
) -> dict[Span, tuple[str, str]]:
    """The statement that words each span, and its id: those of a stored fact, if one fits."""
    free: dict[str, list[str]] = {}
    for fact, row in stored.items():
        free.setdefault(row["statement"], []).append(fact)
    named, taken = {}, set(stored)
    for span in spans:
        alike = (each.id for each in span.statements.values() if each.voice == span.first.voice)
        if known := next((each for each in alike if free.get(each)), None):
            named[span] = known, free[known].pop(0)
            continue
        fact = span.first.id
        while fact in taken:
            fact = f"m_{names.digest(fact, salt)[:12]}"
        taken.add(fact)
        named[span] = span.first.id, fact
    return named


async def remove(
    db: Connection, collection: Collection, ids: Sequence[str] | None, person: str | None
) -> list[str]:
    """Those that there were. None, for the ids or the person, stands for any.

    A fact goes with every other time that the same person stated it.
    """
    await catalogue.next_revision(db, collection)
    rows = await db.fetch(_REMOVE, collection.id, ids, person)
    await db.execute(_DROP_IDLE_ENDINGS, collection.id)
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
