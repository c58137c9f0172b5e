"""The temporal graph in Postgres."""

import unicodedata
from collections.abc import Sequence
from datetime import datetime

from tailrace.memory.memory_ports import Shelf
from tailrace.postgres import Connection, Pool
from tailrace_schemas import names
from tailrace_schemas.remembering import Graph, Relation

_PUT = """
    INSERT INTO relations VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
    ON CONFLICT (scope, fact) DO UPDATE SET valid_from = $10, valid_until = $11
"""
_STEP = """
    SELECT head, tail, fact, subject, predicate, object, valid_from, valid_until FROM relations
    WHERE scope = $1 AND (head = ANY ($2) OR tail = ANY ($2)) AND fact <> ALL ($3)
        AND valid_from <= $4 AND coalesce(valid_until > $4, true)
    ORDER BY valid_from, fact LIMIT $5
"""


def identity(*labels: str) -> str:
    """The same for labels that differ only in case, spacing, underscores or a final stop."""
    folded = (unicodedata.normalize("NFKC", label).casefold().replace("_", " ") for label in labels)
    return names.digest(*(" ".join(label.split()).rstrip(".") for label in folded))


class PostgresGraph:
    def __init__(self, db: Connection | Pool) -> None:
        self._db = db

    async def put(self, shelf: Shelf, person: str, relation: Relation) -> None:
        await self._db.execute(
            _PUT,
            *(shelf.scope, relation.fact, shelf.tenant, person),
            *(identity(relation.subject), identity(relation.object)),
            *(relation.subject, relation.predicate, relation.object),
            *(relation.valid_from, relation.valid_until),
        )

    async def remove(self, shelf: Shelf, facts: Sequence[str]) -> None:
        query = "DELETE FROM relations WHERE scope = $1 AND fact = ANY ($2)"
        await self._db.execute(query, shelf.scope, facts)

    async def walk(
        self, shelf: Shelf, entity: str, depth: int, as_of: datetime, limit: int
    ) -> Graph:
        """A query for each step: a recursive one would visit every path, not every entity."""
        found: list[Relation] = []
        seen = frontier = {identity(entity)}
        for step in range(1, depth + 1):
            taken = [relation.fact for relation in found]
            room = limit - len(found)
            rows = await self._db.fetch(_STEP, shelf.scope, list(frontier), taken, as_of, room + 1)
            found += [Relation(*row[2:], depth=step) for row in rows[:room]]  # type: ignore[misc]
            if len(rows) > room:
                return Graph(found, truncated=True)
            frontier = {end for row in rows for end in row[:2]} - seen
            if not frontier:
                break
            seen = seen | frontier
        return Graph(found)

    async def erase(self, tenant: str, person: str | None) -> None:
        query = "DELETE FROM relations WHERE tenant = $1 AND person = coalesce($2, person)"
        await self._db.execute(query, tenant, person)
