"""Removing what a runner appended to a run that had ended or been removed.

Readers follow a journal back from its newest record, and could not find the true end without a
scan or the index. So they pay nothing, and the journal itself is put right.
"""

import asyncio
import logging
from collections.abc import Sequence
from datetime import timedelta
from typing import NoReturn

import msgspec

from tailrace.bus import Bus
from tailrace.bus.calls import Caller
from tailrace.bus.connection import (
    FENCE_HEADER,
    INLINE_BYTES,
    WRONG_LAST_SEQUENCE,
    Refused,
    StoredMessage,
)
from tailrace.bus.extent import STORED_WITHIN, extent_of, record_in
from tailrace.bus.feed import Appended
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.objects import MissingPayload
from tailrace.bus.records import Forged, Record
from tailrace.bus.remote import SETTLED
from tailrace.errors import Unavailable
from tailrace.postgres import Connection, Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import until_beat
from tailrace_gateway.stored import discard, next_stored
from tailrace_schemas import names, subjects

log = logging.getLogger("tailrace.gateway")

_BATCH = 256
_REST_SECONDS = 2
_PAYLOAD_PATIENCE = timedelta(minutes=1)
"""A stream's new leader can lag, and a true revision must never be taken for a stray."""

_NOTE = "INSERT INTO strays SELECT * FROM unnest($1::int[], $2::bigint[]) ON CONFLICT DO NOTHING"
_SETTLED = """
SELECT partition, strays.position
FROM strays JOIN unnest($1::int[], $2::bigint[]) AS settled (partition, up_to) USING (partition)
JOIN cursors AS indexed USING (partition)
WHERE strays.position <= least(up_to, indexed.position) ORDER BY strays.position LIMIT $3
"""
_FORGET = """
DELETE FROM strays WHERE (partition, position) IN (SELECT * FROM unnest($1::int[], $2::bigint[]))
"""
_ENDS = "SELECT last_position FROM runs WHERE id = $1"
_MOVE_END = "UPDATE runs SET last_position = $2 WHERE id = $1 AND last_position < $2"
_WAS_REMOVED = "SELECT true FROM removed_runs WHERE id = $1 AND last_position < $2"
_WAS_ERASED = "SELECT true FROM tombstones WHERE run = $1"
_TIDY_AND_LOOK = """
WITH old AS (DELETE FROM removed_runs WHERE accepted_at < now() - 2 * $1::interval)
SELECT EXISTS (SELECT FROM strays)
"""


async def note_suspects(db: Connection, records: Sequence[Appended]) -> None:
    """Before the leader saves its cursors, so that a crash forgets none."""
    await db.execute(_NOTE, [r.partition for r in records], [r.position for r in records])


class Strays:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._bus = bus
        self._pool = pool
        self._journal = JetStreamJournal(bus)
        self._settled = Caller(bus, SETTLED)

    async def keep_removing(self) -> NoReturn:
        while True:
            judged = 0
            try:
                with reachable():
                    if await self._pool.fetchval(_TIDY_AND_LOOK, STORED_WITHIN):
                        judged = await self._remove_batch()
            except Unavailable as error:
                log.info("Stray records are kept for now: %s", error)
            if judged < _BATCH:
                await asyncio.sleep(until_beat(_REST_SECONDS))

    async def _remove_batch(self) -> int:
        """Only what the ledger has read, since a late record can settle a hold that is open. And
        only what the index has saved, since a suspect is noted before the result that it follows.
        """
        settled = await self._settled(0)
        rows = await self._pool.fetch(_SETTLED, list(settled), list(settled.values()), _BATCH)
        for partition, position in rows:
            if record := await self._bus.stored(subjects.journal_stream(partition), seq=position):
                await self._judge(record)
        await self._pool.execute(_FORGET, [row[0] for row in rows], [row[1] for row in rows])
        return len(rows)

    async def _judge(self, record: StoredMessage) -> None:
        """A wrong seal or a missing row is not enough: a lost key or index would give those too."""
        _, _, tenant, run, _ = record.subject.split(".")
        if not names.RUN.fullmatch(run) or record.subject != self._journal.locate(tenant, run)[1]:
            return
        stream, _ = self._journal.locate(tenant, run)
        row = await self._pool.fetchrow(_ENDS, run)
        if row is not None and (row["last_position"] or record.seq) >= record.seq:
            return
        result = await self._bus.stored(stream, seq=row["last_position"]) if row else None
        if await was_erased(self._bus, self._pool, stream, run, result):
            if not _is_tombstone(record.data):
                await self._remove(stream, record, msgspec.json.encode(Record(record.seq)))
        elif row and await self._is_new_revision(tenant, run, record):
            await self._pool.execute(_MOVE_END, run, record.seq)
        elif result:
            if record.data == result.data:  # The copy of it, up to which the reaper must purge.
                await self._pool.execute(_MOVE_END, run, record.seq)
            else:
                await self._remove(stream, record, result.data)
        elif await self._pool.fetchval(_WAS_REMOVED, run, record.seq) or (
            await extent_of(self._bus, tenant, run, record.seq) < record.seq
        ):
            await self._remove(stream, record, None)

    async def _is_new_revision(self, tenant: str, run: str, stored: StoredMessage) -> bool:
        """An erasure's, signed for the place that it has. A runner can store an old one again."""
        if (record := record_in(stored.data)) is None or not record.revision:
            return False
        try:
            await self._journal.events_in(tenant, run, stored.data)
        except Forged:
            return False
        except MissingPayload:
            if SYSTEM_CLOCK.now() - stored.time < _PAYLOAD_PATIENCE:
                raise
            return False
        stream, subject = self._journal.locate(tenant, run)
        following = await next_stored(self._bus, stream, subject, record.previous + 1)
        return following is None or following.seq >= stored.seq

    async def _remove(self, stream: str, record: StoredMessage, ending: bytes | None) -> None:
        """The true ending is first stored again, unless another stray follows. Once a subject's
        last message is deleted, nats-server 2.9 finds no last message for it at all."""
        log.warning("Removing record %d of %s: it is outside its run.", record.seq, stream)
        if ending is not None:
            await self._store_after(stream, record, ending)
        await discard(self._bus, stream, record.seq, overwrite=True)

    async def _store_after(self, stream: str, record: StoredMessage, ending: bytes) -> None:
        if len(ending) > INLINE_BYTES:
            # A runner's may leave no room for a header, and NATS ends the connection that sends too
            # much. If the copy lands on a newer record, it is judged like any other suspect.
            head = await self._bus.stored(stream, last_by_subj=record.subject)
            if head is not None and head.seq == record.seq:
                await self._bus.store(record.subject, ending)
            return
        try:
            await self._bus.store(record.subject, ending, {FENCE_HEADER: str(record.seq)})
        except Refused as error:
            if error.err_code != WRONG_LAST_SEQUENCE:
                raise


async def was_erased(
    bus: Bus, pool: Pool, stream: str, run: str, result: StoredMessage | None
) -> bool:
    """An erasure notes a tombstone first, and lays none if the run proves to be another's."""
    if not await pool.fetchval(_WAS_ERASED, run):
        return False
    following = result and await next_stored(bus, stream, result.subject, result.seq + 1)
    return following is None or _is_tombstone(following.data)


def _is_tombstone(body: bytes) -> bool:
    record = record_in(body)
    return record is not None and body == msgspec.json.encode(Record(record.previous))
