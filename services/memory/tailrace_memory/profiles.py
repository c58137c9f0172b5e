"""Profiles in Postgres. Each field is a row, since each has its own author and provenance."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tailrace.errors import RequestError
from tailrace.memory.memory_ports import Held, Shelf
from tailrace.postgres import Connection, Pool, rows_in
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.remembering import MAX_VALUE_BYTES

_PUT = """
    INSERT INTO profile_fields SELECT $1, name, $2, $3, value, $4
    FROM unnest($5::text[], $6::text[]) AS given (name, value)
    ON CONFLICT (scope, name) DO UPDATE
    SET (person, value, trusted) = (excluded.person, excluded.value, excluded.trusted)
"""
_SIZE = "SELECT sum(octet_length(name) + octet_length(value)) FROM profile_fields WHERE scope = $1"


async def read(pool: Pool, shelf: Shelf) -> dict[str, Held]:
    query = "SELECT name, value, person, trusted FROM profile_fields WHERE scope = $1"
    return {
        name: Held(msgspec.json.decode(value), person, trusted)
        for name, value, person, trusted in await pool.fetch(query, shelf.scope)
    }


async def change(
    db: Connection, shelf: Shelf, person: str, trusted: bool, fields: Mapping[str, Any]
) -> None:
    kept = {name: msgspec.json.encode(v).decode() for name, v in fields.items() if v is not None}
    query = "DELETE FROM profile_fields WHERE scope = $1 AND name = ANY ($2)"
    await db.execute(query, shelf.scope, list(fields.keys() - kept))
    await db.execute(
        _PUT, shelf.scope, shelf.tenant, person, trusted, list(kept), list(kept.values())
    )
    if (await db.fetchval(_SIZE, shelf.scope) or 0) > MAX_VALUE_BYTES:
        message = f"The profile would pass its limit of {MAX_VALUE_BYTES >> 10} KiB."
        raise RequestError(message, code=ErrorCode.TOO_LARGE)


async def clear(db: Connection, shelf: Shelf, person: str | None) -> int:
    query = "DELETE FROM profile_fields WHERE scope = $1 AND person = coalesce($2, person)"
    return len(await db.fetch(f"{query} RETURNING 1", shelf.scope, person))


async def erase(pool: Pool, tenant: str, person: str | None) -> int:
    query = "DELETE FROM profile_fields WHERE tenant = $1 AND person = coalesce($2, person)"
    return rows_in(await pool.execute(query, tenant, person))
