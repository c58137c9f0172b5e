"""The leading gateway follows the journal, and does what each event calls for.

It publishes first and saves its cursors second, so a crash repeats a wake or a result and never
loses one. Runners ignore a repeated wake, and the results stream drops a repeated result.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Coroutine
from contextlib import nullcontext
from functools import partial
from itertools import compress, starmap
from typing import Any

import msgspec
from msgspec import Raw

from tailrace.bus.control import switch_stopping
from tailrace.bus.feed import Appended, JournalFeed
from tailrace.bus.work import Wake
from tailrace.postgres import Connection, load_cursors
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import background, until_beat
from tailrace_gateway import index, verdicts
from tailrace_gateway.admission import Seats
from tailrace_gateway.approvals import is_of
from tailrace_gateway.ballast import keep_ballast
from tailrace_gateway.chores import Chore, Chores, Subject
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.idle_parents import keep_finding_idle_parents
from tailrace_gateway.index import Change
from tailrace_gateway.lifetimes import Lifetimes, Told, is_open
from tailrace_gateway.lost_wakes import LostWakes
from tailrace_gateway.observer import Observer
from tailrace_gateway.outbound import Outbound
from tailrace_gateway.permits import permit_for
from tailrace_gateway.restoring import restored_at
from tailrace_gateway.results import Results
from tailrace_gateway.trees import Trees
from tailrace_gateway.turns import Turns
from tailrace_schemas.approvals import Approval
from tailrace_schemas.events import Event
from tailrace_schemas.oversight import Ruling

_TICK_SECONDS = 1.0
_NEEDS_A_PERSON = "parked", "asking"
_CARRIED_BYTES = 32 << 10


class Coordinator:
    """One term as leader."""

    def __init__(self, gateway: Gateway, db: Connection) -> None:
        self._bus = bus = gateway.bus
        self._db = db
        self._pool = gateway.pool
        self._lifetimes = Lifetimes(bus, db)
        self._control = gateway.control
        self._approvals = gateway.approvals
        self._switches = gateway.switches
        self._switches_seen = -1
        self._outbound = Outbound(bus)
        self._seats = Seats(gateway.roster)
        self._turns = Turns(bus, gateway.pool)
        self._trees = Trees(bus, gateway.catalogue)
        self._chores = Chores()
        self._results = Results(bus, gateway.pool, self._chores)
        self._lost_wakes = LostWakes(bus, gateway.pool)
        self._observer = Observer(bus, gateway.pool)
        self._changes: dict[str, Change] = {}
        self._rulings: list[Ruling] = []
        self._saved: dict[int, int] = {}

    async def lead(self) -> None:
        self._restored_at = await restored_at(self._bus)
        self._seats.agree_with(await index.admitted(self._db), time.monotonic())
        has_more = await self._admit_backlog()  # Before any newcomer can find the queue empty.
        feed = JournalFeed(self._bus, await load_cursors(self._db))
        next_tick = 0.0
        try:
            self._chores.inherit(map(self._next_turn, await index.waiting_sessions(self._db)))
            self._chores.inherit(starmap(self._reconciling, await index.waiting_parents(self._db)))
            async with (
                feed.following(),
                background(keep_finding_idle_parents(self._pool, self._reconcile)),
                self._observer.observing(),
                background(self._lost_wakes.keep_looking(), keep_ballast(self._bus)),
            ):
                while True:
                    patience = 0.0 if has_more else max(0.0, next_tick - time.monotonic())
                    await self._absorb(await feed.take(patience))
                    is_tick = time.monotonic() >= next_tick
                    if self._changes or is_tick:
                        await self._save(feed.cursors)
                    self._turns.index_reached(feed.cursors)
                    if is_tick:
                        await self._tick()
                        next_tick = time.monotonic() + until_beat(_TICK_SECONDS)
                    has_more = await self._admit_backlog()
        finally:
            await self._chores.finish()

    async def _absorb(self, batch: list[Appended]) -> None:
        now, wall = time.monotonic(), SYSTEM_CLOCK.now()
        told: list[Told] = []
        sources: list[tuple[Appended, Raw]] = []
        for appended in batch:
            for event, encoded in zip(appended.events, appended.encoded, strict=True):
                self._seats.heard_from(event.run, now)
                if fact := index.indexed_fact(event):
                    told.append((event, fact, appended.position))
                    sources.append((appended, encoded))
        # The event that was indexed: a runner may have put anything after it in the same record.
        latest: dict[str, tuple[Appended, Event[Raw], Raw]] = {}
        announced: list[tuple[Event[Raw], Raw]] = []
        sound = zip(told, sources, strict=True)
        for (event, fact, position), (appended, encoded) in compress(
            sound, await self._lifetimes.bear_out(told)
        ):
            self._change_of(event).apply(event, fact, position, wall)
            latest[event.run] = appended, event, encoded
            self._observer.count(event, fact)
            self._rulings += verdicts.at_the_door(event, fact)
            if isinstance(fact, Approval) and is_of(fact, event.run):
                announced.append((event, encoded))
        batch = await self._lifetimes.without_strays(batch)
        for appended in batch:
            self._rulings += verdicts.in_the_run(appended)

        for run in latest:
            if self._changes[run].stage != "admitted":
                self._seats.leave(run)
        sending: list[Awaitable[None]] = list(starmap(self._results.announce, announced))
        for run, (appended, last, encoded) in latest.items():
            change = self._changes[run]
            if change.stage == "done":
                sending.append(self._deliver(change, last, encoded))
            elif change.stage in _NEEDS_A_PERSON:
                sending.append(self._outbound.halted(last))
            elif change.stage == "ready" and self._may_go_at_once(change):
                is_new = appended.events[-1].ordinal == 1
                sending.append(self._admit(change, appended if is_new else None))
        sent = asyncio.gather(*sending)
        for appended in batch:
            for event, encoded in zip(appended.events, appended.encoded, strict=True):
                await self._outbound.progress(event, encoded)
        await sent
        self._observer.narrate(batch)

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
        permit = permit_for(self._bus, change)
        wake = Wake(change.tenant, change.id, ordinal, permit, restored_at=self._restored_at)
        if whole is not None and len(whole.encoded[0]) <= _CARRIED_BYTES:
            wake = msgspec.structs.replace(
                wake, position=whole.position, events=tuple(whole.encoded)
            )

        async def send() -> None:
            change.stage = "admitted" if await self._outbound.wake(pool, wake) else "ready"

        return send()

    async def _deliver(self, change: Change, event: Event[Raw], encoded: Raw) -> None:
        await self._outbound.halted(event)
        if change.parent is None and not await self._results.hand_over(event, encoded):
            change.stage = "undelivered"

    async def _deliver_again(self, tenant: str, runs: list[str]) -> None:
        async for result in self._results.hand_over_late(tenant, runs):
            self._change_of(result).stage = "done"

    async def _save(self, cursors: dict[int, int]) -> None:
        moved = {p: at for p, at in cursors.items() if at != self._saved.get(p)}
        changes, self._changes = self._changes, {}
        rulings, self._rulings = self._rulings, []
        if changes or moved:
            async with self._db.transaction() if rulings else nullcontext():
                rows = await index.save(self._db, changes.values(), moved)
                if rulings:
                    await verdicts.add(self._db, rulings)
            self._seats.agree_with(rows, time.monotonic())
            self._saved |= moved
            for row in rows:
                self._follow_up(row)

    def _follow_up(self, row: index.Row) -> None:
        if row.stage == "children":
            self._reconcile(row.tenant, row.id)
        elif row.stage == "done" and row.parent is not None:
            self._reconcile(row.tenant, row.parent)
        elif row.stage in _NEEDS_A_PERSON and row.root is not None:
            aside = partial(self._step_aside, row.root)
            self._chores.see_to((row.tenant, f"step aside {row.root}"), aside)
        elif row.stage in ("turn", "undelivered", "done", *_NEEDS_A_PERSON) and row.session:
            self._chores.see_to(*self._next_turn((row.tenant, row.user, row.session)))

    async def _step_aside(self, root: str) -> None:
        if session := await self._turns.step_aside(root):
            self._chores.see_to(*self._next_turn(session))

    def _next_turn(self, session: index.SessionKey) -> tuple[Subject, Chore]:
        return session, partial(self._turns.advance, session)

    def _reconcile(self, tenant: str, parent: str) -> None:
        self._chores.see_to(*self._reconciling(tenant, parent))

    def _reconciling(self, tenant: str, parent: str) -> tuple[Subject, Chore]:
        async def reconcile() -> None:
            if await is_open(self._pool, tenant, parent):
                await self._trees.reconcile(tenant, parent)

        return (tenant, f"reconcile {parent}"), reconcile

    async def _admit_backlog(self) -> bool:
        """One round. Return whether another should follow at once."""
        if self._switches_seen != self._switches.revision:
            self._switches_seen = self._switches.revision
            self._seats.backlog |= await index.reopen_queues(self._db)
        if not (room := self._seats.next_round()):
            return False
        ready = await index.oldest_ready(self._db, room)
        while stopped := list(filter(self._is_stopped, ready)):
            await index.set_aside(self._db, stopped)
            ready = await index.oldest_ready(self._db, room)
        sending = [self._admit(change) for change in ready]
        found = Counter((change.tenant, change.pool) for change in ready)
        self._seats.backlog -= {lane for lane in room if found[lane] < room[lane]}
        await asyncio.gather(*sending)
        self._seats.agree_with(await index.save(self._db, ready, {}), time.monotonic())
        went_well = all(change.stage == "admitted" for change in ready)
        return went_well and bool(self._seats.next_round())

    async def _tick(self) -> None:
        self._seats.agree_with(await self._lost_wakes.readmit(self._db), time.monotonic())
        undelivered: defaultdict[str, list[str]] = defaultdict(list)
        for why, run, (tenant, pool) in await index.due(self._db, SYSTEM_CLOCK.now()):
            if why == "timer":
                self._seats.backlog.add((tenant, pool))
            elif why == "deadline":
                self._chores.see_to(
                    (tenant, f"expire {run}"), partial(self._control.expire, tenant, run)
                )
            elif why == "approval":
                due = partial(self._approvals.pass_time, tenant, run)
                self._chores.see_to((tenant, f"approval {run}"), due)
            elif run not in self._changes:
                undelivered[tenant].append(run)
        for tenant, runs in undelivered.items():
            self._chores.see_to((tenant, "deliver"), partial(self._deliver_again, tenant, runs))
        grace = self._bus.settings.gateway.stall_grace
        for tenant, run in self._seats.stalled(time.monotonic(), grace):
            release = partial(self._control.release_if_stalled, tenant, run, grace)
            self._chores.see_to((tenant, f"release {run}"), release)
