"""The leading gateway follows the journal, and does what each event calls for.

It publishes first and saves its cursors second, so a crash repeats a wake or a result and never
loses one. Runners ignore a repeated wake, and the results stream drops a repeated result.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from tailrace.bus import Bus
from tailrace.bus.control import Mirrored, switch_stopping
from tailrace.bus.feed import Appended, JournalFeed
from tailrace.bus.journal import JetStreamJournal, decode_event
from tailrace.bus.work import Wake
from tailrace.errors import TailraceError
from tailrace.postgres import Connection, load_cursors
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import Spawned
from tailrace_gateway import index
from tailrace_gateway.admission import Seats
from tailrace_gateway.control import RunControl
from tailrace_gateway.index import Change
from tailrace_gateway.outbound import Outbound
from tailrace_gateway.tenants import Consumers
from tailrace_schemas.api import Switch
from tailrace_schemas.events import Event

log = logging.getLogger("tailrace.gateway")

_TICK_SECONDS = 1.0
_CARRIED_BYTES = 32 << 10


class Coordinator:
    """One term as leader."""

    def __init__(
        self, bus: Bus, db: Connection, control: RunControl, switches: Mirrored[Switch]
    ) -> None:
        self._bus = bus
        self._db = db
        self._control = control
        self._switches = switches
        self._switches_seen = -1
        self._journal = JetStreamJournal(bus)
        self._outbound = Outbound(bus)
        self._seats = Seats(bus.settings.tenants)
        self._chores = Spawned()
        self._in_hand: set[str] = set()
        self._changes: dict[str, Change] = {}
        self._saved: dict[int, int] = {}

    async def lead(self) -> None:
        self._seats.agree_with(await index.admitted(self._db), time.monotonic())
        await self._admit_backlog()  # Before any newcomer can find the queue empty.
        feed = JournalFeed(self._bus, await load_cursors(self._db))
        next_tick = 0.0
        try:
            async with feed.following():
                while True:
                    await self._absorb(await feed.take(max(0.0, next_tick - time.monotonic())))
                    is_tick = time.monotonic() >= next_tick
                    if self._changes or is_tick:
                        await self._save(feed.cursors)
                    if is_tick:
                        await self._tick()
                        next_tick = time.monotonic() + _TICK_SECONDS
                    await self._admit_backlog()
        finally:
            await self._chores.finish()

    async def _absorb(self, batch: list[Appended]) -> None:
        now, wall = time.monotonic(), SYSTEM_CLOCK.now()
        latest: dict[str, Appended] = {}
        for appended in batch:
            self._seats.heard_from(appended.events[0].run, now)
            for event in appended.events:
                if event.type in index.INDEXED_TYPES:
                    self._change_of(event).apply(event, appended.position, wall)
                    latest[event.run] = appended

        for run in latest:
            if self._changes[run].stage != "admitted":
                self._seats.leave(run)
        sending: list[Awaitable[None]] = []
        for run, appended in latest.items():
            change, last = self._changes[run], appended.events[-1]
            if change.stage == "done":
                sending.append(self._deliver(change, last, appended.encoded[-1]))
            elif change.stage == "parked":
                sending.append(self._outbound.halted(last))
            elif change.stage == "ready" and self._may_go_at_once(change):
                sending.append(self._admit(change, appended if last.ordinal == 1 else None))
        sent = asyncio.gather(*sending)
        for appended in batch:
            for event, encoded in zip(appended.events, appended.encoded, strict=True):
                await self._outbound.progress(event, encoded)
        await sent

    def _change_of(self, event: Event[Raw]) -> Change:
        if event.run not in self._changes:
            self._changes[event.run] = Change(event.run, event.tenant)
        return self._changes[event.run]

    def _may_go_at_once(self, change: Change) -> bool:
        """A new run skips the queue in Postgres if nobody is in it."""
        if change.pool is None:
            return False
        lane = change.tenant, change.pool
        return (
            lane not in self._seats.backlog
            and self._seats.room(lane) > 0
            and not self._is_stopped(change)
        )

    def _is_stopped(self, change: Change) -> bool:
        assert change.agent is not None
        return switch_stopping(self._switches.items, change.tenant, change.agent) is not None

    def _admit(self, change: Change, whole: Appended | None = None) -> Coroutine[Any, Any, None]:
        """Take the seat now; the wake is sent when the result is awaited."""
        pool, ordinal = change.pool, change.wake_ordinal
        assert pool is not None and ordinal is not None
        self._seats.take(change.id, (change.tenant, pool), time.monotonic())
        wake = Wake(change.tenant, change.id, ordinal)
        if whole is not None and len(whole.encoded[0]) <= _CARRIED_BYTES:
            wake = Wake(change.tenant, change.id, ordinal, whole.position, tuple(whole.encoded))

        async def send() -> None:
            change.stage = "admitted" if await self._outbound.wake(pool, wake) else "ready"

        return send()

    async def _deliver(self, change: Change, event: Event[Raw], encoded: Raw) -> None:
        await self._outbound.halted(event)
        change.stage = "done" if await self._outbound.result(event, encoded) else "undelivered"

    async def _save(self, cursors: dict[int, int]) -> None:
        moved = {p: at for p, at in cursors.items() if at != self._saved.get(p)}
        changes, self._changes = self._changes, {}
        if changes or moved:
            still_open = await index.save(self._db, changes.values(), moved)
            self._seats.agree_with(still_open, time.monotonic())
            self._saved |= moved

    async def _admit_backlog(self) -> None:
        if self._switches_seen != self._switches.revision:
            self._switches_seen = self._switches.revision
            self._seats.backlog |= await index.reopen_queues(self._db)
        room = {lane: n for lane in self._seats.backlog if (n := self._seats.room(lane))}
        if not room:
            return
        ready = await index.oldest_ready(self._db, room)
        while stopped := list(filter(self._is_stopped, ready)):
            await index.set_aside(self._db, stopped)
            ready = await index.oldest_ready(self._db, room)
        sending = [self._admit(change) for change in ready]
        self._seats.backlog -= {lane for lane in room if self._seats.room(lane)}
        await asyncio.gather(*sending)
        self._seats.agree_with(await index.save(self._db, ready, {}), time.monotonic())

    async def _tick(self) -> None:
        undelivered: defaultdict[str, list[str]] = defaultdict(list)
        for why, run, (tenant, pool) in await index.due(self._db, SYSTEM_CLOCK.now()):
            if why == "timer":
                self._seats.backlog.add((tenant, pool))
            elif why == "deadline":
                self._see_to(run, partial(self._control.expire, tenant, run))
            elif run not in self._changes:
                undelivered[tenant].append(run)
        for tenant, runs in undelivered.items():
            self._see_to(tenant, partial(self._deliver_again, tenant, runs))
        grace = self._bus.settings.gateway.stall_grace
        for tenant, run in self._seats.stalled(time.monotonic(), grace):
            self._see_to(run, partial(self._control.release_if_stalled, tenant, run, grace))

    def _see_to(self, subject: str, chore: Callable[[], Awaitable[None]]) -> None:
        """Off the leader's loop. A chore that fails is found again by a later tick."""

        async def do() -> None:
            try:
                await chore()
            except TailraceError as error:
                log.debug("Will see to %s later: %s", subject, error)
            finally:
                self._in_hand.discard(subject)

        if subject not in self._in_hand:
            self._in_hand.add(subject)
            self._chores.start(do())

    async def _deliver_again(self, tenant: str, runs: list[str]) -> None:
        await Consumers(self._bus).trim(tenant)  # No new task may come to make the room.
        for run in runs:
            if last := await self._journal.last(tenant, run):
                encoded = Raw(msgspec.json.encode(last.events[-1]))
                if not await self._outbound.result(event := decode_event(encoded), encoded):
                    return
                self._change_of(event).stage = "done"
