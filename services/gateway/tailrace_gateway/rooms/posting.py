"""A person's message: whom it addresses, the guards that it passes, and its place in the record."""

from tailrace.door import screen
from tailrace.errors import Conflict, RateLimited, RequestError
from tailrace.ports import Guardrail
from tailrace_gateway.erasures import Erasures
from tailrace_gateway.identity import Caller
from tailrace_gateway.rooms.mentions import mentioned
from tailrace_gateway.rooms.record import Locked, Mandate, Record, RoomRow, storable
from tailrace_gateway.rooms.seats import WRITE, RoomSeats, require_member, require_speaker
from tailrace_gateway.schedule_rights import Makers
from tailrace_schemas import names
from tailrace_schemas.rooms import Entry, NewMessage
from tailrace_schemas.task import is_label

MAX_ENTRIES = 100_000
MAX_WAITING = 100

_SEATED = "SELECT user_id FROM room_seats WHERE room = $1 AND user_id = ANY ($2)"
_WAITING = "SELECT count(*) FROM room_requests WHERE room = $1"


def speaker_of(caller: Caller, named: str | None) -> str:
    user = caller.user_meant(named) or caller.person
    if not is_label(user):
        raise RequestError("A message is a person's, so this credential must name its `user`.")
    return user


def require_space(room: RoomRow) -> None:
    if room.last_seq >= MAX_ENTRIES:
        raise Conflict(f"The room has reached its limit of {MAX_ENTRIES} entries. Make another.")


class Posting:
    def __init__(
        self,
        record: Record,
        seats: RoomSeats,
        makers: Makers,
        guardrail: Guardrail,
        erasures: Erasures,
    ) -> None:
        self._record = record
        self._seats = seats
        self._makers = makers
        self._guardrail = guardrail
        self._erasures = erasures

    async def post(self, caller: Caller, id: str, message: NewMessage) -> Entry:
        caller.require(WRITE)
        user = speaker_of(caller, message.user)
        room = await self._seats.visible(caller, id)
        await self._erasures.require_none(room.tenant, user)
        named = mentioned(message.text)
        seated = {name for (name,) in await self._record.fetch(_SEATED, id, named)}
        agents = _addressed(room, message, named, mentions_people=bool(seated))
        text = message.text
        for agent in agents:
            caller.require("runs:submit")
            caller.require_agent(agent)
        for agent in agents or [names.NO_AGENT]:
            text, _ = await screen(self._guardrail, room.tenant, agent, "input", text)
        mandate = Mandate(await self._makers.of(caller), caller.agents, message.budget)
        key = message.id and names.digest("message", user, message.id)

        async with self._record.locked(room.tenant, id) as locked:
            await require_member(locked, caller)
            await require_speaker(locked, user)
            if key and (earlier := await locked.entry_under(key)):
                return earlier
            await _require_room_for(locked, len(agents))
            await locked.note_voice(user)
            entry = await locked.add(
                "message",
                user_id=user,
                text=storable(text),
                to=agents,
                mentions=[name for name in named if name in seated and await locked.seat_of(name)],
                rights=mandate.rights,
                key=key,
            )
            for agent in agents:
                await locked.ask(agent, entry, mandate, steers=message.steer)
            return entry


def _addressed(
    room: RoomRow, message: NewMessage, named: list[str], mentions_people: bool
) -> list[str]:
    if message.to is not None:
        if absent := set(message.to) - set(room.agents):
            present = ", ".join(room.agents) or "none"
            raise RequestError(f"{min(absent)!r} is not in the room. Its agents are: {present}.")
        return list(dict.fromkeys(message.to))
    if agents := [name for name in named if name in room.agents]:
        return agents
    return [room.lead] if room.lead and not mentions_people else []


async def _require_room_for(locked: Locked, requests: int) -> None:
    require_space(locked.room)
    if requests and await locked.db.fetchval(_WAITING, locked.room.id) + requests > MAX_WAITING:
        raise RateLimited(f"{MAX_WAITING} messages already wait for this room's agents.")
