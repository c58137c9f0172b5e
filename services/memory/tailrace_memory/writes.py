"""What every write to memory passes: the guardrail, the tombstones, and its receipt."""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import Any

import msgspec

from tailrace.door import screen
from tailrace.errors import Conflict, InvalidInput
from tailrace.memory.memory_ports import Shelf
from tailrace.ports import Guardrail
from tailrace.postgres import Connection, Pool, reachable
from tailrace_memory.catalogue import user_tag
from tailrace_memory.metering import AGENT
from tailrace_schemas import names
from tailrace_schemas.remembering_calls import Write
from tailrace_schemas.retrieval_calls import Scope

RECEIPTS_KEPT = timedelta(days=90)

# An erasure takes the first lock alone, and so waits for the writes that have passed its tombstone.
_LOCK = """
    SELECT pg_advisory_xact_lock_shared(hashtextextended('memory of ' || $1, 0)),
        pg_advisory_xact_lock(hashtextextended($2, 0))
"""
_LOCK_TENANT = "SELECT pg_advisory_xact_lock(hashtextextended('memory of ' || $1, 0))"
_STANDING = """
    SELECT (SELECT answer FROM receipts WHERE id = $5), EXISTS (
        SELECT FROM tombstones
        WHERE tenant = $1 AND person IN ('', $2) AND scope IN ('', $3) AND at > $4
    )
"""
_BURY = """
    INSERT INTO tombstones VALUES ($1, $2, $3, $4)
    ON CONFLICT (tenant, person, scope) DO UPDATE SET at = greatest(tombstones.at, excluded.at)
"""


def shelf_of(scope: Scope) -> Shelf:
    return Shelf(scope.tenant, names.digest(scope.tenant, scope.user, scope.agent, scope.project))


def tag_of(tenant: str, user: str) -> str:
    return user and user_tag(tenant, user)


def person_of(write: Write) -> str:
    return tag_of(write.scope.tenant, write.person)


async def redacted(guardrail: Guardrail, write: Write, value: Any) -> tuple[Any, tuple[str, ...]]:
    """A JSON value as it may be kept, and the kinds of thing that were taken out of it."""
    agent = write.agent or write.scope.agent or AGENT
    clean, verdict = await screen(guardrail, write.scope.tenant, agent, "memory_write", value)
    return clean, verdict.findings if verdict.action == "redact" else ()


async def require_harmless(guardrail: Guardrail, write: Write, labels: list[str]) -> None:
    """Names cannot be redacted, since two of them could then become one."""
    clean, found = await redacted(guardrail, write, labels)
    if clean != labels:
        kinds = ", ".join(found)
        raise InvalidInput(f"A name holds what memory may not keep ({kinds}). Choose another.")


def storable(text: str) -> str:
    return text.replace("\0", "\ufffd")


async def once[Answer](
    pool: Pool,
    write: Write,
    answer: type[Answer],
    change: Callable[[Connection], Awaitable[Answer]],
    *,
    only_removes: bool = False,
) -> Answer:
    """Make the change, unless it has been made. A scope's changes are made one at a time.

    The answer is kept for any repeat, so it must hold no text of anyone's.
    """
    shelf = shelf_of(write.scope)
    receipt = names.digest(shelf.scope, change.__name__, write.id)
    with reachable():
        async with pool.acquire() as proxy, proxy.transaction():
            db: Connection = proxy  # type: ignore[assignment]
            await db.execute(_LOCK, shelf.tenant, shelf.scope)
            [(earlier, is_late)] = await db.fetch(
                _STANDING, shelf.tenant, person_of(write), shelf.scope, write.caused_at, receipt
            )
            if is_late and not only_removes:
                raise Conflict("This memory was erased or cleared after the write was begun.")
            if earlier is not None:
                return msgspec.json.decode(earlier, type=answer)
            made = await change(db)
            kept = msgspec.json.encode(made).decode()
            await db.execute("INSERT INTO receipts VALUES ($1, $2)", receipt, kept)
            return made


async def mark_cleared(db: Connection, write: Write, person: str) -> None:
    shelf = shelf_of(write.scope)
    await db.execute(_BURY, shelf.tenant, person, shelf.scope, write.caused_at)


async def mark_erased(pool: Pool, tenant: str, person: str, at: datetime) -> None:
    """Once this returns, every earlier write has either been committed or will be refused."""
    async with pool.acquire() as db, db.transaction():
        await db.execute(_LOCK_TENANT, tenant)
        await db.execute(_BURY, tenant, person, "", at)


async def erased_since(pool: Pool, since: datetime) -> set[str]:
    """The tenants."""
    rows = await pool.fetch("SELECT tenant FROM tombstones WHERE scope = '' AND at >= $1", since)
    return {row[0] for row in rows}


async def drop_old_receipts(pool: Pool) -> None:
    await pool.execute("DELETE FROM receipts WHERE made_at < now() - $1::interval", RECEIPTS_KEPT)
