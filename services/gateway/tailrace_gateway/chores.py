"""Work that the leader does off its loop. Each chore is idempotent, and has one subject."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from itertools import batched
from typing import NoReturn

from tailrace.errors import TailraceError, Unavailable
from tailrace.postgres import Connection
from tailrace.tasks import Spawned, until_available

log = logging.getLogger("tailrace.gateway")

type Subject = tuple[str, ...]
"""It starts with the tenant."""

type Chore = Callable[[], Awaitable[object]]

_AT_ONCE = 32
"""For each tenant, so that one tenant's flood delays no other."""
_OLD_AT_ONCE = 16


class Chores:
    def __init__(self) -> None:
        self._spawned = Spawned()
        self._slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_AT_ONCE))
        self._in_hand: dict[Subject, asyncio.Task[None]] = {}
        self._wanted: dict[Subject, Chore] = {}

    def see_to(self, subject: Subject, chore: Chore) -> asyncio.Task[None]:
        """If the subject is in hand it is seen to once more, as that look may have been early."""
        self._wanted[subject] = chore
        if subject not in self._in_hand:
            self._in_hand[subject] = self._spawned.start(self._do(subject))
        return self._in_hand[subject]

    def inherit(self, chores: Iterable[tuple[Subject, Chore]]) -> None:
        """What an earlier leader may have left undone: a few at a time, so new work goes first."""

        async def work_through() -> None:
            for some in batched(chores, _OLD_AT_ONCE):
                await asyncio.wait([self.see_to(*each) for each in some])

        self._spawned.start(work_through())

    @asynccontextmanager
    async def announced(
        self, db: Connection, channel: str, chore_for: Callable[..., tuple[Subject, Chore]]
    ) -> AsyncIterator[None]:
        """See to what each notification's words call for, and finish on leaving.

        `db` holds the leader's lock, so the term ends if a notification could be lost.
        """
        is_over = False

        def hear(_db: object, _pid: int, _channel: str, payload: object) -> None:
            if not is_over:
                self.see_to(*chore_for(*str(payload).split()))

        await db.add_listener(channel, hear)
        try:
            yield
        finally:
            is_over = True
            await self.finish()

    async def finish(self) -> None:
        await self._spawned.finish()

    async def _do(self, subject: Subject) -> None:
        try:
            while chore := self._wanted.pop(subject, None):
                await self._attempt(subject, chore)
        finally:
            del self._in_hand[subject]

    async def _attempt(self, subject: Subject, chore: Chore) -> None:
        async def in_a_slot() -> None:
            async with self._slots[subject[0]]:
                await chore()

        try:
            await until_available(in_a_slot)
        except TailraceError as error:
            log.debug("Nothing to do for %s: %s", subject, error)


async def keep_dropping(
    drop: Callable[[timedelta], Awaitable[object]], retention: timedelta, seconds: float
) -> NoReturn:
    """Drop what is older than `retention`, and again at once if `drop` returns anything."""
    while True:
        with suppress(Unavailable):
            if await drop(retention):
                continue
        await asyncio.sleep(min(seconds, retention.total_seconds()))
