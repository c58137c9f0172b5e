"""Erasing a person from rooms.

Their own entries go, and so do agents' answers to them. In the answers to others, what repeats
their words reads as erased. No turn begins meanwhile; others' turns go on, and are posted after.
"""

import asyncio
from itertools import count

import asyncpg

from tailrace.postgres import Connection, Pool
from tailrace.quotes import Quotes, marks_in, marks_of
from tailrace.tasks import backoff
from tailrace_gateway.erasures import Erasure
from tailrace_gateway.exposure import add_marks
from tailrace_gateway.rooms.record import CHANNEL

_IS_THEM = "($2::text IS NULL OR user_id = $2)"
_VOICES = f"room_voices WHERE room IN (SELECT id FROM rooms WHERE tenant = $1) AND {_IS_THEM}"

_PAGE = 200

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
    UPDATE room_voices SET erasing = true WHERE room = $1 AND {_IS_THEM}
), blanked AS (
    UPDATE room_entries SET kind = 'erased', user_id = NULL, agent = NULL, text = '', "to" = '{{}}',
        mentions = '{{}}', run = NULL, answers = '{{}}', error = NULL, approval = NULL, seat = NULL,
        rights = NULL, key = NULL
    WHERE room = $1 AND kind <> 'erased' AND {_IS_THEM}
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
SELECT true FROM room_requests WHERE run IS NOT NULL AND {_IS_THEM}
AND room IN (SELECT room FROM {_VOICES})
"""
_SAID = "SELECT seq, text FROM room_entries WHERE room = $1 AND kind = 'message' AND user_id = $2"
_SAID_BY_OTHERS = f"""
SELECT seq, text FROM room_entries WHERE room = $1 AND user_id <> $2 AND seq > $3 AND seq < $4
ORDER BY seq LIMIT {_PAGE}
"""
_ANSWERS = f"""
SELECT seq, text FROM room_entries WHERE room = $1 AND kind IN ('reply', 'handoff') AND seq >= $2
ORDER BY seq LIMIT {_PAGE}
"""
_REWORD = "UPDATE room_entries SET text = $3 WHERE room = $1 AND seq = $2 AND kind <> 'erased'"
_HALTED = f"SELECT room, since FROM {_VOICES} AND erasing"
_REOPEN = f"""
WITH silent AS (DELETE FROM {_VOICES} AND erasing RETURNING room)
SELECT pg_notify($3, $1 || ' ' || room) FROM silent
"""


class RoomErasure:
    """Each step may be repeated."""

    def __init__(self, pool: Pool, erasure: Erasure) -> None:
        self._pool = pool
        self._erasure = erasure
        self._whose = erasure.tenant, erasure.user

    async def blank(self) -> int:
        """Remove the entries, and halt the rooms in which the person spoke. Returns how many."""
        removed, user = 0, self._whose[1]
        for (room,) in await self._pool.fetch(_THEIR_ROOMS, *self._whose, timeout=600):
            async with self._pool.acquire() as db, db.transaction():
                await db.execute(_LOCK, room, CHANNEL)
                if user is not None:
                    await add_marks(db, self._erasure, await _first_said(db, room, user))  # type: ignore[arg-type]
                removed += await db.fetchval(_BLANK, room, user)
                await db.execute(_UNMENTION, room, user)
        return removed

    async def unquote(self, quotes: Quotes) -> bool:
        """Whether an agent's answer to someone else had any of the person's words."""
        # A record has no instructions to spare words, so a name goes even where it is only a word.
        found = False
        for room, start in await self._pool.fetch(_HALTED, *self._whose):
            while page := await self._pool.fetch(_ANSWERS, room, start):
                clean = await asyncio.to_thread(quotes.value, [text for _, text in page])
                for (seq, text), reworded in zip(page, clean, strict=True):
                    if reworded != text:
                        await self._pool.execute(_REWORD, room, seq, reworded)
                        found = True
                start = page[-1]["seq"] + 1
        return found

    async def erased_entries(self, room: str) -> set[int]:
        query = "SELECT seq FROM room_entries WHERE room = $1 AND kind = 'erased'"
        return {seq for (seq,) in await self._pool.fetch(query, room)}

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


async def _first_said(db: Connection, room: str, user: str) -> set[int]:
    """The marks of the person's messages, except of words that they only repeated."""
    first: dict[int, int] = {}
    for seq, text in await db.fetch(f"{_SAID} ORDER BY seq DESC", room, user, timeout=600):
        first |= dict.fromkeys(await asyncio.to_thread(marks_of, text), seq)

    def repeated(entries: list[asyncpg.Record]) -> set[int]:
        return {m for seq, text in entries for m in marks_in([text], first) if first[m] > seq}

    marks, after, end = set(first), 0, max(first.values(), default=0)
    while page := await db.fetch(_SAID_BY_OTHERS, room, user, after, end):
        marks -= await asyncio.to_thread(repeated, page)
        after = page[-1]["seq"]
    return marks
