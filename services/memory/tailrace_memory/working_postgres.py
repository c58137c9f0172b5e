"""Working memory in Postgres."""

from collections.abc import Sequence
from datetime import timedelta

import msgspec

from tailrace.memory.memory_ports import Held, Shelf
from tailrace.postgres import Connection, Pool

_PUT = """
    INSERT INTO working VALUES ($1, $2, $3, $4, $5, $6, clock_timestamp() + $7)
    ON CONFLICT (scope, key) DO UPDATE SET (person, value, trusted, expires_at)
        = (excluded.person, excluded.value, excluded.trusted, excluded.expires_at)
"""
_READ = """
    SELECT key, value, person, trusted FROM working
    WHERE scope = $1 AND expires_at > clock_timestamp()
"""
_ERASE = """
    DELETE FROM working WHERE tenant = $1 AND person = coalesce($2, person)
    RETURNING expires_at > now()
"""


class PostgresWorking:
    def __init__(self, db: Connection | Pool) -> None:
        self._db = db

    async def put(self, shelf: Shelf, key: str, held: Held, seconds: float) -> None:
        value, life = msgspec.json.encode(held.value).decode(), timedelta(seconds=seconds)
        await self._db.execute(
            _PUT, shelf.scope, key, shelf.tenant, held.person, value, held.trusted, life
        )

    async def read(self, shelf: Shelf) -> dict[str, Held]:
        return {
            key: Held(msgspec.json.decode(value), person, trusted)
            for key, value, person, trusted in await self._db.fetch(_READ, shelf.scope)
        }

    async def remove(self, shelf: Shelf, keys: Sequence[str]) -> None:
        query = "DELETE FROM working WHERE scope = $1 AND key = ANY ($2)"
        await self._db.execute(query, shelf.scope, keys)

    async def erase(self, tenant: str, person: str | None) -> int:
        return sum(row[0] for row in await self._db.fetch(_ERASE, tenant, person))


async def drop_expired(pool: Pool) -> None:
    await pool.execute("DELETE FROM working WHERE expires_at < now()")
