"""The leading gateway carries out erasures. Every step may be repeated, so a new leader resumes
one by beginning it again."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NoReturn

from nats.aio.msg import Msg

from tailrace.bus.calls import Caller
from tailrace.bus.cursors import has_read
from tailrace.bus.feed import journal_ends
from tailrace.bus.journal import MissingRecord
from tailrace.bus.ledger_calls import ERASE as ERASE_IN_LEDGER
from tailrace.bus.objects import MissingPayload
from tailrace.bus.remote import SETTLED
from tailrace.errors import NotFound, TailraceError, Unavailable
from tailrace.memory.memory_remote import END_CALLS, FORGET_CALLS
from tailrace.memory.memory_remote import ERASE as ERASE_IN_MEMORY
from tailrace.ports import Fenced
from tailrace.postgres import load_cursors, reachable
from tailrace.tasks import Spawned, backoff, until_beat
from tailrace_gateway import verdicts
from tailrace_gateway.a2a_push import erase_push
from tailrace_gateway.audit_erasure import erase_from_audit
from tailrace_gateway.erasures import ASKED, Bar, Erasure
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.revising import Revising
from tailrace_gateway.rooms.erasing import RoomErasure
from tailrace_gateway.schedule_store import ScheduleStore
from tailrace_gateway.webhooks.triggers import Triggers
from tailrace_schemas.remembering_calls import Erase

log = logging.getLogger("tailrace.gateway")

_RECHECK_SECONDS = 5  # Only makes up for a lost hint.
_RUNS_IN_A_PASS = 100_000

# A few for each tenant, so that one tenant's list of leavers delays no other's.
_OPEN = """
SELECT id, tenant, nullif(user_id, '') FROM (
    SELECT *, row_number() OVER (PARTITION BY tenant ORDER BY began_at) AS place
    FROM erasures WHERE finished_at IS NULL
) AS open WHERE place <= 4
"""
_THEIRS = "FROM runs WHERE tenant = $1 AND ($2::text IS NULL OR user_id = $2)"
# Parents first: each ends its own tree.
_LIVE = f"SELECT id {_THEIRS} AND finished_at IS NULL ORDER BY parent IS NOT NULL"
_ENDED = f"SELECT id {_THEIRS} AND finished_at IS NOT NULL LIMIT {_RUNS_IN_A_PASS}"
_GIVE_UP = "UPDATE runs SET finished_at = now() WHERE id = ANY ($1) AND finished_at IS NULL"
_COUNT = """
UPDATE erasures SET trouble = NULL,
    removed = removed || jsonb_build_object($2::text, coalesce((removed ->> $2)::bigint, 0) + $3)
WHERE id = $1
"""
_FINISH = """
UPDATE erasures SET finished_at = now(), user_id = NULL, trouble = NULL
WHERE id = $1 AND asked = $2 RETURNING true
"""


class Eraser:
    """One term as leader."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._in_hand: set[str] = set()
        self._working = Spawned()
        self._news = asyncio.Event()

    async def keep_erasing(self) -> NoReturn:
        try:
            async with self._gateway.bus.subscribed(ASKED, self._on_hint):
                while True:
                    self._news.clear()
                    with suppress(Unavailable), reachable():
                        await self._look()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._news.wait(), until_beat(_RECHECK_SECONDS))
        finally:
            await self._working.finish()

    async def _on_hint(self, _: Msg) -> None:
        self._news.set()

    async def _look(self) -> None:
        gateway, finishing = self._gateway, set(self._in_hand)
        for row in await gateway.pool.fetch(_OPEN):
            if row["id"] not in finishing:
                self._in_hand.add(row["id"])
                self._working.start(self._see_through(Erasure(*row)))
        bars = gateway.erasures.bars
        if any(bar.erasure not in self._in_hand for bar in bars.items):  # A deposed leader's.
            await bars.change(lambda held: [bar for bar in held if bar.erasure in self._in_hand])
        await gateway.shredder.drop_old_tombstones()

    async def _see_through(self, erasure: Erasure) -> None:
        for attempt in count(1):
            try:
                with reachable():
                    if await _Pass(self._gateway, erasure).finishes():
                        break
                continue
            except Fenced:
                continue
            except TailraceError as error:
                trouble = error.message
                log.warning("The erasure %s must wait: %s", erasure.id, trouble)
            except Exception:
                trouble = "The gateway failed; see its log."
                log.exception("The erasure %s failed, and will be tried again", erasure.id)
            with suppress(Unavailable), reachable():
                note = "UPDATE erasures SET trouble = $2 WHERE id = $1"
                await self._gateway.pool.execute(note, erasure.id, trouble)
            await asyncio.sleep(backoff(attempt, first=0.25, cap=15))
        self._in_hand.remove(erasure.id)
        self._news.set()


class _Pass:
    def __init__(self, gateway: Gateway, erasure: Erasure) -> None:
        self._gateway = gateway
        self._bus = gateway.bus
        self._pool = gateway.pool
        self._shredder = gateway.shredder
        self._erasure = erasure
        self._whose = erasure.tenant, erasure.user
        self._rooms = RoomErasure(gateway.pool, erasure)

    async def finishes(self) -> bool:
        """False if more has turned up meanwhile, which takes another pass."""
        erasure, bar, bars = self._erasure, Bar.of(self._erasure), self._gateway.erasures.bars
        await bars.change(lambda held: held if bar in held else [*held, bar])
        await self._remove_tasks_to_come()
        await self._cancel_runs()
        await self._rooms.await_turns()
        await self._remove_runs()
        await self._remove_embedding_calls()
        in_ledger = await Caller(self._bus, ERASE_IN_LEDGER)(Erase(*self._whose))
        await self._count(ledger_entries=in_ledger)
        await self._count(results=await self._shredder.results(erasure))

        # A request that joins after this may have been made after something new was stored.
        asked = await self._pool.fetchval("SELECT asked FROM erasures WHERE id = $1", erasure.id)
        await self._count(keys=await self._gateway.keys.erase(*self._whose))
        await self._gateway.audit.flush()
        await self._count(audit_entries=await erase_from_audit(self._pool, erasure))
        await self._erase_memory()
        if await self._remove_embedding_calls():
            return False
        await self._remove_tasks_to_come()
        await self._index_catches_up()
        if await self._pool.fetchval(f"SELECT true {_THEIRS} LIMIT 1", *self._whose):
            return False
        if erasure.user is not None:
            await Revising(self._gateway, erasure, self._followers_catch_up, self._count).finish()
        if not await self._rooms.finish():
            return False
        await self._renew_statistics()
        await bars.change(lambda held: [other for other in held if other != bar])
        return bool(await self._pool.fetchval(_FINISH, erasure.id, asked))

    async def _remove_tasks_to_come(self) -> None:
        await self._count(room_entries=await self._rooms.blank())
        await self._count(schedules=await ScheduleStore(self._pool).erase(*self._whose))
        await erase_push(self._pool, *self._whose)
        await verdicts.erase(self._pool, *self._whose)
        await self._count(webhooks=await Triggers(self._pool).erase(*self._whose))
        await self._count(deliveries=await self._gateway.deliveries.erase(*self._whose))
        await self._count(waiting_tasks=await self._shredder.waiting_tasks(self._erasure))

    async def _cancel_runs(self) -> None:
        await self._index_catches_up()
        while live := await self._pool.fetch(_LIVE, *self._whose):
            for (run,) in live:
                try:
                    await self._gateway.control.cancel(
                        self._erasure.tenant, run, "an erasure", undo=False
                    )
                except (NotFound, MissingRecord, MissingPayload):
                    continue
                except (Unavailable, Fenced):
                    raise
                except Exception as error:
                    log.warning("%s is damaged, and is erased uncancelled: %r", run, error)
            await self._count(runs_cancelled=len(live))
            await self._index_catches_up()
            # One with no journal, or a damaged one, would never be seen to end. If it was admitted,
            # it counts against `max_running` until another gateway leads or this one restarts.
            await self._pool.execute(_GIVE_UP, [run for (run,) in live])

    async def _remove_runs(self) -> None:
        """The rows go last: they are how a later pass would find the rest."""
        erasure, shredder = self._erasure, self._shredder
        ended = await self._pool.fetch(_ENDED, *self._whose)
        runs = {run for (run,) in ended}
        await self._count(wakes=await shredder.wakes(runs))
        await self._count(operation_results=await shredder.operation_results(erasure, runs))
        await self._remove_journals(runs)
        await self._count(payloads=await shredder.payloads(erasure, runs))
        await self._index_catches_up()  # Or a save that is on its way could put a row back.
        await self._pool.execute("DELETE FROM runs WHERE id = ANY ($1)", list(runs))
        await self._count(runs=len(runs))

    async def _remove_embedding_calls(self) -> bool:
        """Each has a journal that names its payer, and is in no index but the memory service's."""
        calls = await Caller(self._bus, END_CALLS)(Erase(*self._whose))
        if calls:
            await self._remove_journals(calls)
            await Caller(self._bus, FORGET_CALLS)(calls)
        return bool(calls)

    async def _remove_journals(self, runs: Iterable[str]) -> None:
        await self._ledger_catches_up()
        for run in runs:
            removed = await self._shredder.journal(self._erasure, run)
            await self._count(journal_records=removed)

    async def _erase_memory(self) -> None:
        erased = await Caller(self._bus, ERASE_IN_MEMORY)(Erase(*self._whose))
        await self._count(
            memories=erased.memories,
            profile_fields=erased.profile_fields,
            working_keys=erased.working_keys,
            documents=erased.documents,
            terms=erased.terms,
        )

    async def _renew_statistics(self) -> None:
        """They quote common values. An empty table would keep its old ones, so it is lent a row."""
        async with self._pool.acquire() as db, db.transaction():
            await db.execute("INSERT INTO runs (id, tenant) VALUES ($1, '')", self._erasure.id)
            await db.execute("ANALYZE (SKIP_LOCKED) runs, keys, audit, audit_outcomes")
            await db.execute("DELETE FROM runs WHERE id = $1", self._erasure.id)

    async def _followers_catch_up(self) -> None:
        await self._index_catches_up()
        await self._ledger_catches_up()

    async def _ledger_catches_up(self) -> None:
        await self._catches_up(partial(Caller(self._bus, SETTLED), 0))

    async def _index_catches_up(self) -> None:
        await self._catches_up(partial(load_cursors, self._pool))

    async def _catches_up(self, cursors: Callable[[], Awaitable[Mapping[int, int]]]) -> None:
        ends = await journal_ends(self._bus)
        for looks in count(1):
            if await has_read(self._bus, await cursors(), ends):
                return
            await asyncio.sleep(backoff(looks, first=0.01, cap=0.2))

    async def _count(self, **removed: int) -> None:
        for kind, number in removed.items():
            if number:
                await self._pool.execute(_COUNT, self._erasure.id, kind, number)
