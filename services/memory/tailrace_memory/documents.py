"""Documents and their chunks in Postgres."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b

import msgspec

from tailrace.errors import NotFound
from tailrace.memory.citations import cite
from tailrace.memory.retrieval_ports import Scores
from tailrace.postgres import Connection, Pool
from tailrace_memory import catalogue
from tailrace_memory.catalogue import Collection
from tailrace_memory.chunking import Chunk, chunks_of, remarks_of, with_context
from tailrace_schemas import names
from tailrace_schemas.retrieval import (
    Condition,
    Document,
    DocumentList,
    DocumentPage,
    DocumentSummary,
    Hit,
    Range,
    Stored,
)

type _ChunkRow = tuple[str, int, str, str, str, bytes]

_COMPARISONS = {"gt": ">", "gte": ">=", "lt": "<", "lte": "<="}

_SAVE_DOCUMENTS = """
    INSERT INTO documents
    SELECT $1, * FROM unnest(
        $2::text[], $3::text[], $4::text[], $5::int[], $6::text[], $7::jsonb[], $8::text[],
        $9::text[]
    )
    ON CONFLICT (collection, id) DO UPDATE
    SET (title, body, characters, format, metadata, source, digest, updated_at) = (
        excluded.title, excluded.body, excluded.characters, excluded.format, excluded.metadata,
        excluded.source, excluded.digest, now()
    )
"""
# One statement, so that a new chunk can still take the vector of the one that it replaces.
_SAVE_CHUNKS = """
    WITH gone AS (
        DELETE FROM chunks WHERE collection = $1 AND document = ANY ($4) RETURNING id
    ), made AS (
        INSERT INTO chunks
            (collection, revision, model, vector, document, start, digest, section, body, terms)
        SELECT $1, $2, coalesce(alike.model, 0), alike.vector, new.*
        FROM unnest($5::text[], $6::int[], $7::text[], $8::text[], $9::text[], $10::bytea[])
            AS new (document, start, digest, section, body, terms)
        LEFT JOIN LATERAL cached_vector(new.digest, $3) alike ON true
    )
    SELECT EXISTS (SELECT FROM gone)
"""
_HITS = """
    SELECT c.id, c.document, c.body, c.start, d.title, c.section, d.metadata
    FROM chunks c, LATERAL (
        SELECT title, metadata FROM documents WHERE collection = c.collection AND id = c.document
        OFFSET 0
    ) d
    WHERE c.id = ANY ($2) AND c.collection + 0 = $1  -- By the key, even with no statistics yet.
"""


async def save(
    pool: Pool, collection: Collection, model: int, documents: Sequence[Document]
) -> Stored:
    """Replace the documents that have changed, each with all of its chunks, at one moment."""
    digests = {document.id: _digest(document) for document in documents}
    query = "SELECT id, digest FROM documents WHERE collection = $1 AND id = ANY ($2)"
    before = {row[0]: row[1] for row in await pool.fetch(query, collection.id, list(digests))}
    changed = {d.id: d for d in documents if before.get(d.id) != digests[d.id]}
    if changed:
        chunks = await asyncio.to_thread(_chunk_rows, collection.scope.tenant, changed.values())
        async with pool.acquire() as db, db.transaction():
            await _write(db, collection, model, list(changed.values()), chunks)  # type: ignore[arg-type]
    replaced = len(changed.keys() & before)
    return Stored(len(changed) - replaced, replaced, len(digests) - len(changed))


async def add(db: Connection, collection: Collection, model: int, document: Document) -> None:
    """One memory, within the caller's transaction.

    It is indexed whole and by its sentences, since the vector of the whole hardly shows an aside.
    """
    cuts = dict.fromkeys([*chunks_of(document.text, "text"), *remarks_of(document.text)])
    chunks = [_chunk_row(collection.scope.tenant, document, cut) for cut in cuts]
    await _write(db, collection, model, [document], chunks)


async def _write(
    db: Connection,
    collection: Collection,
    model: int,
    documents: Sequence[Document],
    chunks: Sequence[_ChunkRow],
) -> None:
    rows = [
        (d.id, d.title, d.text, len(d.text), d.format, _json(d.metadata), d.source, _digest(d))
        for d in documents
    ]
    ids, columns = [d.id for d in documents], list(zip(*chunks, strict=True)) or [()] * 6
    revision = await catalogue.next_revision(db, collection)
    await db.execute(_SAVE_DOCUMENTS, collection.id, *zip(*rows, strict=True))
    if await db.fetchval(_SAVE_CHUNKS, collection.id, revision, model, ids, *columns):
        await catalogue.note_removal(db, collection)


def _digest(document: Document) -> str:
    return blake2b(msgspec.json.encode(document, order="sorted"), digest_size=16).hexdigest()


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _chunk_rows(tenant: str, documents: Iterable[Document]) -> list[_ChunkRow]:
    rows = []
    for document in documents:
        title_alone = [Chunk(0, 0, "")] if (document.title or "").strip() else []
        for chunk in chunks_of(document.text, document.format) or title_alone:
            rows.append(_chunk_row(tenant, document, chunk))
    return rows


def _chunk_row(tenant: str, document: Document, chunk: Chunk) -> _ChunkRow:
    from tailrace_memory.keywords import packed_terms  # NumPy is loaded on first use.

    body = document.text[chunk.start : chunk.end]
    indexed = with_context(document.title, chunk.section, body)
    digest = names.digest(tenant, indexed)
    return document.id, chunk.start, digest, chunk.section, body, packed_terms(indexed)


async def remove(pool: Pool, collection: Collection, ids: Sequence[str]) -> int:
    async with pool.acquire() as proxy, proxy.transaction():
        db: Connection = proxy  # type: ignore[assignment]
        await catalogue.next_revision(db, collection)
        query = "DELETE FROM documents WHERE collection = $1 AND id = ANY ($2) RETURNING id"
        if removed := await db.fetch(query, collection.id, ids):
            await catalogue.note_removal(db, collection)
    return len(removed)


async def fetch(pool: Pool, collection: Collection, id: str) -> Document:
    row = await pool.fetchrow(
        "SELECT body, title, format, metadata, source FROM documents"
        " WHERE collection = $1 AND id = $2",
        collection.id,
        id,
    )
    if row is None:
        raise NotFound(f"Collection {collection.name!r} has no document {id[:200]!r}.")
    text, title, form, metadata, source = row
    return Document(id, text, title, form, msgspec.json.decode(metadata), source)


async def page(pool: Pool, collection: Collection, wanted: DocumentPage) -> DocumentList:
    rows = await pool.fetch(
        "SELECT id, title, source, characters, updated_at FROM documents"
        " WHERE collection = $1 AND id > $2 ORDER BY id LIMIT $3",
        collection.id,
        wanted.after or "",
        wanted.limit + 1,
    )
    documents = [DocumentSummary(*row) for row in rows[: wanted.limit]]
    return DocumentList(documents, documents[-1].id if len(rows) > wanted.limit else None)


async def matching(pool: Pool, collection: Collection, where: Mapping[str, Condition]) -> list[int]:
    """The chunks of the documents whose metadata meets every condition."""
    values: list[object] = [collection.id]
    tests = ["d.collection = $1"]

    def given(value: object, kind: str) -> str:
        values.append(value)
        return f"${len(values)}::{kind}"

    for key, condition in where.items():
        field = f"(metadata -> {given(key, 'text')})"
        if isinstance(condition, Range):
            tests.append(f"{field} IS NOT NULL")
            for name, operator in _COMPARISONS.items():
                if (limit := getattr(condition, name)) is not None:
                    bound = given(_json(limit), "jsonb")
                    tests.append(f"jsonb_typeof({field}) = jsonb_typeof({bound})")
                    tests.append(f"{field} {operator} {bound}")
        else:  # A list in the metadata contains each of its members.
            any_of = condition if isinstance(condition, list) else [condition]
            tests.append(f"{field} @> ANY ({given(list(map(_json, any_of)), 'jsonb[]')})")
    query = (
        "SELECT array_agg(c.id) FROM documents d"
        " JOIN chunks c ON (c.collection, c.document) = (d.collection, d.id)"
        f" WHERE {' AND '.join(tests)}"
    )
    return await pool.fetchval(query, *values) or []


async def hits(pool: Pool, collection: Collection, scores: Scores) -> list[Hit]:
    """In the order of the scores, without any chunk that has gone since it was scored."""
    found = {}
    for chunk, document, text, start, title, section, metadata in await pool.fetch(
        _HITS, collection.id, list(scores)
    ):
        span = start, start + len(text)
        about = title, section, msgspec.json.decode(metadata)
        found[chunk] = Hit(document, text, scores[chunk], *span, cite(document, *span), *about)
    return [found[chunk] for chunk in scores if chunk in found]
