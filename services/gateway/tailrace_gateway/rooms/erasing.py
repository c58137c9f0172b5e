"""Erasing a person from rooms.

A model may quote or paraphrase whatever it has read. So from a person's first word in a room on,
all that agents said there goes too, with every run of that room that had not ended by then.
"""

import asyncio
from itertools import count

from tailrace.postgres import Pool
from tailrace.tasks import backoff
from tailrace_gateway.erasures import Erasure
from tailrace_gateway.rooms.record import CHANNEL

_IS_THEM = "($2::text IS NULL OR user_id = $2)"
_VOICES = f"room_voices WHERE room IN (SELECT id FROM rooms WHERE tenant = $1) AND {_IS_THEM}"

EXPOSED_RUNS = f"""
SELECT runs.id FROM (SELECT * FROM {_VOICES} AND erasing) AS voice JOIN runs USING (room)
WHERE NOT EXISTS (
    SELECT FROM room_entries WHERE room = voice.room AND run = coalesce(runs.root, runs.id)
    AND kind IN ('reply', 'failed') AND seq < voice.since
)
"""
"""The runs that may hold the words of the user $2, of the tenant $1."""

# A person whose seat was taken away, and who never spoke, is still named in the record.
_THEIR_ROOMS = f"""
SELECT id FROM rooms WHERE tenant = $1 AND (
    $2::text IS NULL OR titled_by = $2
    OR EXISTS (SELECT FROM room_seats WHERE room = id AND {_IS_THEM})
    OR EXISTS (SELECT FROM room_voices WHERE room = id AND {_IS_THEM})
    OR EXISTS (SELECT FROM room_entries WHERE room = id AND ({_IS_THEM} OR $2 = ANY (mentions)))
)
"""
_LOCK = "SELECT pg_notify($2, tenant || ' ' || id) FROM rooms WHERE id = $1 FOR NO KEY UPDATE"
_BLANK = f"""
WITH voice AS (
    UPDATE room_voices SET erasing = true WHERE room = $1 AND {_IS_THEM} RETURNING since
), blanked AS (
    UPDATE room_entries SET kind = 'erased', user_id = NULL, agent = NULL, text = '', "to" = '{{}}',
        mentions = '{{}}', run = NULL, answers = '{{}}', error = NULL, approval = NULL, seat = NULL,
        rights = NULL, key = NULL
    WHERE room = $1 AND kind <> 'erased' AND (
        {_IS_THEM} OR (kind IN ('reply', 'handoff') AND seq >= (SELECT min(since) FROM voice))
    )
    RETURNING seq
), unasked AS (
    DELETE FROM room_requests WHERE room = $1 AND run IS NULL AND seq IN (SELECT seq FROM blanked)
), unseated AS (
    DELETE FROM room_seats WHERE room = $1 AND {_IS_THEM}
), forgotten AS (
    DELETE FROM room_writes WHERE room = $1 AND {_IS_THEM}
), untitled AS (
    UPDATE rooms SET title = NULL, titled_by = NULL WHERE id = $1 AND titled_by = $2
)
SELECT count(*) FROM blanked
"""
_UNMENTION = """
UPDATE room_entries SET mentions = array_remove(mentions, $2)
WHERE room = $1 AND $2 = ANY (mentions)
"""
_HAS_TURNS = f"""
SELECT true FROM room_requests WHERE run IS NOT NULL AND room IN (SELECT room FROM {_VOICES})
"""
_REOPEN = f"""
WITH silent AS (DELETE FROM {_VOICES} AND erasing RETURNING room)
SELECT pg_notify($3, $1 || ' ' || room) FROM silent
"""


class RoomErasure:
    """Each step may be repeated."""

    def __init__(self, pool: Pool, erasure: Erasure) -> None:
        self._pool = pool
        self._whose = erasure.tenant, erasure.user

    async def blank(self) -> int:
        """Remove the entries, and halt the rooms in which the person spoke. Returns how many."""
        removed, user = 0, self._whose[1]
        for (room,) in await self._pool.fetch(_THEIR_ROOMS, *self._whose, timeout=600):
            async with self._pool.acquire() as db, db.transaction():
                await db.execute(_LOCK, room, CHANNEL)
                removed += await db.fetchval(_BLANK, room, user)
                await db.execute(_UNMENTION, room, user)
        return removed

    async def await_turns(self) -> None:
        """A turn's journal must stay until its room has learnt which messages it read."""
        for looks in count(1):
            if not await self._pool.fetchval(_HAS_TURNS, *self._whose):
                return
            await asyncio.sleep(backoff(looks, first=0.02, cap=0.5))

    async def finish(self) -> bool:
        """Let the rooms go on, now that the runs are gone. False if a fork has made another."""
        tenant, user = self._whose
        if await self._pool.fetchval(_HAS_TURNS, *self._whose):
            return False
        await self._pool.execute(_REOPEN, *self._whose, CHANNEL)
        if user is None:
            await self._pool.execute("DELETE FROM rooms WHERE tenant = $1", tenant)
        return not await self._pool.fetch(_THEIR_ROOMS, *self._whose, timeout=600)
