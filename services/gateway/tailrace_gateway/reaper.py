"""Removes runs that are finished, delivered, settled and past retention. Nothing else ever does."""

import asyncio
import logging
import time
from datetime import timedelta

from tailrace.bus import Bus
from tailrace.bus.calls import Caller
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.remote import SETTLED
from tailrace.errors import Unavailable
from tailrace.postgres import Connection
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_schemas import subjects

log = logging.getLogger("tailrace.gateway")

_BATCH = 64
_SECONDS_A_TICK = 0.25
_REST_AFTER_OUTAGE = 30

_EXPIRED = """
SELECT id, tenant, last_position, has_payloads FROM runs
WHERE stage = 'done' AND finished_at < $1 ORDER BY finished_at LIMIT $2
"""


class Reaper:
    def __init__(self, bus: Bus, db: Connection) -> None:
        self._bus = bus
        self._db = db
        self._journal = JetStreamJournal(bus)
        self._settled = Caller(bus, SETTLED)
        self._storage = bus.settings.storage
        self._resting_until = 0.0

    async def reap(self) -> None:
        """As many as fit in a fraction of a tick, since new runs wait meanwhile."""
        began = time.monotonic()
        try:
            while self._resting_until < time.monotonic() < began + _SECONDS_A_TICK:
                if await self._reap_batch() < _BATCH:
                    return
        except Unavailable as error:
            log.warning("Old runs are kept for now: %s", error)
            self._resting_until = time.monotonic() + _REST_AFTER_OUTAGE

    async def _reap_batch(self) -> int:
        cutoff = SYSTEM_CLOCK.now() - timedelta(days=self._storage.retention_days)
        expired = await self._db.fetch(_EXPIRED, cutoff, _BATCH)
        if not expired:
            return 0
        settled = await self._settled(0)
        rows = [
            row
            for row in expired
            if row["last_position"]
            <= settled.get(subjects.partition_of(row["id"], self._storage.partitions), 0)
        ]
        await asyncio.gather(*(self._purge(r["tenant"], r["id"], r["last_position"]) for r in rows))
        if owners := {row["id"] for row in rows if row["has_payloads"]}:
            for name in await self._journal.payloads.names():
                if name.split("/")[1] in owners:
                    await self._journal.payloads.delete(name)
        await self._db.execute("DELETE FROM runs WHERE id = ANY($1)", [row["id"] for row in rows])
        return len(rows)

    async def _purge(self, tenant: str, run: str, last_position: int) -> None:
        # Bounded by position: the same task may have come again, and begun a new journal.
        stream, subject = self._journal.locate(tenant, run)
        await self._bus.api(f"STREAM.PURGE.{stream}", {"filter": subject, "seq": last_position + 1})
