"""`tailrace room`."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

import msgspec
from cyclopts import App, Parameter
from msgspec import UNSET
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace.errors import RequestError
from tailrace_cli.commands.arguments import read_text
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import age, one_line, out, paged, plain, table
from tailrace_schemas.rooms import DEFAULT_HANDOFFS, Entry, Room, RoomList, Seat

app = App(name="room", help="Talk in rooms of several people and agents.")

Several = Annotated[tuple[str, ...], Parameter(negative="", show_default=False)]


@app.command(sort_key=1)
async def create(
    *agents: str,
    owner: Several = (),
    approver: Several = (),
    participant: Several = (),
    observer: Several = (),
    title: str | None = None,
    max_handoffs: int = DEFAULT_HANDOFFS,
    common: Common = DEFAULTS,
) -> None:
    """Make a room.

    Args:
        agents: Its agents. The first answers the messages that mention nobody.
        owner: A person who may also manage the room. Repeat any of these for more people.
        approver: A person who may also decide its approvals.
        participant: A person who may post.
        observer: A person who may only read.
        title: What it is about.
        max_handoffs: How often in a row agents may hand off after one message.
    """
    given: dict[Seat, tuple[str, ...]] = {
        "observer": observer,
        "participant": participant,
        "approver": approver,
        "owner": owner,
    }
    seats = {person: seat for seat, people in given.items() for person in people}
    if len(seats) < sum(map(len, given.values())):
        raise RequestError("A person has one seat.")
    async with common.connect() as client:
        room = await client.rooms.create(
            agents, seats, lead=next(iter(agents), None), title=title, max_handoffs=max_handoffs
        )
    common.show(room, _described)


@app.command(name="list", sort_key=2)
async def list_rooms(
    *, user: str | None = None, limit: int = 20, after: str | None = None, common: Common = DEFAULTS
) -> None:
    """List rooms.

    Args:
        user: Only those in which this person has a seat.
        limit: How many to show.
        after: Where the previous page ended.
    """
    async with common.connect() as client:
        common.show(await client.rooms.list(user=user, limit=limit, after=after), _table)


@app.command(sort_key=3)
async def show(room: str, /, *, common: Common = DEFAULTS) -> None:
    """Show a room's agents and seats.

    Args:
        room: The room's id.
    """
    async with common.connect() as client:
        common.show(await client.rooms.get(room), _described)


@app.command(sort_key=4)
async def say(
    room: str,
    text: str,
    /,
    *,
    user: str | None = None,
    own_turn: Flag = False,
    no_wait: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Post a message, and show the room until the agents that it addresses have answered.

    Args:
        room: The room's id.
        text: The message, or - for standard input. @NAME mentions an agent or a person.
        user: Who says it.
        own_turn: Do not steer an agent that is at work; wait for it.
        no_wait: Only post it.
    """
    text = read_text(text) if text == "-" else text  # An @ here is a mention, and not a file.
    async with common.connect() as client:
        posted = await client.rooms.post(room, text, user=user, steer=not own_turn)
        _print(posted, common)
        if not no_wait:
            await _print_each(client.rooms.answers(room, posted), common)


@app.command(sort_key=5)
async def read(
    room: str, /, *, after: int = 0, follow: Flag = False, common: Common = DEFAULTS
) -> None:
    """Print a room's entries. With --json, one object a line.

    Args:
        room: The room's id.
        after: Begin after the entry of this number.
        follow: Go on printing them as they come.
    """
    async with common.connect() as client:
        if follow:
            client.retry_for = 60
            await _print_each(client.rooms.follow(room, after=after), common)
        place: int | None = after
        while place is not None:
            page = await client.rooms.entries(room, after=place)
            for entry in page.entries:
                _print(entry, common)
            place = page.next


@app.command(sort_key=6)
async def seat(
    room: str,
    person: str,
    seat: Literal["owner", "participant", "approver", "observer", "none"],
    /,
    *,
    common: Common = DEFAULTS,
) -> None:
    """Give a person a seat, change it, or take it away.

    Args:
        room: The room's id.
        person: The user's id.
        seat: The seat.
    """
    async with common.connect() as client:
        await client.rooms.seat(room, person, None if seat == "none" else seat)
        common.show(await client.rooms.get(room), _described)


@app.command(sort_key=7)
async def change(
    room: str, /, *agents: str, max_handoffs: int | None = None, common: Common = DEFAULTS
) -> None:
    """Replace a room's agents, or its bound on handoffs.

    Args:
        room: The room's id.
        agents: All its agents. The first answers the messages that mention nobody.
        max_handoffs: How often in a row agents may hand off after one message.
    """
    async with common.connect() as client:
        changed = await client.rooms.change(
            room,
            agents=agents or UNSET,
            lead=agents[0] if agents else UNSET,
            max_handoffs=UNSET if max_handoffs is None else max_handoffs,
        )
    common.show(changed, _described)


@app.command(sort_key=8)
async def stop(room: str, agent: str, /, *, common: Common = DEFAULTS) -> None:
    """Cancel an agent's turn.

    Args:
        room: The room's id.
        agent: The agent that is at work.
    """
    async with common.connect() as client:
        await client.rooms.stop(room, agent)
    common.show({"stopped": agent}, lambda _: plain(f"Stopped {agent}."))


@app.command(sort_key=9)
async def fork(
    room: str,
    /,
    *,
    at: int | None = None,
    message: str | None = None,
    user: str | None = None,
    agent: str | None = None,
    model: str | None = None,
    instructions: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Make a room with this one's past, which is not billed or done again.

    Args:
        room: The room's id.
        at: The last entry to copy. Without it, all are.
        message: Post this in the new room.
        user: Who says it.
        agent: Whose model or instructions to replace, if not the lead's.
        model: An alias for it to use.
        instructions: Its instructions: text, - or @FILE.
    """
    text = instructions and read_text(instructions)
    async with common.connect() as client:
        forked = await client.rooms.fork(
            room, at, message=message, user=user, agent=agent, model=model, instructions=text
        )
    common.show(forked, _described)


@app.command(sort_key=10)
async def delete(room: str, /, *, common: Common = DEFAULTS) -> None:
    """Remove a room's record, and cancel its turns.

    Args:
        room: The room's id.
    """
    async with common.connect() as client:
        await client.rooms.delete(room)
    common.show({"deleted": room}, lambda _: plain(f"Deleted {room}."))


async def _print_each(entries: AsyncGenerator[Entry], common: Common) -> None:
    async with aclosing(entries):
        async for entry in entries:
            _print(entry, common)


def _print(entry: Entry, common: Common) -> None:
    if common.json:
        out.out(json.dumps(msgspec.to_builtins(entry)))
    else:
        out.print(_line(entry), crop=False)


def _line(entry: Entry) -> Text:
    """One line each, so that no text can pose as another entry."""
    agent = f"{entry.agent} (agent)"
    who, what = {
        "message": (entry.user, entry.text),
        "reply": (agent, entry.text),
        "handoff": (f"{agent} to {', '.join(entry.to)}", entry.text),
        "started": (None, f"{entry.agent} works for {entry.user}: {entry.run_id}"),
        "waiting": (None, f"{entry.agent} waits for a person: {entry.approval}"),
        "failed": (None, f"{entry.agent} ended with {entry.error}. {entry.text}".strip()),
        "seated": (None, f"{entry.user}'s seat is now: {entry.seat or 'none'}"),
        "erased": (None, "(erased)"),
    }[entry.kind]
    said = one_line(what, "" if who else "dim", limit=len(what))
    return Text.assemble(
        (f"{entry.seq:>4} ", "dim"), plain(f"{who}: " if who else "", "bold"), said
    )


def _table(page: RoomList) -> RenderableType:
    rows = (
        (
            each.id,
            each.title or "",
            " ".join(each.agents),
            str(len(each.seats)),
            age(each.active_at),
        )
        for each in page.rooms
    )
    headings = ("Room", "Title", "Agents", "People", "Idle")
    return paged(table(headings, rows, empty="There are no rooms."), page.next)


def _described(room: Room) -> RenderableType:
    lines = {
        "Room": room.id,
        "Title": room.title,
        "Forked from": room.origin,
        "Agents": ", ".join(a + " (lead)" * (a == room.lead) for a in room.agents),
        "People": ", ".join(f"{person} ({seat})" for person, seat in room.seats.items()),
        "Approvals": "its owners and approvers may decide" if room.seats_decide else None,
        "At work": ", ".join(f"{agent} in {run}" for agent, run in room.working.items()),
        "Entries": str(room.last_seq),
    }
    return Group(*(plain(f"{label}: {value}") for label, value in lines.items() if value))
