"""A room's record in Postgres, and the transaction in which it changes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, Self

import asyncpg
import msgspec
from msgspec import Struct

from tailrace.bus import Bus
from tailrace.errors import NotFound
from tailrace.postgres import Connection, Pool, reachable
from tailrace_gateway.schedule_rights import Maker
from tailrace_schemas import names, subjects
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.rooms import ROOM_ID, Entry, EntryKind, Seat
from tailrace_schemas.task import RunBudget

CHANNEL = "tailrace_rooms"

ENTRY_COLUMNS = (
    'seq, kind, time, user_id, agent, text, "to", mentions, run, answers, error, approval, seat'
)

# Of the messages `next` that wait for the agent, those that its `turn` reads. One that another
# person had sent before it began has a turn of its own, with that person's rights.
STEERS = """
next.room = turn.room AND next.agent = turn.agent AND next.seq > turn.seq AND next.steers
AND (next.seq > turn.began_seq OR next.user_id = turn.user_id)
"""

_LOCK = "SELECT * FROM rooms WHERE id = $1 AND tenant = $2 FOR NO KEY UPDATE"
_VOICE = "INSERT INTO room_voices VALUES ($1, $2, $3) ON CONFLICT DO NOTHING"


class Mandate(Struct, frozen=True):
    """What a person's message lets the room do for them. It names no person."""

    maker: Maker
    agents: tuple[str, ...] | None
    budget: RunBudget | None

    @property
    def rights(self) -> str:
        held = self.maker.principal, sorted(self.maker.scopes), self.agents
        return names.digest(msgspec.json.encode(held).decode())


class Recast(Struct, frozen=True):
    model: str | None = None
    instructions: str | None = None


class RoomRow(Struct):
    id: str
    tenant: str
    title: str | None
    titled_by: str | None
    agents: list[str]
    lead: str | None
    max_handoffs: int
    sponsor: bytes | None
    origin: str | None
    recast: str
    last_seq: int
    created_at: datetime
    active_at: datetime
    deleted: bool

    @classmethod
    def of(cls, row: asyncpg.Record) -> Self:
        """A newer release may have added columns."""
        return cls(*(row[field] for field in cls.__struct_fields__))

    @property
    def recasts(self) -> dict[str, Recast]:
        return msgspec.json.decode(self.recast, type=dict[str, Recast])


def no_such_room(id: str) -> NotFound:
    return NotFound(f"There is no room {id[:64]!r}; it may be past its retention.")


def changed(room: str) -> str:
    """A hint to the room's readers."""
    return subjects.changed(room)


def entry_of(row: asyncpg.Record) -> Entry:
    seq, kind, time, user, agent, text, to, mentions, run, answers, error, approval, seat = row
    about = tuple(to), tuple(mentions), run, tuple(answers), error and ErrorCode(error)
    return Entry(seq, kind, time, user, agent, text, *about, approval, seat)


def storable(text: str) -> str:
    """Postgres cannot store a NUL."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


class Locked:
    """A room that nobody else can change until the transaction ends."""

    def __init__(self, db: Connection, room: RoomRow) -> None:
        self.db = db
        self.room = room
        self.has_changed = False

    async def seat_of(self, user: str) -> Seat | None:
        query = "SELECT seat FROM room_seats WHERE room = $1 AND user_id = $2"
        seat: Seat | None = await self.db.fetchval(query, self.room.id, user)
        return seat

    async def is_erasing(self) -> bool:
        query = "SELECT true FROM room_voices WHERE room = $1 AND erasing"
        return bool(await self.db.fetchval(query, self.room.id))

    async def being_erased(self) -> set[str]:
        query = "SELECT user_id FROM room_voices WHERE room = $1 AND erasing"
        return {user for (user,) in await self.db.fetch(query, self.room.id)}

    async def entry_under(self, key: str) -> Entry | None:
        query = f"SELECT {ENTRY_COLUMNS} FROM room_entries WHERE room = $1 AND key = $2"
        row = await self.db.fetchrow(query, self.room.id, key)
        return None if row is None else entry_of(row)

    async def add(self, kind: EntryKind, **columns: Any) -> Entry:
        room, self.has_changed = self.room, True
        room.last_seq += 1
        values = {"room": room.id, "seq": room.last_seq, "kind": kind, **columns}
        quoted = ", ".join(f'"{name}"' for name in values)
        places = ", ".join(f"${n}" for n in range(1, len(values) + 1))
        [row] = await self.db.fetch(
            "WITH moved AS (UPDATE rooms SET last_seq = $2, active_at = now() WHERE id = $1)"
            f" INSERT INTO room_entries ({quoted}) VALUES ({places}) RETURNING {ENTRY_COLUMNS}",
            *values.values(),
        )
        return entry_of(row)

    async def ask(
        self, agent: str, entry: Entry, mandate: Mandate, *, steers: bool, handoffs: int = 0
    ) -> None:
        await self.db.execute(
            "INSERT INTO room_requests VALUES ($1, $2, $3, $4, $5, $6, $7)",
            *(self.room.id, agent, entry.seq, entry.user, msgspec.json.encode(mandate)),
            *(steers, handoffs),
        )
        await self.call_conductor()

    async def note_voice(self, user: str) -> None:
        """Before the person's words can reach a run, so that an erasure finds that run."""
        await self.db.execute(_VOICE, self.room.id, user, self.room.last_seq + 1)

    async def call_conductor(self) -> None:
        self.has_changed = True
        room = self.room
        await self.db.execute("SELECT pg_notify($1, $2)", CHANNEL, f"{room.tenant} {room.id}")


class Record:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._bus = bus
        self._pool = pool

    @asynccontextmanager
    async def locked(self, tenant: str, id: str) -> AsyncIterator[Locked]:
        """Nothing slow may be awaited inside, nor anything that needs another connection."""
        with reachable():
            async with self._pool.acquire() as db, db.transaction():
                row = await db.fetchrow(_LOCK, id, tenant) if ROOM_ID.fullmatch(id) else None
                if row is None:
                    raise no_such_room(id)
                locked = Locked(db, RoomRow.of(row))  # type: ignore[arg-type]
                yield locked
        if locked.has_changed:
            await self._bus.publish(changed(id))

    async def fetch(self, query: str, *values: object) -> list[asyncpg.Record]:
        with reachable():
            return await self._pool.fetch(query, *values)
