"""What each seat permits. A credential for the whole tenant needs none, except to speak."""

import msgspec

from tailrace.errors import AccessDenied
from tailrace_gateway.identity import Caller
from tailrace_gateway.rooms.record import Locked, Record, RoomRow, no_such_room
from tailrace_gateway.schedule_rights import Lapsed, Maker, Makers
from tailrace_schemas import scopes
from tailrace_schemas.approvals import DECIDE
from tailrace_schemas.rooms import ROOM_ID, Seat

READ = "rooms:read"
WRITE = "rooms:write"
CREATE = "rooms:create"

SPEAKING: tuple[Seat, ...] = "owner", "approver", "participant"

DECIDED_IN = """
SELECT room FROM room_seats WHERE user_id = {} AND seat IN ('owner', 'approver')
"""
"""The rooms whose approvals a user sees."""

_VISIBLE = """
SELECT * FROM rooms WHERE id = $1 AND tenant = $2 AND NOT deleted
AND ($3::text IS NULL OR EXISTS (SELECT FROM room_seats WHERE room = $1 AND user_id = $3))
"""
_SPONSOR = f"""
SELECT sponsor FROM rooms WHERE id = $1 AND tenant = $2 AND id IN ({DECIDED_IN.format("$3")})
"""


async def require_member(locked: Locked, caller: Caller) -> Seat | None:
    """To someone outside, a room is the same as none."""
    seat = await locked.seat_of(caller.user) if caller.user else None
    if locked.room.deleted or (caller.user is not None and seat is None):
        raise no_such_room(locked.room.id)
    return seat


async def require_owner(locked: Locked, caller: Caller) -> None:
    if await require_member(locked, caller) not in (None, "owner"):
        raise AccessDenied("Only an owner of the room may do this.")


async def require_speaker(locked: Locked, user: str) -> None:
    if (seat := await locked.seat_of(user)) not in SPEAKING:
        lack = "An observer" if seat else "Someone who has no seat in the room"
        raise AccessDenied(f"{lack} cannot post.")


class RoomSeats:
    def __init__(self, record: Record, makers: Makers) -> None:
        self._record = record
        self._makers = makers

    async def visible(self, caller: Caller, id: str) -> RoomRow:
        is_id = ROOM_ID.fullmatch(id)
        rows = await self._record.fetch(_VISIBLE, id, caller.tenant, caller.user) if is_id else []
        if not rows:
            raise no_such_room(id)
        return RoomRow.of(rows[0])

    async def sponsorship(self, caller: Caller) -> bytes | None:
        """Seats only borrow the right to decide, or anyone could approve their own calls."""
        if not scopes.covers(caller.scopes, DECIDE):
            return None
        return msgspec.json.encode(await self._makers.of(caller))

    async def sees_approvals(self, tenant: str, room: str, user: str) -> bool:
        return bool(await self._record.fetch(_SPONSOR, room, tenant, user))

    async def decides(self, tenant: str, room: str, user: str) -> bool:
        rows = await self._record.fetch(_SPONSOR, room, tenant, user)
        return bool(rows) and await self.stands(tenant, rows[0]["sponsor"])

    async def stands(self, tenant: str, sponsor: bytes | None) -> bool:
        if sponsor is None:
            return False
        try:
            acting = await self._makers.acting(tenant, "", msgspec.json.decode(sponsor, type=Maker))
        except Lapsed:
            return False
        return scopes.covers(acting.scopes, DECIDE)
