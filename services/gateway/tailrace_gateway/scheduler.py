"""The leading gateway looks at a schedule when its time comes, or when someone changes it."""

import asyncio
import logging
from collections import Counter
from contextlib import AbstractAsyncContextManager, suppress
from datetime import timedelta

from tailrace.errors import Unavailable
from tailrace.ports import Fenced
from tailrace.postgres import Connection, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import backoff
from tailrace_gateway.alarms import RETENTION, Alarms, Key
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.schedule_firing import DueTime
from tailrace_gateway.schedule_store import CHANNEL

log = logging.getLogger("tailrace.gateway")

_LONGEST_PAUSE = 30
_WATCH_SECONDS = 60


class Scheduler:
    """One term as leader. A schedule's key is its tenant and its id."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._store = gateway.schedules.store
        self._retention = gateway.bus.settings.storage.retention
        self._alarms = Alarms()
        self._failures = Counter[Key]()
        self._watching: dict[Key, asyncio.Task[None]] = {}

    def firing(self, db: Connection) -> AbstractAsyncContextManager[None]:
        return self._alarms.ringing(db, CHANNEL, self._store.pending, self._attempt)

    async def _attempt(self, key: Key) -> None:
        try:
            with reachable():
                await (self._drop_finished() if key == RETENTION else self._look_at(key))
        except Exception as error:
            if not isinstance(error, Unavailable | Fenced):
                log.exception("The schedule %s failed, and will be tried again", key[1])
            self._failures[key] += 1
            pause = backoff(self._failures[key], first=0.5, cap=_LONGEST_PAUSE)
            self._alarms.set(key, SYSTEM_CLOCK.now() + timedelta(seconds=pause))
        else:
            del self._failures[key]

    async def _look_at(self, key: Key) -> None:
        if watching := self._watching.pop(key, None):
            watching.cancel()
        while (row := await self._store.with_id(key[1])) and not (row.paused or row.stopped):
            if row.next_at is None:
                self._alarms.set(RETENTION, SYSTEM_CLOCK.now() + self._retention)
                return
            if row.next_at > SYSTEM_CLOCK.now():
                self._alarms.set(key, row.next_at)
                return
            if behind := await DueTime(self._gateway, row, row.next_at).deal_with():
                self._watching[key] = self._alarms.spawned.start(self._await_end(key, behind.run))
                return

    async def _await_end(self, key: Key, run: str) -> None:
        with suppress(Exception):  # The next look meets the same trouble, and reports it.
            await self._gateway.watcher.view(key[0], run, _WATCH_SECONDS)
        self._alarms.set(key, SYSTEM_CLOCK.now())

    async def _drop_finished(self) -> None:
        if oldest := await self._store.drop_finished(SYSTEM_CLOCK.now() - self._retention):
            self._alarms.set(RETENTION, oldest + self._retention)
