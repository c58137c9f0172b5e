"""Keeping the tasks of one session in the order in which they were sent."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count

from tailrace.bus import Bus
from tailrace.tasks import backoff
from tailrace_gateway.stored import next_stored
from tailrace_schemas import subjects
from tailrace_schemas.cloudevent import Incoming, from_nats
from tailrace_schemas.errors import Invalid

type Session = tuple[object, object]

_MOST_REMEMBERED = 512


def session_of(event: Incoming) -> Session | None:
    """The user and the session that a task names, before anything has checked it."""
    if not isinstance(event.data, dict) or not isinstance(name := event.data.get("session"), str):
        return None
    user = event.data.get("user")
    return user[:256] if isinstance(user, str) else None, name[:256]


def in_session_order[T](
    batch: Iterable[Incoming], accept: Callable[[Incoming], Awaitable[T]]
) -> list[asyncio.Task[T]]:
    """Accept all at once, except that each task of a session needs the one before it accepted."""

    async def after(before: Awaitable[T] | None, event: Incoming) -> T:
        if before is not None:
            await before
        return await accept(event)

    accepting = []
    latest: dict[Session | None, asyncio.Task[T]] = {}
    for event in batch:
        session = session_of(event)
        before = None if session is None else latest.get(session)
        latest[session] = asyncio.create_task(after(before, event))
        accepting.append(latest[session])
    return accepting


class IntakeOrder:
    """For a tenant's intake stream.

    An earlier task may be with another gateway, or waiting to be delivered again. Either way it is
    still in the stream, since a work queue removes a message only when it is acknowledged.
    """

    def __init__(self, bus: Bus, tenant: str, in_hand: Mapping[int, asyncio.Task[bool]]) -> None:
        """`in_hand` has what the door is handling, which gives False if it is put back."""
        self._bus = bus
        self._stream = subjects.intake_stream(tenant)
        self._subject = subjects.intake(tenant)
        self._in_hand = in_hand
        self._sessions: dict[int, Session] = {}
        self._seen_through = 0
        """Each task up to here that names a session is in `_sessions`, or has been accepted."""
        self._surveying = asyncio.Lock()

    def note(self, sequence: int, session: Session | None) -> None:
        if session is not None:
            self._sessions[sequence] = session
        if sequence == self._seen_through + 1:
            self._seen_through = sequence

    def done(self, sequence: int) -> None:
        self._sessions.pop(sequence, None)

    async def turn_of(self, sequence: int, session: Session) -> None:
        """Return once the session's earlier tasks are accepted or refused."""
        await self._survey(sequence - 1)
        earlier = [at for at, other in self._sessions.items() if at < sequence and other == session]
        if earlier:
            await self._gone(max(earlier))  # It has waited for the rest in the same way.

    async def _gone(self, sequence: int) -> None:
        for looks in count(1):
            if handling := self._in_hand.get(sequence):
                await asyncio.wait([handling])
                if handling.exception() is None and handling.result():
                    return
            elif await self._bus.stored(self._stream, seq=sequence):
                await asyncio.sleep(backoff(looks, first=0.004, cap=0.25))
            else:
                self.done(sequence)
                return

    async def _survey(self, through: int) -> None:
        """Look once at each unacknowledged task that did not come by this gateway."""
        async with self._surveying:
            if len(self._sessions) > _MOST_REMEMBERED:  # Most were accepted elsewhere long ago.
                self._sessions, self._seen_through = {}, 0
            while (start := self._seen_through + 1) <= through:
                reached = start if start in self._sessions else await self._peek(start) or through
                self._seen_through = max(self._seen_through, reached)

    async def _peek(self, start: int) -> int | None:
        """Note the first task that is left from `start` on, and return its sequence."""
        found = await next_stored(self._bus, self._stream, self._subject, start)
        if found is None:
            return None
        with suppress(Invalid):
            self.note(found.seq, session_of(from_nats(found.headers, found.data)))
        return found.seq
