"""The leading gateway sends what is in the queue of deliveries, and sleeps when nothing is due."""

import asyncio
import logging
import random
from collections import defaultdict
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import partial

import asyncpg
import msgspec

from tailrace.config import Settings
from tailrace.postgres import Connection, Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import until_available
from tailrace_gateway.alarms import RETENTION, Alarms, Key
from tailrace_gateway.deliveries import CHANNEL, Outgoing
from tailrace_gateway.delivery_attempt import Failure, attempt

log = logging.getLogger("tailrace.gateway")

AT_ONCE_TO_AN_ENDPOINT = 8
_AT_ONCE_FOR_A_TENANT = 256
_JITTER = 1.2
_DROPPED_AT_ONCE = 5000

_LANES = "SELECT tenant, lane, min(next_at) FROM deliveries WHERE status = 'pending' GROUP BY 1, 2"
_NEXT = """
SELECT id, next_at FROM deliveries this
WHERE tenant = $1 AND lane = $2 AND status = 'pending' AND id <> ALL ($3) AND NOT EXISTS (
    SELECT FROM deliveries WHERE tenant = $1 AND lane = $2 AND status = 'pending'
    AND series = this.series AND number < this.number
) ORDER BY next_at, number LIMIT $4
"""
_PENDING = "WHERE tenant = $1 AND id = $2 AND status = 'pending'"
_RECORD = f"""
UPDATE deliveries SET attempts = $3, status = $4, error = $5, next_at = $6, finished_at = $7,
    in_doubt = $8,
    request = CASE WHEN $4 <> 'delivered' THEN request END
{_PENDING}
"""
_DOUBT = f"UPDATE deliveries SET in_doubt = true {_PENDING}"
_DROP = f"""
DELETE FROM deliveries WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM deliveries WHERE finished_at < $1 LIMIT {_DROPPED_AT_ONCE}
))
"""


class Courier:
    """One term as leader. A lane's key is its tenant and its endpoint."""

    def __init__(self, settings: Settings, pool: Pool) -> None:
        self._settings = settings
        self._pool = pool
        self._retention = settings.storage.retention
        self._alarms = Alarms()
        self._in_hand: dict[Key, set[str]] = {}
        self._slots = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_AT_ONCE_FOR_A_TENANT)
        )

    def delivering(self, db: Connection) -> AbstractAsyncContextManager[None]:
        return self._alarms.ringing(db, CHANNEL, partial(self._pool.fetch, _LANES), self._see_to)

    async def _see_to(self, key: Key) -> None:
        await (self._drop_finished() if key == RETENTION else self._look_at(key))

    async def _look_at(self, lane: Key) -> None:
        in_hand = list(self._in_hand.get(lane, ()))
        if not (room := AT_ONCE_TO_AN_ENDPOINT - len(in_hand)):
            return
        for delivery, next_at in await self._query(_NEXT, *lane, in_hand, room):
            if next_at > SYSTEM_CLOCK.now():
                self._alarms.set(lane, next_at)
                return
            self._in_hand.setdefault(lane, set()).add(delivery)
            self._alarms.spawned.start(self._send(lane, delivery))

    async def _send(self, lane: Key, id: str) -> None:
        tenant = lane[0]
        async with self._slots[tenant]:
            # Read only now, since it may have been erased while it waited for a slot.
            read = f"SELECT attempts, request, in_doubt FROM deliveries {_PENDING}"
            for attempts, *row in await until_available(partial(self._query, read, tenant, id)):
                await self._record(tenant, id, attempts + 1, await self._try(tenant, id, *row))
        self._in_hand[lane].remove(id)
        if not self._in_hand[lane]:
            del self._in_hand[lane]
        self._alarms.set(lane, SYSTEM_CLOCK.now())

    async def _try(self, tenant: str, id: str, stored: bytes, in_doubt: bool) -> Failure | None:
        try:
            request = msgspec.msgpack.decode(stored, type=Outgoing)
            if request.listed_at is not None and not in_doubt:  # In case this gateway dies.
                await until_available(partial(self._query, _DOUBT, tenant, id))
            return await attempt(self._settings, tenant, id, request, in_doubt=in_doubt)
        except Exception:
            log.exception("The delivery %s could not be attempted", id)
            return Failure("The gateway failed; see its log.", in_doubt=True)

    async def _record(self, tenant: str, id: str, attempts: int, failure: Failure | None) -> None:
        now, delays = SYSTEM_CLOCK.now(), self._settings.webhooks.retry_delays
        outcome: tuple[object, ...]
        if failure is None:
            outcome = "delivered", None, None, now
        elif failure.is_final or attempts > len(delays):
            log.warning("The delivery %s of %s has failed: %s", id, tenant, failure.why)
            outcome = "failed", failure.why, None, now
        else:
            wait = max(delays[attempts - 1], failure.wait) * random.uniform(1, _JITTER)
            outcome = "pending", failure.why, now + timedelta(seconds=wait), None
        outcome += (failure is not None and failure.in_doubt,)
        await until_available(partial(self._query, _RECORD, tenant, id, attempts, *outcome))
        self._alarms.set(RETENTION, now + self._retention)

    async def _drop_finished(self) -> None:
        now = SYSTEM_CLOCK.now()
        await self._query(_DROP, now - self._retention)
        [(oldest,)] = await self._query("SELECT min(finished_at) FROM deliveries")
        if oldest is not None:
            self._alarms.set(RETENTION, max(oldest + self._retention, now + timedelta(seconds=1)))

    async def _query(self, query: str, *values: object) -> list[asyncpg.Record]:
        with reachable():
            return await self._pool.fetch(query, *values)
