"""Schedules in Postgres. Callers wrap these in `reachable`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime

import asyncpg
import msgspec
from msgspec import Struct, structs

from tailrace.postgres import Pool, rows_in
from tailrace_gateway.listing import Conditions
from tailrace_gateway.schedule_rights import Maker
from tailrace_gateway.timetable import Timetable
from tailrace_schemas.schedules import Firing, Missed, Overlap

CHANNEL = "tailrace_schedules"
"""Told `TENANT ID` of each schedule that a person makes, changes or deletes."""
FIRINGS_KEPT = 50

type Held = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]


class Row(Struct, frozen=True, kw_only=True):
    id: str
    tenant: str
    user_id: str
    name: str
    agent: str
    task: bytes = b""
    """Left out of a page."""
    redacted: tuple[str, ...]
    cron: str | None
    at: datetime | None
    timezone: str
    overlap: Overlap
    missed: Missed
    grace: float
    maker: bytes
    created_at: datetime
    revision: int = 0
    paused: bool = False
    stopped: bool = False
    reason: str = ""
    next_at: datetime | None
    finished_at: datetime | None = None
    last_run: str | None = None

    @property
    def timetable(self) -> Timetable:
        return Timetable(self.cron, self.at, self.timezone)

    @property
    def made_by(self) -> Maker:
        return msgspec.json.decode(self.maker, type=Maker)


_COLUMNS = Row.__struct_fields__
_SAVE = f"""
INSERT INTO schedules ({", ".join(_COLUMNS)})
VALUES ({", ".join(f"${n}" for n, _ in enumerate(_COLUMNS, 1))})
ON CONFLICT (id) DO UPDATE SET {", ".join(f"{each} = excluded.{each}" for each in _COLUMNS[1:])}
"""
_NAMED = "FROM schedules WHERE tenant = $1 AND user_id = $2 AND name = $3"
_COUNT_OPEN = """
SELECT count(*), count(*) FILTER (WHERE user_id = $2)
FROM schedules WHERE tenant = $1 AND finished_at IS NULL
"""
_FIRINGS = """
SELECT f.schedule, f.time, f.outcome, f.reason, f.code, f.run AS run_id, runs.status
FROM unnest($1::text[]) AS wanted (id), LATERAL (
    SELECT * FROM firings WHERE schedule = wanted.id ORDER BY time DESC LIMIT $2
) AS f LEFT JOIN runs ON runs.id = f.run
ORDER BY f.time DESC
"""
# A run that has begun is noted even if a person has changed the schedule meanwhile, and whatever
# a deposed leader made of the same time.
_RECORD = f"""
WITH noted AS (
    INSERT INTO firings SELECT id, $2, $3, $4, $5, $6 FROM schedules WHERE id = $1 FOR UPDATE
    ON CONFLICT (schedule, time) DO UPDATE
    SET outcome = excluded.outcome, reason = excluded.reason, code = excluded.code,
        run = excluded.run
    WHERE firings.run IS NULL
    RETURNING schedule
), trimmed AS (
    DELETE FROM firings WHERE schedule = (SELECT schedule FROM noted) AND time <= (
        SELECT time FROM firings WHERE schedule = $1 AND time <> $2
        ORDER BY time DESC OFFSET {FIRINGS_KEPT - 1} LIMIT 1
    ) AND time <> $2
)
UPDATE schedules SET last_run = $6 WHERE id = (SELECT schedule FROM noted) AND $6 IS NOT NULL
"""
_AS_READ = "WHERE id = $1 AND revision = $2 AND next_at = $3"


class ScheduleStore:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    @asynccontextmanager
    async def editing(self, tenant: str, user: str, name: str) -> AsyncIterator["Edit"]:
        """One at a time in a tenant, so that its limits are exact."""
        async with self._pool.acquire() as db, db.transaction():
            await db.execute("SELECT pg_advisory_xact_lock(hashtext($1))", f"schedules {tenant}")
            found = await db.fetchrow(f"SELECT * {_NAMED} FOR UPDATE", tenant, user, name)
            yield Edit(db, _row(found) if found else None)

    async def named(self, tenant: str, user: str, name: str) -> Row | None:
        found = await self._pool.fetchrow(f"SELECT * {_NAMED}", tenant, user, name)
        return _row(found) if found else None

    async def with_id(self, id: str) -> Row | None:
        found = await self._pool.fetchrow("SELECT * FROM schedules WHERE id = $1", id)
        return _row(found) if found else None

    async def page(self, where: Conditions, limit: int) -> list[Row]:
        found = await self._pool.fetch(
            f"SELECT {', '.join(each for each in _COLUMNS if each != 'task')} FROM schedules"
            f" WHERE {' AND '.join(where.clauses)} ORDER BY name, id LIMIT {limit}",
            *where.values,
        )
        return list(map(_row, found))

    async def firings(self, ids: list[str], most: int) -> dict[str, list[Firing]]:
        by_schedule: dict[str, list[Firing]] = {each: [] for each in ids}
        for found in await self._pool.fetch(_FIRINGS, ids, most):
            by_schedule[found["schedule"]].append(msgspec.convert(dict(found), Firing))
        return by_schedule

    async def delete(self, tenant: str, user: str, name: str) -> str | None:
        gone = await self._pool.fetchval(f"DELETE {_NAMED} RETURNING id", tenant, user, name)
        return str(gone) if gone else None

    async def erase(self, tenant: str, user: str | None) -> int:
        theirs = "DELETE FROM schedules WHERE tenant = $1 AND ($2::text IS NULL OR user_id = $2)"
        return rows_in(await self._pool.execute(theirs, tenant, user))

    async def pending(self) -> list[tuple[str, str, datetime]]:
        """The tenant, id and next time of each schedule that is to fire."""
        found = await self._pool.fetch(
            "SELECT tenant, id, next_at FROM schedules"
            " WHERE finished_at IS NULL AND NOT paused AND NOT stopped"
        )
        return [(each["tenant"], each["id"], each["next_at"]) for each in found]

    async def record(self, row: Row, firing: Firing) -> None:
        outcome = firing.outcome, firing.reason, firing.code, firing.run_id
        await self._pool.execute(_RECORD, row.id, firing.time, *outcome)

    async def advance(self, row: Row, next_at: datetime | None, now: datetime) -> None:
        await self._pool.execute(
            f"UPDATE schedules SET next_at = $4, finished_at = $5, reason = '' {_AS_READ}",
            *(row.id, row.revision, row.next_at),
            *(next_at, None if next_at else now),
        )

    async def explain(self, row: Row, reason: str, *, stop: bool = False) -> None:
        if stop or reason != row.reason:
            change = f"UPDATE schedules SET reason = $4, stopped = $5 {_AS_READ}"
            await self._pool.execute(change, row.id, row.revision, row.next_at, reason, stop)

    async def drop_finished(self, before: datetime) -> datetime | None:
        """Return when the oldest that is left finished."""
        await self._pool.execute("DELETE FROM schedules WHERE finished_at <= $1", before)
        oldest: datetime | None = await self._pool.fetchval(
            "SELECT min(finished_at) FROM schedules"
        )
        return oldest


class Edit:
    def __init__(self, db: Held, old: Row | None) -> None:
        self._db = db
        self.old = old

    async def count_open(self, tenant: str, user: str) -> tuple[int, int]:
        """The tenant's unfinished schedules, and the user's."""
        [(of_tenant, of_user)] = await self._db.fetch(_COUNT_OPEN, tenant, user)
        return of_tenant, of_user

    async def save(self, row: Row) -> Row:
        row = structs.replace(row, revision=row.revision + 1)
        await self._db.execute(_SAVE, *structs.astuple(row))
        return row


def _row(found: asyncpg.Record) -> Row:
    return msgspec.convert(dict(found), Row)
