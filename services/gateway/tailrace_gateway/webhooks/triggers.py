"""The webhooks that start runs. One is stored before its sender is answered, since GitHub and
Plane do not send it again after an error, and Slack waits for only three seconds."""

from datetime import datetime
from typing import NamedTuple

import msgspec
from msgspec import Struct

from tailrace.errors import RateLimited
from tailrace.postgres import Pool, reachable, rows_in
from tailrace_gateway.webhooks.sender import Thread

CHANNEL = "tailrace_triggers"
MAX_WAITING = 10_000
"""For each sender."""

_WAITING = "FROM triggers WHERE tenant = $1 AND sender = $2 AND task IS NOT NULL"
_ADD = """
INSERT INTO triggers (tenant, sender, run, user_id, origin, task) VALUES ($1, $2, $3, $4, $5, $6)
ON CONFLICT DO NOTHING RETURNING true
"""
_DROP = """
DELETE FROM triggers WHERE received_at < $1 AND NOT EXISTS (SELECT FROM runs WHERE id = run)
"""


class Origin(Struct, frozen=True):
    """Not read from a result's `context`, which a product or a runner could have written."""

    sender: str
    task_id: str
    agent: str
    thread: Thread | None
    """None if no reply is wanted."""
    reply_at: str


class Waiting(NamedTuple):
    run: str
    user: str | None
    origin: Origin
    task: bytes
    received_at: datetime | None = None
    """Once it is stored."""


class Triggers:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def add(self, tenant: str, trigger: Waiting) -> bool:
        """False for a redelivery."""
        whose, origin = (tenant, trigger.origin.sender), msgspec.json.encode(trigger.origin)
        with reachable():
            if await self._pool.fetchval(f"SELECT count(*) {_WAITING}", *whose) >= MAX_WAITING:
                raise RateLimited(f"{MAX_WAITING} of this sender's events are waiting for intake.")
            row = trigger.run, trigger.user or "", origin, trigger.task
            return bool(await self._pool.fetchval(_ADD, *whose, *row))

    async def senders_waiting(self) -> list[tuple[str, str]]:
        found = "SELECT DISTINCT tenant, sender FROM triggers WHERE task IS NOT NULL"
        return [(tenant, sender) for tenant, sender in await self._pool.fetch(found)]

    async def oldest(self, tenant: str, sender: str) -> Waiting | None:
        first = f"SELECT run, user_id, origin, task, received_at {_WAITING} ORDER BY number LIMIT 1"
        with reachable():
            row = await self._pool.fetchrow(first, tenant, sender)
        if row is None:
            return None
        run, user, origin, task, received_at = row
        return Waiting(run, user or None, _origin(origin), task, received_at)

    async def settle(self, run: str) -> None:
        with reachable():
            await self._pool.execute("UPDATE triggers SET task = NULL WHERE run = $1", run)

    async def forget(self, run: str) -> None:
        with reachable():
            await self._pool.execute("DELETE FROM triggers WHERE run = $1", run)

    async def origin_of(self, tenant: str, run: str) -> Origin | None:
        look = "SELECT origin FROM triggers WHERE tenant = $1 AND run = $2"
        with reachable():
            found = await self._pool.fetchval(look, tenant, run) if run.isprintable() else None
        return None if found is None else _origin(found)

    async def drop_older(self, cutoff: datetime) -> None:
        """One whose run is still kept stays, as that may yet have something to say."""
        with reachable():
            await self._pool.execute(_DROP, cutoff)

    async def erase(self, tenant: str, user: str | None) -> int:
        theirs = "DELETE FROM triggers WHERE tenant = $1 AND ($2::text IS NULL OR user_id = $2)"
        return rows_in(await self._pool.execute(theirs, tenant, user))


def _origin(stored: bytes) -> Origin:
    return msgspec.json.decode(stored, type=Origin)
