"""The leading gateway follows the journal, and does what each event calls for.

It publishes first and saves its cursors second, so a crash repeats a wake or a result and never
loses one. Runners ignore a repeated wake, and the results stream drops a repeated result.
"""

import asyncio
import time
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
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
from tailrace_gateway.reaper import Reaper
from tailrace_schemas.api import Switch
from tailrace_schemas.events import Event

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
        self._reaper = Reaper(bus, db)
        self._chores = Spawned()
        self._in_hand: set[str] = set()
        self._changes: dict[str, Change] = {}
        self._saved: dict[int, int] = {}

    async def lead(self) -> None:
        self._seats.agree_with(await index.admitted(self._db), time.monotonic())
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
            if appended.by_reference:
                self._change_of(appended.events[0]).has_payloads = True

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
        if change.pool is None or change.agent is None:
            return False
        lane = change.tenant, change.pool
        return (
            lane not in self._seats.backlog
            and self._seats.room(lane) > 0
            and not switch_stopping(self._switches.items, change.tenant, change.agent)
        )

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
            self._seats.backlog |= await index.lanes_with_backlog(self._db)
        room = {lane: n for lane in self._seats.backlog if (n := self._seats.room(lane))}
        if not room:
            return
        ready = await index.oldest_ready(self._db, room, self._switches.items)
        sending = [self._admit(change) for change in ready]
        self._seats.backlog -= {lane for lane in room if self._seats.room(lane)}
        await asyncio.gather(*sending)
        self._seats.agree_with(await index.save(self._db, ready, {}), time.monotonic())

    async def _tick(self) -> None:
        for why, run, lane in await index.due(self._db, SYSTEM_CLOCK.now()):
            if why == "timer":
                self._seats.backlog.add(lane)
            elif why == "deadline":
                self._see_to(run, self._control.expire(lane[0], run))
            else:
                self._see_to(run, self._deliver_again(lane[0], run))
        grace = self._bus.settings.gateway.stall_grace
        for tenant, run in self._seats.stalled(time.monotonic(), grace):
            self._see_to(run, self._control.release_if_stalled(tenant, run, grace))
        await self._reaper.reap()

    def _see_to(self, run: str, chore: Coroutine[Any, Any, object]) -> None:
        """Off the leader's loop. A chore that fails is found again by a later tick."""

        async def do() -> None:
            try:
                with suppress(TailraceError):
                    await chore
            finally:
                self._in_hand.discard(run)

        if run in self._in_hand:
            chore.close()
        else:
            self._in_hand.add(run)
            self._chores.start(do())

    async def _deliver_again(self, tenant: str, run: str) -> None:
        last = await self._journal.last(tenant, run)
        if last is not None:
            encoded = Raw(msgspec.json.encode(last.events[-1]))
            if not await self._outbound.result(event := decode_event(encoded), encoded):
                return
            self._change_of(event).stage = "done"
