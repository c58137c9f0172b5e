"""All that can be done with rooms, as any door does it: with a `Caller`."""

import secrets
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

from msgspec import UNSET, Meta, Struct

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import AccessDenied, Conflict, NotFound, RequestError
from tailrace.ports import Guardrail
from tailrace.postgres import Pool
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.control import RunControl
from tailrace_gateway.erasures import Erasures
from tailrace_gateway.identity import Caller
from tailrace_gateway.listing import After
from tailrace_gateway.refusals import without_secrets
from tailrace_gateway.rooms.forking import Forking
from tailrace_gateway.rooms.posting import Posting, require_space, speaker_of
from tailrace_gateway.rooms.reading import Reading
from tailrace_gateway.rooms.record import Locked, Record, RoomRow
from tailrace_gateway.rooms.seats import (
    CREATE,
    READ,
    WRITE,
    RoomSeats,
    require_member,
    require_owner,
)
from tailrace_gateway.schedule_rights import Makers
from tailrace_gateway.watching import Watcher
from tailrace_schemas import names
from tailrace_schemas.approvals import DECIDE
from tailrace_schemas.rooms import (
    MAX_SEATS,
    NewMessage,
    NewRoom,
    Room,
    RoomChange,
    RoomFork,
    RoomList,
    Seat,
    Seating,
)
from tailrace_schemas.task import Label

_CREATE = """
WITH made AS (
    INSERT INTO rooms (id, tenant, title, titled_by, agents, lead, max_handoffs, sponsor)
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING RETURNING id
)
INSERT INTO room_seats SELECT id, seats.* FROM made, unnest($9::text[], $10::text[]) AS seats
"""
_CHANGE = "UPDATE rooms SET agents = $2, lead = $3, max_handoffs = $4, sponsor = $5 WHERE id = $1"
_PAGE = """
SELECT * FROM rooms WHERE tenant = $1 AND NOT deleted AND id > $3
AND ($2::text IS NULL OR id IN (SELECT room FROM room_seats WHERE user_id = $2))
ORDER BY id LIMIT $4
"""
_SEATS = "SELECT room, user_id, seat FROM room_seats WHERE room = ANY ($1) ORDER BY user_id"
_WORKING = "SELECT room, agent, run FROM room_requests WHERE room = ANY ($1) AND run IS NOT NULL"
_TURN = "SELECT run, user_id FROM room_requests WHERE room = $1 AND agent = $2 AND run IS NOT NULL"
_STOP = "UPDATE room_requests SET stopped = true WHERE run = $1"
_DELETE = """
WITH seats AS (DELETE FROM room_seats WHERE room = $1),
entries AS (DELETE FROM room_entries WHERE room = $1),
writes AS (DELETE FROM room_writes WHERE room = $1),
requests AS (DELETE FROM room_requests WHERE room = $1 AND run IS NULL)
UPDATE rooms SET deleted = true, title = NULL, titled_by = NULL, recast = '{}' WHERE id = $1
"""


class RoomFilter(Struct, forbid_unknown_fields=True):
    user: Annotated[Label | None, Meta(description="Only those where they have a seat.")] = None
    limit: Annotated[int, Meta(ge=1, le=200)] = 50
    after: After = None


class Rooms:
    def __init__(
        self,
        bus: Bus,
        pool: Pool,
        makers: Makers,
        catalogue: Catalogue,
        guardrail: Guardrail,
        erasures: Erasures,
        control: RunControl,
        watcher: Watcher,
    ) -> None:
        self.record = record = Record(bus, pool)
        self.seats = seats = RoomSeats(record, makers)
        self._catalogue = catalogue
        self._erasures = erasures
        self._control = control
        self._forking = Forking(record, seats, JetStreamJournal(bus), catalogue, guardrail)
        self.post = Posting(record, seats, makers, guardrail, erasures).post
        reading = Reading(record, seats, watcher)
        self.entries, self.follow = reading.entries, reading.follow

    async def create(self, caller: Caller, wanted: NewRoom) -> Room:
        """A user who makes a room owns it."""
        caller.require(CREATE)
        tenant, agents = caller.tenant, list(dict.fromkeys(wanted.agents))
        seats = wanted.seats | ({caller.user: "owner"} if caller.user else {})
        _require_seats(len(seats))
        _require_lead(wanted.lead, agents)
        await self._require_agents(caller, agents)
        for user in seats:
            await self._erasures.require_none(tenant, user)
        new = f"room_{names.digest(tenant, caller.user or '', wanted.id or secrets.token_hex())}"
        await self.record.fetch(
            _CREATE,
            *(new, tenant, wanted.title and without_secrets(wanted.title), caller.person),
            *(agents, wanted.lead, wanted.max_handoffs, await self.seats.sponsorship(caller)),
            *(list(seats), list(seats.values())),
        )
        try:
            return await self._view(caller, new)
        except NotFound:
            raise Conflict("The room of this `id` was deleted, or left. Give a new one.") from None

    async def get(self, caller: Caller, id: str) -> Room:
        caller.require(READ)
        return await self._view(caller, id)

    async def page(self, caller: Caller, wanted: RoomFilter) -> RoomList:
        caller.require(READ)
        user, limit = caller.user_meant(wanted.user), wanted.limit
        rows = await self.record.fetch(_PAGE, caller.tenant, user, wanted.after or "", limit + 1)
        rooms = await self._views([RoomRow.of(row) for row in rows[:limit]])
        return RoomList(rooms, rooms[-1].id if rows[limit:] else None)

    async def change(self, caller: Caller, id: str, wanted: RoomChange) -> Room:
        """An agent that leaves has its turn cancelled."""
        caller.require(WRITE)
        seen, sponsor = await self.seats.visible(caller, id), None
        if wanted.agents is not UNSET:
            await self._require_agents(caller, set(wanted.agents) - set(seen.agents))
            sponsor = await self.seats.sponsorship(caller)
        async with self.record.locked(caller.tenant, id) as locked:
            await require_owner(locked, caller)
            room = locked.room
            agents = room.agents if wanted.agents is UNSET else list(dict.fromkeys(wanted.agents))
            if room.sponsor and not sponsor and set(agents) - set(room.agents):
                raise AccessDenied(
                    f"This room's seats decide its agents' approvals, so adding one takes {DECIDE}."
                )
            kept_lead = room.lead if room.lead in agents else None
            lead = kept_lead if wanted.lead is UNSET else wanted.lead
            _require_lead(lead, agents)
            handoffs = room.max_handoffs if wanted.max_handoffs is UNSET else wanted.max_handoffs
            await locked.db.execute(_CHANGE, id, agents, lead, handoffs, sponsor or room.sponsor)
            await locked.call_conductor()
        return await self._view(caller, id)

    async def seat(self, caller: Caller, id: str, wanted: Seating) -> None:
        """Anyone may leave. Someone who can no longer speak has their turns cancelled."""
        caller.require(WRITE)
        person, seat = wanted.person, wanted.seat
        async with self.record.locked(caller.tenant, id) as locked:
            is_leaving = seat is None and person == caller.user
            await (require_member if is_leaving else require_owner)(locked, caller)
            if await locked.seat_of(person) != seat:
                await self._erasures.require_none(caller.tenant, person)
                await _reseat(locked, person, seat)

    async def stop(self, caller: Caller, id: str, agent: str) -> None:
        """Cancel the agent's turn. What it has not read begins the next."""
        caller.require(WRITE, "runs:cancel")
        async with self.record.locked(caller.tenant, id) as locked:
            await require_member(locked, caller)
            if (turn := await locked.db.fetchrow(_TURN, id, agent)) is None:
                raise Conflict(f"{agent} is not taking a turn in this room.")
            if turn["user_id"] != caller.user:
                await require_owner(locked, caller)
        by = f"its room ({caller.principal})"  # A name would stay in another person's journal.
        try:
            await self._control.cancel(caller.tenant, turn["run"], by)
        except NotFound:  # Intake has yet to take it, as when the tenant is over its rate.
            async with self.record.locked(caller.tenant, id) as locked:
                await locked.db.execute(_STOP, turn["run"])
                await locked.call_conductor()

    async def fork(self, caller: Caller, id: str, wanted: RoomFork) -> Room:
        user = speaker_of(caller, wanted.user) if wanted.message else None
        new = await self._forking.fork(caller, id, wanted)
        if wanted.message:
            await self.post(caller, new, NewMessage(wanted.message, user=user, id="fork"))
        return await self._view(caller, new)

    async def delete(self, caller: Caller, id: str) -> None:
        """Its turns are cancelled. Its runs stay, until their own retention ends."""
        caller.require(WRITE)
        async with self.record.locked(caller.tenant, id) as locked:
            await require_owner(locked, caller)
            await locked.db.execute(_DELETE, id)
            await locked.call_conductor()

    async def _require_agents(self, caller: Caller, agents: Iterable[str]) -> None:
        for agent in agents:
            caller.require_agent(agent)
            if (await self._catalogue.find(caller.tenant, agent)).spec.input_schema is not None:
                raise RequestError(f"{agent} has a typed input, and a room's messages are text.")

    async def _view(self, caller: Caller, id: str) -> Room:
        return (await self._views([await self.seats.visible(caller, id)]))[0]

    async def _views(self, rows: list[RoomRow]) -> list[Room]:
        ids = [row.id for row in rows]
        seats, working = (
            defaultdict[str, dict[str, Seat]](dict),
            defaultdict[str, dict[str, str]](dict),
        )
        for room, user, seat in await self.record.fetch(_SEATS, ids):
            seats[room][user] = seat
        for room, agent, run in await self.record.fetch(_WORKING, ids):
            working[room][agent] = run
        return [
            Room(
                row.id,
                row.title,
                tuple(row.agents),
                row.lead,
                row.max_handoffs,
                seats[row.id],
                await self.seats.stands(row.tenant, row.sponsor),
                working[row.id],
                row.last_seq,
                row.origin,
                row.created_at,
                row.active_at,
            )
            for row in rows
        ]


async def _reseat(locked: Locked, person: str, seat: Seat | None) -> None:
    db, room = locked.db, locked.room.id
    await db.execute("DELETE FROM room_seats WHERE room = $1 AND user_id = $2", room, person)
    if seat is not None:
        require_space(locked.room)
        taken = await db.fetchval("SELECT count(*) FROM room_seats WHERE room = $1", room)
        _require_seats(taken + 1)
        await db.execute("INSERT INTO room_seats VALUES ($1, $2, $3)", room, person, seat)
    await locked.add("seated", user_id=person, seat=seat)
    await locked.call_conductor()


def _require_seats(count: int) -> None:
    if count > MAX_SEATS:
        raise RequestError(f"A room has at most {MAX_SEATS} seats.")


def _require_lead(lead: str | None, agents: list[str]) -> None:
    if lead is not None and lead not in agents:
        raise RequestError(f"The lead, {lead!r}, must be one of the room's agents.")
