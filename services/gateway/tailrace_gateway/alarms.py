"""Wall-clock times to wait for, one for each key."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import NoReturn

from tailrace.postgres import Connection
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import background

LONGEST_SLEEP = 10.0
"""A sleep does not notice that the clock was set, or that the machine was suspended."""

type Key = tuple[str, ...]


class Alarms:
    def __init__(self) -> None:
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
        stored: Callable[[], Awaitable[Iterable[tuple[Key, datetime]]]],
        ring: Callable[[Key], object],
    ) -> AsyncIterator[None]:
        """Ring at the stored times, and at once for each key that the channel announces.

        `db` holds the leader's lock, so the term ends if a notification could be lost.
        """

        def announced(_db: object, _pid: int, _channel: str, payload: object) -> None:
            # By way of an alarm, so that nothing begins once the term is over.
            self.set(tuple(str(payload).split()), SYSTEM_CLOCK.now())

        await db.add_listener(channel, announced)
        for key, time in await stored():
            self.set(key, time)
        async with background(self.keep_ringing(ring)):
            yield

    async def keep_ringing(self, ring: Callable[[Key], object]) -> NoReturn:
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
