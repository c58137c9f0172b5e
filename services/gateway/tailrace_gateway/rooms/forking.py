"""A new room with a copy of another's record. Copying begins no run, so it is free."""

import secrets

import msgspec

from tailrace.bus.journal import JetStreamJournal
from tailrace.door import screen
from tailrace.errors import AccessDenied, RequestError, Unavailable
from tailrace.ports import Guardrail
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.identity import Caller
from tailrace_gateway.rooms.outcomes import outcome_in
from tailrace_gateway.rooms.record import ENTRY_COLUMNS, Recast, Record, RoomRow
from tailrace_gateway.rooms.seats import CREATE, RoomSeats, require_owner
from tailrace_schemas import names
from tailrace_schemas.rooms import RoomFork

_LIVE = "SELECT run, user_id FROM room_requests WHERE room = $1 AND run IS NOT NULL"
_COPY_ROOM = """
INSERT INTO rooms (
    id, tenant, title, titled_by, agents, lead, max_handoffs, sponsor, origin, recast, last_seq
)
SELECT $2, tenant, title, titled_by, agents, lead, max_handoffs, $4, id, $5, $3
FROM rooms WHERE id = $1 ON CONFLICT DO NOTHING RETURNING true
"""
_COPY_RECORD = f"""
WITH seats AS (
    INSERT INTO room_seats SELECT $2, user_id, seat FROM room_seats WHERE room = $1
), voices AS (
    INSERT INTO room_voices SELECT $2, user_id, since FROM room_voices
    WHERE room = $1 AND since <= $3
), barred AS (
    INSERT INTO room_writes
    SELECT $2, 0, user_id, call FROM room_writes WHERE room = $1 AND (seq = 0 OR seq > $3)
    UNION SELECT $2, 0, * FROM unnest($4::text[], $5::text[])
    UNION SELECT $2, seq, user_id, call FROM room_writes WHERE room = $1 AND seq BETWEEN 1 AND $3
)
INSERT INTO room_entries (room, {ENTRY_COLUMNS}, rights)
SELECT $2, {ENTRY_COLUMNS}, rights FROM room_entries WHERE room = $1 AND seq <= $3
"""


class Forking:
    def __init__(
        self,
        record: Record,
        seats: RoomSeats,
        journal: JetStreamJournal,
        catalogue: Catalogue,
        guardrail: Guardrail,
    ) -> None:
        self._record = record
        self._seats = seats
        self._journal = journal
        self._catalogue = catalogue
        self._guardrail = guardrail

    async def fork(self, caller: Caller, id: str, wanted: RoomFork) -> str:
        caller.require(CREATE)
        origin = await self._seats.visible(caller, id)
        at = origin.last_seq if wanted.at is None else wanted.at
        if at > origin.last_seq:
            raise RequestError(f"The room can be forked at entries 0 to {origin.last_seq}.")
        recasts = msgspec.json.encode(await self._recasts(caller, origin, wanted)).decode()
        sponsor = await self._seats.sponsorship(caller) if origin.sponsor else None
        users, calls = await self._writes_under_way(origin)
        new = (
            f"room_{names.digest('fork', id, caller.user or '', wanted.id or secrets.token_hex())}"
        )
        async with self._record.locked(origin.tenant, id) as locked:
            await require_owner(locked, caller)
            if await locked.is_erasing():
                raise Unavailable("A member of the room is being erased. Fork it after that.")
            if await locked.db.fetchval(_COPY_ROOM, id, new, at, sponsor, recasts):
                await locked.db.execute(_COPY_RECORD, id, new, at, users, calls)
        return new

    async def _recasts(self, caller: Caller, room: RoomRow, wanted: RoomFork) -> dict[str, Recast]:
        if wanted.model is None and wanted.instructions is None:
            return room.recasts
        caller.require("runs:fork")
        if caller.user is not None:
            raise AccessDenied("A user's credential cannot replace a model or instructions.")
        agent = wanted.agent or room.lead
        if agent is None or agent not in room.agents:
            raise RequestError("Name one of the room's agents as `agent`, to change it.")
        self._catalogue.require_models(filter(None, [wanted.model]))
        text, _ = await screen(self._guardrail, room.tenant, agent, "context", wanted.instructions)
        was = room.recasts.get(agent, Recast())
        recast = Recast(wanted.model or was.model, was.instructions if text is None else text)
        return room.recasts | {agent: recast}

    async def _writes_under_way(self, room: RoomRow) -> tuple[list[str], list[str]]:
        """Whose each is, and its digest. Those of turns that have ended are in the record."""
        users, calls = [], []
        for run, user in await self._record.fetch(_LIVE, room.id):
            if entries := await self._journal.read(room.tenant, run):
                for call in outcome_in(entries).writes:
                    users.append(user)
                    calls.append(call)
        return users, calls
