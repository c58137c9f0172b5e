"""Taking an erased person out of other users' runs, which otherwise stay as they were.

Each journal gets a revision: a scrubbed copy, appended under the fence, from which its chain starts
afresh. What lies before it is then overwritten. Words can be copied on meanwhile, so rounds go on
until one finds nothing. Every step may be repeated.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from itertools import count

import msgspec
from msgspec import structs

from tailrace.bus.calls import Caller
from tailrace.bus.journal import JetStreamJournal, MissingRecord
from tailrace.bus.objects import MissingPayload
from tailrace.bus.records import Forged
from tailrace.bus.work import Eviction
from tailrace.engine.fold import replay
from tailrace.engine.state import RunState
from tailrace.memory.memory_remote import UNQUOTE
from tailrace.ports import Entry, Fenced
from tailrace.quotes import Quotes
from tailrace.tasks import backoff
from tailrace_gateway.copies import Copies
from tailrace_gateway.erasures import Erasure
from tailrace_gateway.exposure import Exposure, add_marks
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.rooms.erasing import RoomErasure
from tailrace_gateway.scrubbing import Scrubbing
from tailrace_gateway.strays import was_erased
from tailrace_schemas import subjects
from tailrace_schemas.remembering_calls import Unquote
from tailrace_schemas.retrieval_calls import Scope

log = logging.getLogger("tailrace.gateway")

_MISSING_SECONDS = 15
"""A record that stays away for so long is lost, and not just late on its stream's new leader."""

_END = "SELECT last_position FROM runs WHERE id = $1"
# The reaper purges up to here, and an undelivered result is read from here.
_ENDS_AT = "UPDATE runs SET last_position = $2 WHERE id = $1 AND last_position < $2"


class Revising:
    def __init__(
        self,
        gateway: Gateway,
        erasure: Erasure,
        followers_catch_up: Callable[[], Awaitable[None]],
        note: Callable[..., Awaitable[None]],
    ) -> None:
        assert erasure.user is not None, "a tenant's erasure leaves no other user"
        self._gateway = gateway
        self._bus = gateway.bus
        self._journal = JetStreamJournal(gateway.bus)
        self._erasure = erasure
        self._tenant, self._user = erasure.tenant, erasure.user
        self._followers_catch_up = followers_catch_up
        self._count = note
        self._exposure = Exposure(gateway.pool, erasure, erasure.user)
        self._rooms = RoomErasure(gateway.pool, erasure)
        self._marks: set[int] = set()
        self._quotes: dict[str, Quotes] = {}
        self._starts: dict[str, int] = {}
        """Where each chain began when it was checked. A runner can put anything on top since."""
        self._erased_in: dict[str, set[int]] = {}
        self._read_since: dict[Scope, datetime] = {}
        self._at_rest: set[str] = set()
        """No runner can still have unstored words for these."""
        self._revised: set[str] = set()
        self._held_at: dict[str, tuple[int, RunState]] = {}
        self._missing_since: dict[str, float] = {}
        self._found = True

    async def finish(self) -> None:
        """Once the person's own runs, entries and memories have gone."""
        self._marks = await self._exposure.marks()
        while self._found:
            self._found = False
            await self._followers_catch_up()
            await self._round(await self._exposure.runs())
        await self._exposure.forget()

    async def _round(self, runs: list[str]) -> None:
        self._quotes, self._starts, self._erased_in, self._read_since = {}, {}, {}, {}
        left = runs
        for looks in count(1):
            if not (left := [run for run in left if not await self._is_clean(run)]):
                break
            await asyncio.sleep(backoff(looks, first=0.02, cap=0.5))
        self._found |= await self._rooms.unquote(Quotes(self._marks, self._user))
        if not runs:
            return
        # A follower skips a revision as long as the records that it stands for are there.
        await self._followers_catch_up()
        copies = Copies(self._gateway, self._tenant, self._quotes)
        for run in await copies.quoted_operations():
            if entries := await self._read(run):  # The user's later runs were given that result.
                first = entries[0].events[0]
                await self._add_readers(Scope(self._tenant, first.user), first.time)
        self._found |= await copies.scrub()
        await self._followers_catch_up()
        for scope, since in self._read_since.items():  # Now with those that began meanwhile.
            await self._exposure.add_readers(scope, since)
        await self._overwrite_originals()

    async def _is_clean(self, run: str) -> bool:
        """False if it is to be looked at again."""
        position, held = self._held_at.pop(run, (0, None))
        if held is not None and await self._journal.head(self._tenant, run) == position:
            return await self._ask_back(position, held)
        if not (entries := await self._read(run)):
            return entries is not None
        events = [event for entry in entries for event in entry.events]
        room = replay(events[:1]).accepted.room
        if room and room.id not in self._erased_in:
            self._erased_in[room.id] = await self._rooms.erased_entries(room.id)
        erased = self._erased_in[room.id] if room else ()
        self._starts[run] = entries[0].position
        # In a thread, as this process leads every tenant's runs.
        scrubbing = await asyncio.to_thread(Scrubbing, events, self._user, erased)
        if news := await asyncio.to_thread(scrubbing.marks) - self._marks:
            await add_marks(self._gateway.pool, self._erasure, news)
            self._marks |= news
            self._found = True
        quotes = self._quotes[run] = await asyncio.to_thread(scrubbing.quotes, self._marks)
        clean = await asyncio.to_thread(scrubbing.scrubbed, quotes, self._marks)

        state, position = scrubbing.state, entries[-1].position
        # A first claim is stored late, so a run that is only runnable may be with a runner too.
        may_have_more = run not in self._at_rest and bool(state.claim or state.runnable_since)
        if clean is not None or may_have_more:
            if state.claim is not None:
                return await self._ask_back(position, state)
            if clean is not None:
                await self._unquote_memory(scrubbing, quotes)
            try:
                self._starts[run] = await self._journal.revise(clean or events, position)
            except Fenced:
                return False
            await self._gateway.pool.execute(_ENDS_AT, run, self._starts[run])
            self._found = True
            if clean is not None and run not in self._revised:
                self._revised.add(run)
                await self._count(runs_revised=1)
        self._at_rest.add(run)
        return True

    async def _ask_back(self, position: int, state: RunState) -> bool:
        """To fence its runner out would lose the call in hand, so that finishes first."""
        self._held_at[state.run] = position, state
        hint = msgspec.json.encode(Eviction(state.run, state.ordinal + 1, gently=True))
        await self._bus.publish(subjects.evict(state.accepted.pool), hint)
        return False

    async def _read(self, run: str) -> list[Entry] | None:
        """None if it is to be read again. One that its runner has damaged can only be removed."""
        end = await self._gateway.pool.fetchval(_END, run)
        try:
            if entries := await self._journal.read(self._tenant, run):
                replay(event for entry in entries for event in entry.events)
                return None if await self._is_past(run, end, entries[-1].position) else entries
            if not await self._journal.tombstone(self._tenant, run):
                # A stray tombstone may have hidden the run, and been removed since.
                head = await self._journal.head(self._tenant, run)
                return None if await self._is_past(run, end, head) else []
        except (MissingRecord, MissingPayload):
            since = self._missing_since.setdefault(run, time.monotonic())
            if time.monotonic() - since < _MISSING_SECONDS:
                return None
        except (Forged, ValueError, LookupError, AssertionError, AttributeError, RecursionError):
            pass
        if await self._is_past(run, end, await self._journal.head(self._tenant, run)):
            return None
        log.warning("%s is damaged and may hold an erased user's words, so it is removed", run)
        shredder = self._gateway.shredder
        await self._followers_catch_up()
        await shredder.journal(self._erasure, run, anyones=True)
        for remove in (shredder.results, shredder.payloads, shredder.operation_results):
            await remove(self._erasure, {run})
        await shredder.wakes({run})
        await self._gateway.deliveries.erase_runs(self._tenant, [run])
        await self._followers_catch_up()
        await self._gateway.pool.execute("DELETE FROM runs WHERE id = $1", run)
        await self._count(runs=1)
        return []

    async def _is_past(self, run: str, end: int | None, position: int) -> bool:
        """What follows a run's end is left to `Strays`. It must not be signed as the run's, nor
        have the run removed as damaged."""
        if end is None or position <= end:
            return False
        stream, _ = self._journal.locate(self._tenant, run)
        if (result := await self._bus.stored(stream, seq=end)) is None:
            return False
        return not await was_erased(self._bus, self._gateway.pool, stream, run, result)

    async def _add_readers(self, scope: Scope, since: datetime) -> None:
        """Each query reads all the scope's runs, so it is not made for every one of them."""
        if scope not in self._read_since or since < self._read_since[scope]:
            await self._exposure.add_readers(scope, since)
            self._read_since[scope] = since

    async def _unquote_memory(self, scrubbing: Scrubbing, quotes: Quotes) -> None:
        """Before the journal, which is what shows that the run had the words to remember."""
        state, task = scrubbing.state, scrubbing.state.accepted
        name = self._user if quotes.found_name and not scrubbing.name_is_a_word else ""
        if task.room is not None or not (quotes.found or name):
            return
        reach = Scope(self._tenant, state.user, state.agent, task.project or "")
        source = task.parent if task.learns_from and task.parent else state.run
        asked = Unquote(reach, source, tuple(quotes.found), name, only_looks=True)
        if holders := await Caller(self._bus, UNQUOTE)(asked):
            for scope in holders:
                await self._add_readers(scope, state.accepted_at)
            await Caller(self._bus, UNQUOTE)(structs.replace(asked, only_looks=False))

    async def _overwrite_originals(self) -> None:
        revisions = {}
        for run, start in self._starts.items():
            if revision := await self._journal.revision_at(self._tenant, run, start):
                revisions[run] = revision
                await self._gateway.pool.execute(_ENDS_AT, run, start)
        removed = await self._gateway.shredder.superseded(self._tenant, revisions)
        await self._count(journal_records=removed)
