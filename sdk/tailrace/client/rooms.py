"""A tenant's rooms."""

import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from types import NoneType
from typing import TYPE_CHECKING, Any

from msgspec import UNSET, UnsetType

from tailrace.client.answers import decode
from tailrace.client.base import BaseClient
from tailrace.client.sse import SseParser
from tailrace.client.task import Amount, run_budget
from tailrace.client.transport import Patience, Transport
from tailrace.errors import NotFound, Unavailable
from tailrace_schemas.rooms import (
    DEFAULT_HANDOFFS,
    ROOM_ID,
    Entry,
    EntryList,
    NewMessage,
    Room,
    RoomChange,
    RoomFork,
    RoomList,
    Seat,
    StopTurn,
)

if TYPE_CHECKING:
    from tailrace.agent import Agent

type Named = Agent[Any, Any] | str


class Rooms:
    """`client.rooms`. `user` names the person for whom a product's credential speaks."""

    def __init__(self, client: BaseClient, transport: Transport) -> None:
        self._client = client
        self._transport = transport

    async def create(
        self,
        agents: Sequence[Named] = (),
        seats: Mapping[str, Seat] | None = None,
        *,
        lead: Named | None = None,
        title: str | None = None,
        max_handoffs: int = DEFAULT_HANDOFFS,
        id: str | None = None,
    ) -> Room:
        """`lead` answers the messages that mention nobody. The same `id` finds the same room."""
        body = {"agents": _names(agents), "seats": dict(seats or {}), "lead": lead and _name(lead)}
        rest = {"title": title, "max_handoffs": max_handoffs, "id": id or str(uuid.uuid4())}
        return await self._post("/v1/rooms", Room, body | rest)

    async def get(self, room: str) -> Room:
        return await self._client.request("GET", _path(room), Room)

    async def list(
        self, *, user: str | None = None, limit: int | None = None, after: str | None = None
    ) -> RoomList:
        """One page. Pass its `next` as `after` for the following one."""
        query = {"user": user, "limit": limit, "after": after}
        return await self._client.request("GET", "/v1/rooms", RoomList, query=query)

    async def change(
        self,
        room: str,
        *,
        agents: Sequence[Named] | UnsetType = UNSET,
        lead: Named | UnsetType | None = UNSET,
        max_handoffs: int | UnsetType = UNSET,
    ) -> Room:
        named = lead if isinstance(lead, str | UnsetType | None) else lead.name
        body = RoomChange(UNSET if agents is UNSET else _names(agents), named, max_handoffs)
        return await self._client.request("PATCH", _path(room), Room, body=body)

    async def seat(self, room: str, person: str, seat: Seat | None) -> None:
        """None takes the person out of the room."""
        await self._post(f"{_path(room)}/seats", NoneType, {"person": person, "seat": seat})

    async def post(
        self,
        room: str,
        text: str,
        *,
        user: str | None = None,
        to: Sequence[Named] | None = None,
        steer: bool = True,
        budget: Amount | None = None,
        id: str | None = None,
    ) -> Entry:
        """`to` replaces the text's mentions of agents. The same `id` is posted once."""
        agents = None if to is None else _names(to)
        body = NewMessage(text, agents, steer, run_budget(budget), user, id or str(uuid.uuid4()))
        return await self._post(f"{_path(room)}/messages", Entry, body)

    async def entries(self, room: str, *, after: int = 0, limit: int | None = None) -> EntryList:
        query = {"after": after, "limit": limit}
        return await self._client.request("GET", f"{_path(room)}/entries", EntryList, query=query)

    async def follow(self, room: str, *, after: int = 0) -> AsyncGenerator[Entry]:
        """Each entry past `after` once, across lost connections, for as long as you read."""
        path, patience = f"{_path(room)}/events", Patience(self._client.retry_for)
        while True:
            parser = SseParser()
            try:
                async with self._transport.open("GET", path, {"after": after}, {}) as response:
                    async for chunk in response.content.iter_any():
                        patience.renew()
                        for data in parser.feed(chunk):
                            entry = decode(data, Entry)
                            after = entry.seq
                            yield entry
                raise Unavailable(f"The gateway ended {path}.")
            except Unavailable as error:
                await patience.wait_out(error)

    async def answers(self, room: str, message: Entry) -> AsyncGenerator[Entry]:
        """The entries after a message, until each agent that it set to work has ended its turn."""
        awaited = {(agent, message.seq) for agent in message.to}
        if not awaited:
            return
        latest, ours = message.seq, set[str | None]()
        async with aclosing(self.follow(room, after=message.seq)) as entries:
            async for entry in entries:
                yield entry
                ended = {(entry.agent or "", seq) for seq in entry.answers}
                if entry.kind in ("reply", "failed") and ended & awaited:
                    awaited -= ended
                    ours.add(entry.run_id)
                    latest = (await self.get(room)).last_seq  # A handoff is stored with its reply.
                elif entry.kind == "handoff" and entry.run_id in ours:
                    awaited.add((entry.to[0], entry.seq))
                if not awaited and entry.seq >= latest:
                    return

    async def stop(self, room: str, agent: Named) -> None:
        """Cancel the agent's turn."""
        body = StopTurn(_name(agent))
        await self._client.request("POST", f"{_path(room)}/stop", NoneType, body=body)

    async def fork(
        self,
        room: str,
        at: int | None = None,
        *,
        message: str | None = None,
        user: str | None = None,
        agent: Named | None = None,
        model: str | None = None,
        instructions: str | None = None,
    ) -> Room:
        """A room with this one's entries up to `at`. `model` and `instructions` are `agent`'s."""
        named = None if agent is None else _name(agent)
        body = RoomFork(at, message, named, model, instructions, user, str(uuid.uuid4()))
        return await self._post(f"{_path(room)}/fork", Room, body)

    async def delete(self, room: str) -> None:
        await self._client.request("DELETE", _path(room), NoneType)

    async def _post[Answer](self, path: str, returns: type[Answer], body: object) -> Answer:
        return await self._client.request("POST", path, returns, body=body, repeatable=True)


def _name(agent: Named) -> str:
    return agent if isinstance(agent, str) else agent.name


def _names(agents: Sequence[Named]) -> tuple[str, ...]:
    return (agents,) if isinstance(agents, str) else tuple(map(_name, agents))


def _path(room: str) -> str:
    if not ROOM_ID.fullmatch(room):
        raise NotFound(f"{room!r} is not a room's id, which is room_ and 32 hex digits.")
    return f"/v1/rooms/{room}"
