"""Answering a turn's runner: the conversation before the turn, and the messages that steer it.

Asking changes nothing. What was read is learnt from the run's journal, once that has ended.
"""

from contextlib import AbstractAsyncContextManager

import asyncpg
import msgspec

from tailrace.bus import Bus
from tailrace.bus.calls import each, serve
from tailrace.bus.rooms import HEAR
from tailrace_gateway.rooms.record import STEERS, Mandate, Record
from tailrace_schemas.rooms import MAX_TEXT_CHARS, Listening, Said

EARLIER_MESSAGES = 100
EARLIER_CHARS = 100_000

_SAID = f"""
said.seq, said.agent, said.user_id, left(said.text, {MAX_TEXT_CHARS}) AS text, said.rights,
turn.user_id AS hearer, turn.mandate
"""
# Its user can read the run's journal, and so must still be in the room.
_TURN = """
room_requests turn JOIN room_seats seat USING (room, user_id) JOIN rooms ON rooms.id = turn.room
"""
_THIS = "turn.run = $1 AND rooms.tenant = $2"

# What still waits for this agent is left out: it is read when its own time comes, and once.
_EARLIER = f"""
SELECT * FROM (
    SELECT {_SAID}, sum(length(said.text)) OVER (ORDER BY said.seq DESC) AS chars
    FROM {_TURN}, LATERAL (
        SELECT seq, agent, user_id, left(text, {MAX_TEXT_CHARS}) AS text, rights
        FROM room_entries entry
        WHERE room = turn.room AND seq < turn.began_seq AND kind IN ('message', 'reply', 'handoff')
        AND NOT EXISTS (
            SELECT FROM room_requests
            WHERE (room, agent, seq) = (turn.room, turn.agent, entry.seq)
        )
        ORDER BY seq DESC LIMIT {EARLIER_MESSAGES}
    ) AS said
    WHERE {_THIS}
) AS latest WHERE chars <= {EARLIER_CHARS} AND seq > $3 ORDER BY seq
"""
_STEERING = f"""
SELECT {_SAID} FROM {_TURN}
JOIN room_requests next ON {STEERS}
JOIN room_entries said ON (said.room, said.seq) = (next.room, next.seq)
WHERE {_THIS} AND said.kind = 'message' AND said.seq > $3 ORDER BY said.seq
"""


def answering_runs(bus: Bus, record: Record) -> AbstractAsyncContextManager[None]:
    async def hear(asked: Listening) -> list[Said]:
        query = _EARLIER if asked.earlier else _STEERING
        return list(map(_said, await record.fetch(query, asked.run, asked.tenant, asked.after)))

    return serve(bus, HEAR, each(hear))


def _said(row: asyncpg.Record) -> Said:
    rights = msgspec.json.decode(row["mandate"], type=Mandate).rights
    trusted = (row["user_id"], row["rights"]) == (row["hearer"], rights)
    if row["agent"] is None:
        return Said(row["seq"], "person", row["user_id"], row["text"], trusted)
    return Said(row["seq"], "agent", row["agent"], row["text"], trusted)
