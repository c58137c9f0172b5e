"""Chores that the leader does at wall-clock times, one time for each key."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from tailrace.postgres import Connection
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import Spawned, background
from tailrace_gateway.chores import Chores

LONGEST_SLEEP = 10.0
"""A sleep does not notice that the clock was set, or that the machine was suspended."""

type Key = tuple[str, ...]

RETENTION: Key = ("", "retention")
"""For dropping what has been kept long enough. It rings at the start of each term."""


class Alarms:
    def __init__(self) -> None:
        self.spawned = Spawned()
        """What the chores start beside themselves. It ends with the term, after they have."""
        self._times: dict[Key, datetime] = {}
        self._heap: list[tuple[datetime, Key]] = []
        self._sooner = asyncio.Event()

    def set(self, key: Key, time: datetime) -> None:
        """An earlier alarm stands, so that no order of calls can make one ring late."""
        if key in self._times and self._times[key] <= time:
            return
        self._times[key] = time
        heapq.heappush(self._heap, (time, key))
        if len(self._heap) > 2 * len(self._times) + 64:  # Mostly times that have been replaced.
            self._heap = sorted((time, key) for key, time in self._times.items())
        if self._heap[0] == (time, key):
            self._sooner.set()

    @asynccontextmanager
    async def ringing(
        self,
        db: Connection,
        channel: str,
        stored: Callable[[], Awaitable[Iterable[Iterable[Any]]]],
        chore: Callable[[Key], Awaitable[object]],
    ) -> AsyncIterator[None]:
        """One term: do the chore at each stored time, and for each key that the channel announces.

        A stored row is a tenant, a name and a time.
        `db` holds the leader's lock, so the term ends if a notification could be lost.
        """

        def announced(_db: object, _pid: int, _channel: str, payload: object) -> None:
            # By way of an alarm, so that nothing begins once the term is over.
            self.set(tuple(str(payload).split()), SYSTEM_CLOCK.now())

        chores = Chores()
        self.set(RETENTION, SYSTEM_CLOCK.now())
        try:
            await db.add_listener(channel, announced)
            for tenant, name, time in await stored():
                self.set((tenant, name), time)
            async with background(self._ring(lambda key: chores.see_to(key, partial(chore, key)))):
                yield
        finally:
            await chores.finish()
            await self.spawned.finish()

    async def _ring(self, ring: Callable[[Key], object]) -> NoReturn:
        while True:
            now = SYSTEM_CLOCK.now()
            while self._heap and self._heap[0][0] <= now:
                time, key = heapq.heappop(self._heap)
                if self._times.get(key) == time:
                    del self._times[key]
                    ring(key)
            self._sooner.clear()
            left = (self._heap[0][0] - now).total_seconds() if self._heap else None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sooner.wait(), left and min(left, LONGEST_SLEEP))
