"""Finding admitted runs that the work queue has gone past, and that no runner has claimed.

A consumer can skip a message (see `skipping`), and the server may then delete it, so the index is
what tells. A run whose wake is still in line is never suspected, however long the line. One whose
runner died after claiming it is a stall, which the coordinator sees to.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from tailrace.bus import Bus
from tailrace.errors import Unavailable
from tailrace.postgres import Connection, Pool, reachable
from tailrace.tasks import until_beat
from tailrace_gateway import index
from tailrace_schemas import subjects

log = logging.getLogger("tailrace.gateway")

_REST_SECONDS = 5.0
_ROUNDS_OF_PATIENCE = 2

_UNCLAIMED = "stage = 'admitted' AND status <> 'running'"
_STILL_UNCLAIMED = f"""
SELECT id, tenant FROM runs
WHERE {_UNCLAIMED} AND (id, wake_ordinal) IN (SELECT * FROM unnest($1::text[], $2::int[]))
"""

type _Admission = tuple[str, int]
"""A run, and the ordinal that its wake names."""


@dataclass(slots=True)
class _Watch:
    patience: int = _ROUNDS_OF_PATIENCE
    at_most: int | None = None
    """The wake is at or before this place in its queue."""
    rounds_passed: int = 0


class LostWakes:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._bus = bus
        self._pool = pool
        self._watched: dict[_Admission, _Watch] = {}
        self._lost: set[_Admission] = set()

    async def keep_looking(self) -> NoReturn:
        while True:
            await asyncio.sleep(until_beat(_REST_SECONDS))
            with suppress(Unavailable):
                await self.look()

    async def look(self) -> None:
        with reachable():
            rows = await self._pool.fetch(
                f"SELECT id, wake_ordinal, pool FROM runs WHERE {_UNCLAIMED}"
            )
        # After the query: a wake is stored before the index says `admitted`.
        queues = {pool: await self._progress(pool) for pool in {row["pool"] for row in rows}}
        earlier, self._watched = self._watched, {}
        for run, ordinal, pool in rows:
            watch = earlier.get((run, ordinal)) or _Watch()
            if queue := queues[pool]:
                delivered, last = queue
                if watch.at_most is None:
                    watch.at_most = last
                elif delivered >= watch.at_most:
                    watch.rounds_passed += 1
            if watch.rounds_passed >= watch.patience:
                self._lost.add((run, ordinal))
                # Ever less often: a runner may have it after all, and be waiting for the ledger.
                watch = _Watch(2 * watch.patience)
            self._watched[run, ordinal] = watch

    async def readmit(self, db: Connection) -> list[index.Row]:
        """Put the runs that were found back in the index's queue. A second wake is harmless."""
        if not self._lost:
            return []
        lost, self._lost = self._lost, set()
        rows = await db.fetch(_STILL_UNCLAIMED, *zip(*lost, strict=True))
        log.warning("Waking %d runs again: their queue has gone past them, unclaimed.", len(rows))
        return await index.save(db, [index.Change(r, t, stage="ready") for r, t in rows], {})

    async def _progress(self, pool: str) -> tuple[int, int] | None:
        """How far the pool's queue has been delivered, and where it ends."""
        stream = subjects.work_stream(pool)
        try:
            consumer = await self._bus.api(f"CONSUMER.INFO.{stream}.{pool}", timeout=3)
            state = await self._bus.stream_state(stream)
        except Unavailable:
            return None
        last = state["last_seq"]
        # Delivery never reaches a last message that was deleted before its turn.
        return consumer["delivered"]["stream_seq"] if consumer["num_pending"] else last, last
