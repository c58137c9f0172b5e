"""HTTP: rooms."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response, StreamingResponse

from tailrace.errors import NotFound, RequestError, Unavailable
from tailrace_gateway.rooms.application import RoomFilter
from tailrace_gateway.rooms.reading import EntryFilter
from tailrace_gateway.rooms.seats import CREATE, READ, WRITE
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.rooms import (
    Entry,
    EntryList,
    NewMessage,
    NewRoom,
    Room,
    RoomChange,
    RoomFork,
    RoomList,
    Seating,
    StopTurn,
)

_KEEP_ALIVE = b":\n\n"


class FollowingRoom(Struct, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0, description="Unless there is a `Last-Event-ID`.")] = 0
    follow: Annotated[bool, Meta(description="False ends the stream at the latest entry.")] = True


async def create_room(call: Call) -> Room:
    """Make a room. If this credential may decide approvals, so may its owners and approvers."""
    room = await call.gateway.rooms.create(call.caller, call.body)
    call.noted["room"] = room.id
    return room


async def list_rooms(call: Call) -> RoomList:
    """Rooms by id. A user's credential gets those in which the user has a seat."""
    return await call.gateway.rooms.page(call.caller, call.query)


async def get_room(call: Call) -> Room:
    """A room's agents and seats, and who is at work."""
    return await call.gateway.rooms.get(call.caller, call.path("id"))


async def change_room(call: Call) -> Room:
    """Change a room's agents, its lead or its bound on handoffs."""
    return await call.gateway.rooms.change(call.caller, call.path("id"), call.body)


async def delete_room(call: Call) -> None:
    """Remove a room's record, and cancel its turns."""
    await call.gateway.rooms.delete(call.caller, call.path("id"))


async def set_seat(call: Call) -> None:
    """Give a person a seat, change it, or take it away."""
    call.noted["user"] = call.body.person  # Under this name an erasure finds it.
    await call.gateway.rooms.seat(call.caller, call.path("id"), call.body)


async def post_message(call: Call) -> Entry:
    """Say something. It begins a turn of each agent that it addresses, or steers one."""
    return await call.gateway.rooms.post(call.caller, call.path("id"), call.body)


async def room_entries(call: Call) -> EntryList:
    """A page of the room's record, oldest first."""
    return await call.gateway.rooms.entries(call.caller, call.path("id"), call.query)


async def room_events(call: Call) -> Response:
    """The room's entries as server-sent events, whose ids are their `seq`."""
    rooms, caller, room = call.gateway.rooms, call.caller, call.path("id")
    given = call.request.headers.get("last-event-id", "").strip() or str(call.query.after)
    if not (given.isascii() and given.isdigit() and len(given) < 10):
        raise RequestError(f"{given[:40]!r} is not the number of one of the room's entries.")
    after, last = int(given), (await rooms.get(caller, room)).last_seq
    await rooms.entries(caller, room, EntryFilter(after, 1))  # So that a refusal has its status.
    follows = call.query.follow and call.request.method != "HEAD"

    async def frames() -> AsyncIterator[bytes]:
        # The reader resumes, and is then told why it ended.
        with suppress(Unavailable, NotFound):
            async with aclosing(rooms.follow(caller, room, after)) as pages:
                async for entries in pages:
                    yield b"".join(map(_frame, entries)) or _KEEP_ALIVE
                    if not follows and (not entries or entries[-1].seq >= last):
                        return

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(frames(), headers=headers, media_type="text/event-stream")


def _frame(entry: Entry) -> bytes:
    return b"id: %d\ndata: %b\n\n" % (entry.seq, msgspec.json.encode(entry))


async def stop_turn(call: Call) -> None:
    """Cancel an agent's turn: one's own or, for an owner, anyone's."""
    await call.gateway.rooms.stop(call.caller, call.path("id"), call.body.agent)


async def fork_room(call: Call) -> Room:
    """Make a room with this one's record up to an entry. That is not billed or done again."""
    room = await call.gateway.rooms.fork(call.caller, call.path("id"), call.body)
    call.noted["room"] = room.id
    return room


_ONE = "/v1/rooms/{id}"
_read = partial(Route, "GET", scope=READ, users=True)
_write = partial(Route, scope=WRITE, users=True)

ROUTES = [
    Route("POST", "/v1/rooms", create_room, Room, 201, body=NewRoom, scope=CREATE, users=True),
    _read("/v1/rooms", list_rooms, RoomList, query=RoomFilter),
    _read(_ONE, get_room, Room),
    _read(f"{_ONE}/entries", room_entries, EntryList, query=EntryFilter),
    _read(f"{_ONE}/events", room_events, query=FollowingRoom),
    _write("PATCH", _ONE, change_room, Room, body=RoomChange),
    _write("DELETE", _ONE, delete_room, status=204),
    _write("POST", f"{_ONE}/seats", set_seat, status=204, body=Seating),
    _write("POST", f"{_ONE}/messages", post_message, Entry, 201, body=NewMessage, audit="no"),
    _write("POST", f"{_ONE}/stop", stop_turn, status=204, body=StopTurn),
    Route("POST", f"{_ONE}/fork", fork_room, Room, 201, body=RoomFork, scope=CREATE, users=True),
]
