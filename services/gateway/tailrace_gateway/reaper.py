"""Removes runs that are finished, delivered, settled and past retention. Nothing else ever does."""

import asyncio
import logging
from collections import defaultdict
from datetime import UTC, datetime
from typing import NoReturn

from tailrace.bus import Bus
from tailrace.bus.calls import Caller
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.remote import SETTLED
from tailrace.errors import Unavailable
from tailrace.postgres import Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import until_beat
from tailrace_schemas import subjects

log = logging.getLogger("tailrace.gateway")

_BATCH = 64
_SHORTEST_REST, _LONGEST_REST = 1, 10
_REST_AFTER_OUTAGE = 30

# A parent that found no journal for its child would begin that child again, and a root may yet
# have to undo what any run below it did. A runner dates the end, and so could hurry the removal.
_EXPIRED = """
SELECT id, tenant, last_position, finished_at FROM runs
WHERE stage = 'done' AND finished_at < $1 AND accepted_at < $1 AND (parent IS NULL OR NOT EXISTS (
    SELECT FROM runs above WHERE above.id IN (runs.parent, runs.root) AND above.finished_at IS NULL
)) AND NOT EXISTS (SELECT FROM erasure_runs WHERE run = runs.id)
ORDER BY finished_at LIMIT $2
"""
_FORGET = """
DELETE FROM runs WHERE (id, last_position) IN (SELECT * FROM unnest($1::text[], $2::bigint[]))
"""


class Reaper:
    """Each step is bounded by the result's position: once a journal is purged, the same task may
    come again and begin another under the same id."""

    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._bus = bus
        self._pool = pool
        self._journal = JetStreamJournal(bus)
        self._settled = Caller(bus, SETTLED)
        self._storage = bus.settings.storage
        self._payloads: dict[str, list[str]] = {}
        self._listed_at = datetime.min.replace(tzinfo=UTC)

    async def keep_reaping(self) -> NoReturn:
        rest = min(
            max(self._storage.retention.total_seconds() // 1000, _SHORTEST_REST), _LONGEST_REST
        )
        while True:
            try:
                with reachable():
                    if await self._reap_batch() < _BATCH:
                        await asyncio.sleep(until_beat(rest))
            except Unavailable as error:
                log.warning("Old runs are kept for now: %s", error)
                await asyncio.sleep(_REST_AFTER_OUTAGE)

    async def _reap_batch(self) -> int:
        cutoff = SYSTEM_CLOCK.now() - self._storage.retention
        expired = await self._pool.fetch(_EXPIRED, cutoff, _BATCH)
        if not expired:
            return 0
        settled = await self._settled(0)
        rows = [
            row
            for row in expired
            if row["last_position"]
            <= settled.get(subjects.partition_of(row["id"], self._storage.partitions), 0)
        ]
        if rows and rows[-1]["finished_at"] >= self._listed_at:
            await self._list_payloads()
        await asyncio.gather(*(self._purge(r["tenant"], r["id"], r["last_position"]) for r in rows))
        await self._pool.execute(
            _FORGET, [row["id"] for row in rows], [row["last_position"] for row in rows]
        )
        return len(rows)

    async def _list_payloads(self) -> None:
        """One listing serves every run that had ended by then, so it is rarely made."""
        began, by_run = SYSTEM_CLOCK.now(), defaultdict(list)
        for name in await self._journal.payloads.names():
            by_run[name.partition("/")[2].partition("/")[0]].append(name)
        self._payloads, self._listed_at = by_run, began

    async def _purge(self, tenant: str, run: str, last_position: int) -> None:
        stream, subject = self._journal.locate(tenant, run)
        # Payloads go first: while the old journal is there, none can be a new run's.
        if payloads := self._payloads.get(run):
            head = await self._bus.stored(stream, last_by_subj=subject)
            if head is not None and head.seq == last_position:
                for name in payloads:
                    await self._journal.payloads.delete(name)
        await self._bus.api(f"STREAM.PURGE.{stream}", {"filter": subject, "seq": last_position + 1})
