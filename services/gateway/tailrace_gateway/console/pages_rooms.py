"""Rooms, as a chat."""

from starlette.responses import Response

from tailrace_gateway.console.pages_runs import agent_names
from tailrace_gateway.console.visit import Page, View, Visit, go_to, view
from tailrace_schemas.rooms import EntryList, Room, RoomList

_SHOWN = 100


async def rooms(visit: Visit) -> View:
    found = await visit.ask(RoomList, "GET /v1/rooms", after=visit.asked("after"))
    return view("rooms", found=found, agents=await agent_names(visit))


async def create(visit: Visit) -> Response:
    agents = [name.removeprefix("agent:") for name in visit.form if name.startswith("agent:")]
    owner = visit.caller.user or visit.filled("owner")
    wanted = {
        "title": visit.filled("title"),
        "agents": agents,
        "lead": next(iter(agents), None),
        "seats": {owner: "owner"} if owner else {},
        "id": visit.repeat_id,
    }
    return go_to("rooms", (await visit.ask(Room, "POST /v1/rooms", wanted)).id)


async def room(visit: Visit) -> View:
    found = await visit.ask(Room, "GET /v1/rooms/{id}", id=visit.path("id"))
    after = visit.asked("after") or max(0, found.last_seq - _SHOWN)
    page = await visit.ask(
        EntryList, "GET /v1/rooms/{id}/entries", id=found.id, after=after, limit=_SHOWN
    )
    first = page.entries[0].seq if page.entries else 1
    earlier = max(0, first - 1 - _SHOWN) if first > 1 else None
    return view("room", room=found, page=page, earlier=earlier)


async def post(visit: Visit) -> Response:
    user = visit.filled("user")
    message = {"text": visit.form.get("text", ""), "user": user, "id": visit.repeat_id}
    await visit.respond("POST /v1/rooms/{id}/messages", message, id=visit.path("id"))
    return go_to("rooms", visit.path("id"), speaker=user)


async def stop(visit: Visit) -> Response:
    turn = {"agent": visit.filled("agent")}
    await visit.respond("POST /v1/rooms/{id}/stop", turn, id=visit.path("id"))
    return go_to("rooms", visit.path("id"))


PAGES = [
    Page("GET", "/rooms", rooms),
    Page("POST", "/rooms", create, rooms),
    Page("GET", "/rooms/{id}", room),
    Page("POST", "/rooms/{id}", post, room),
    Page("POST", "/rooms/{id}/stop", stop, room),
]
