"""Removing messages from JetStream one by one, which overwrites their bytes as a purge does not."""

import re
from collections.abc import AsyncIterator, Callable, Container, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import msgspec

from tailrace.bus import Bus
from tailrace.bus.connection import Refused
from tailrace.bus.journal import JetStreamJournal, Revision
from tailrace.bus.keyvalue import JetStreamKeyValue
from tailrace.bus.objects import MissingPayload
from tailrace.bus.records import Forged
from tailrace.bus.work import Wake
from tailrace.driver.operations import Record, without_result
from tailrace.ports import Fenced
from tailrace.postgres import Pool, reachable
from tailrace_gateway.erasures import Erasure
from tailrace_gateway.lifetimes import traced_for
from tailrace_gateway.stored import Stored, next_stored
from tailrace_schemas import names, subjects
from tailrace_schemas.cloudevent import salvage

_DAMAGED = b"erased"
"""Replaces a business key that cannot be read, and so might be anyone's. It stays unusable."""
_FOLLOWS = re.compile(rb'\{"previous":(\d{1,19})')


class _Payer(msgspec.Struct):
    scope: str = ""
    name: str = ""


class _Published(msgspec.Struct):
    """A result, an approval, or a budget alert."""

    user: str = ""
    run: str = ""
    data: _Payer = msgspec.field(default_factory=_Payer)


def refused_run(tenant: str, sequence: int, stored_at: datetime) -> str:
    """The run that says why a message in the intake stream was refused."""
    return names.run_id("refused", tenant, f"{sequence} {int(stored_at.timestamp())}", "")


class _Replacement(NamedTuple):
    value: bytes
    held_a_result: bool = False


def _replacement(value: bytes, erasure: Erasure, runs: Container[str]) -> _Replacement | None:
    """For a business key's value; None if it may stay."""
    try:
        record = msgspec.json.decode(value, type=Record)
    except (ValueError, RecursionError):
        return None if value == _DAMAGED else _Replacement(_DAMAGED)
    person = names.person(erasure.tenant, erasure.user or "")
    theirs = erasure.user is None or record.person == person or record.run in runs
    if not theirs or (clean := without_result(record)) == record:
        return None
    return _Replacement(msgspec.json.encode(clean), record.state == "done")


class Shredder:
    """Each method may be repeated, and returns how much it removed. One message is in hand at a
    time, so that appends never queue behind more than one overwrite."""

    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._bus = bus
        self._pool = pool
        self._journal = JetStreamJournal(bus)

    async def waiting_tasks(self, erasure: Erasure) -> int:
        tenant, removed = erasure.tenant, 0
        async for message in self.scan(subjects.intake_stream(tenant), subjects.intake(tenant)):
            if erasure.covers(salvage(message.headers, message.data).user):
                removed += await self._waiting_task(tenant, message)
        return removed

    async def task_at(self, tenant: str, sequence: int) -> None:
        stream, subject = subjects.intake_stream(tenant), subjects.intake(tenant)
        message = await next_stored(self._bus, stream, subject, sequence)
        if message is not None and message.seq == sequence:
            await self._waiting_task(tenant, message)

    async def _waiting_task(self, tenant: str, message: Stored) -> int:
        """A gateway may have it in hand, so both runs that it could become are fenced first."""
        task = salvage(message.headers, message.data)
        for run in (
            names.run_id(tenant, task.source, task.task_id),
            refused_run(tenant, message.seq, message.time),
        ):
            with suppress(Fenced):  # It has a journal, and the index will say whose.
                await self._bury(tenant, run, after=0)
        return await self.shred(subjects.intake_stream(tenant), message.seq)

    async def journal(self, erasure: Erasure, run: str, *, anyones: bool = False) -> int:
        """Of a run that has ended. Its tombstone stays, and keeps out every later append."""
        tenant = erasure.tenant
        (stream, subject), removed = self._journal.locate(tenant, run), 0
        head = await self._bus.stored(stream, last_by_subj=subject)
        if head is not None and not await self._is_buried(tenant, run):
            if not anyones and await self._is_anothers(erasure, run):
                return 0
            await self._bury(tenant, run, head.seq)
        for position in await self._journal.buried(tenant, run):
            removed += await self.shred(stream, position)
        return removed

    async def _is_buried(self, tenant: str, run: str) -> bool:
        """A tombstone that was not noted is a runner's, and `Strays` may yet take it away."""
        with reachable():
            is_noted = await self._pool.fetchval("SELECT true FROM tombstones WHERE run = $1", run)
        return bool(is_noted and await self._journal.tombstone(tenant, run))

    async def _is_anothers(self, erasure: Erasure, run: str) -> bool:
        """If it was reaped just now, its id may already be another user's. The first record says,
        as no runner wrote that one."""
        stream, subject = self._journal.locate(erasure.tenant, run)
        if first := await next_stored(self._bus, stream, subject, 1):
            with suppress(Forged, MissingPayload):
                events, _ = await self._journal.events_in(erasure.tenant, run, first.data)
                return bool(events) and not erasure.covers(events[0].user)
        return False

    async def _bury(self, tenant: str, run: str, after: int) -> None:
        with reachable():
            await self._pool.execute(
                "INSERT INTO tombstones VALUES ($1, $2)"
                " ON CONFLICT (run) DO UPDATE SET laid_at = now()",
                run,
                tenant,
            )
        await self._journal.bury(tenant, run, after)

    async def drop_old_tombstones(self) -> None:
        """They last as long as a run would have, and so as long as its task counts as a repeat."""
        kept = traced_for(self._bus.settings)
        oldest = "SELECT tenant, run FROM tombstones WHERE laid_at < now() - $1::interval LIMIT 500"
        for tenant, run in await self._pool.fetch(oldest, kept):
            if position := await self._journal.tombstone(tenant, run):
                stream, subject = self._journal.locate(tenant, run)
                up_to_it = {"filter": subject, "seq": position + 1}
                await self._bus.api(f"STREAM.PURGE.{stream}", up_to_it)
            await self._pool.execute("DELETE FROM tombstones WHERE run = $1", run)

    async def payloads(self, erasure: Erasure, runs: Container[str]) -> int:
        removed = 0
        for name in await self._journal.payloads.names():
            tenant, run, *_ = f"{name}/".split("/")  # A pool can store any name.
            if tenant == erasure.tenant and (erasure.user is None or run in runs):
                await self._payload(name)
                removed += 1
        return removed

    async def superseded(self, tenant: str, revisions: Mapping[str, Revision]) -> int:
        """The records, and the payloads, that these runs' revisions have replaced."""
        bucket, removed = subjects.PAYLOADS_BUCKET, 0
        for run, revision in revisions.items():
            stream, _ = self._journal.locate(tenant, run)
            for position in await self._journal.before(tenant, run, revision.position):
                removed += await self.shred(stream, position)
        for name in await self._journal.payloads.names() if revisions else ():
            _, run, *_ = f"{name}/".split("/")
            if run in revisions and name != revisions[run].payload:
                first = subjects.chunk(bucket, name, 0)
                chunk = await self._bus.stored(f"OBJ_{bucket}", last_by_subj=first)
                # A live run's next record may have been stored as a payload, and not yet be named.
                follows = _FOLLOWS.match(chunk.data) if chunk else None
                if not follows or int(follows[1]) < revisions[run].position:
                    await self._payload(name)
        return removed

    async def _payload(self, name: str) -> None:
        bucket = subjects.PAYLOADS_BUCKET
        stream, chunks = f"OBJ_{bucket}", subjects.chunk(bucket, name, "*")
        found = [(m.subject, m.seq) async for m in self.scan(stream, chunks)]
        # Chunk 0 goes last, since the listing finds a payload by it.
        for _, sequence in sorted(found, reverse=True):
            await self.shred(stream, sequence)

    async def wakes(self, runs: Container[str]) -> int:
        def is_theirs(message: Stored) -> bool:
            return msgspec.json.decode(message.data, type=Wake).run in runs

        removed = 0
        for pool in self._bus.settings.all_pools:
            queue = subjects.work_stream(pool)
            removed += await self._shred_where(queue, subjects.work(pool), is_theirs)
        return removed

    async def results(self, erasure: Erasure, runs: Container[str] = ()) -> int:
        """The user's, and those of these runs."""

        def is_theirs(message: Stored) -> bool:
            event = msgspec.json.decode(message.data, type=_Published)
            payer = event.data.name if event.data.scope == "user" else ""
            return erasure.covers(payer or event.user) or event.run in runs

        stream = subjects.results_stream(erasure.tenant)
        return await self._shred_where(stream, subjects.outbox(erasure.tenant, ">"), is_theirs)

    async def operation_results(self, erasure: Erasure, runs: Container[str]) -> int:
        """These are replaced first: with no record, an operation could be done again."""
        bucket, removed = subjects.KEYS_BUCKET, 0
        stream, prefix = f"KV_{bucket}", f"$KV.{bucket}."
        store = JetStreamKeyValue(self._bus, bucket)
        async for message in self.scan(stream, f"{prefix}{erasure.tenant}.>"):
            key = message.subject.removeprefix(prefix)
            value, revision = message.data, message.seq
            while (clean := _replacement(value, erasure, runs)) is not None:
                replaced = await store.swap(key, clean.value, revision)
                await self.shred(stream, revision)  # Either way, it is no longer the latest.
                if replaced:
                    removed += clean.held_a_result
                    break
                newer = await store.get(key)
                assert newer is not None, "a record is never deleted"
                value, revision = newer.value, newer.revision
        return removed

    async def _shred_where(self, stream: str, subject: str, test: Callable[[Stored], bool]) -> int:
        removed = 0
        async for message in self.scan(stream, subject):
            with suppress(msgspec.DecodeError):  # Not one that Tailrace wrote.
                if test(message):
                    removed += await self.shred(stream, message.seq)
        return removed

    async def scan(self, stream: str, subject: str) -> AsyncIterator[Stored]:
        """By gets, as a work queue allows no second consumer. It ends where the stream ends now."""
        start, end = 1, (await self._bus.stream_state(stream))["last_seq"]
        while start <= end and (message := await next_stored(self._bus, stream, subject, start)):
            yield message
            start = message.seq + 1

    async def shred(self, stream: str, sequence: int) -> int:
        try:
            await self._bus.api(f"STREAM.MSG.DELETE.{stream}", {"seq": sequence})
        except Refused:
            if await self._bus.stored(stream, seq=sequence):
                raise
            return 0  # Acknowledged meanwhile.
        return 1
