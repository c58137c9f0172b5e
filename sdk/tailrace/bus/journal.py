"""The journal on JetStream: one subject per run, one message per append.

A revision is a record that holds the whole run over again, as an erasure has scrubbed it. The
chain starts afresh there, so a reader that asks for what is new may get the run from its beginning.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from hashlib import blake2b
from hmac import compare_digest
from itertools import count
from typing import NamedTuple

import msgspec

from tailrace.bus.connection import FENCE_HEADER, INLINE_BYTES, WRONG_LAST_SEQUENCE, Bus, Refused
from tailrace.bus.objects import MissingPayload, Objects
from tailrace.bus.pages import read_ahead, records_before_pages
from tailrace.bus.pool import PoolBus
from tailrace.bus.records import Forged, RawRecord, Record, decode_event, decode_record, is_sound
from tailrace.errors import Unavailable
from tailrace.ports import Entry, Fenced
from tailrace_schemas import subjects
from tailrace_schemas.events import RESULT_TYPES, RUN_ACCEPTED, Event, opened
from tailrace_schemas.facts import Fact

_DIGEST = re.compile(r"[0-9a-f]{32}")
_RESULTS = frozenset(RESULT_TYPES.values())
_APPENDS_IN_FLIGHT = 128
"""To each partition, which syncs them one by one. More would only wait in the server, where they
time out and are sent again, and starve its readers."""


class MissingRecord(Unavailable):
    """A record follows one that is not there."""


class Revision(NamedTuple):
    position: int
    payload: str


_encode = msgspec.json.Encoder().encode


class JetStreamJournal:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._partitions = bus.settings.storage.partitions
        self._turns = defaultdict[str, asyncio.Semaphore](_new_turns)
        self.payloads = Objects(bus, subjects.PAYLOADS_BUCKET)

    def locate(self, tenant: str, run: str) -> tuple[str, str]:
        """The run's stream and subject."""
        partition = subjects.partition_of(run, self._partitions)
        subject = subjects.journal(partition, tenant, run, self._bus.seal(tenant, run))
        return subjects.journal_stream(partition), subject

    def payload_prefix(self, tenant: str, run: str) -> str:
        return f"{tenant}/{run}/{self._bus.seal(tenant, run)}/"

    async def append(self, events: Sequence[Event[Fact]], after: int) -> int:
        return await self._append(events, after)

    async def revise(self, events: Sequence[Event[Fact]], after: int) -> int:
        """Replace all the run's events, which end at `after`, with as many others."""
        return await self._append(events, after, self._seal_of(after, map(_encode, events)))

    def _seal_of(self, previous: int, events: Iterable[bytes | msgspec.Raw]) -> str:
        return self._bus.sealer.signature(b",".join([b"revision %d" % previous, *events]))

    async def _append(self, events: Sequence[Event[Fact]], after: int, revision: str = "") -> int:
        tenant, run = events[0].tenant, events[0].run
        signature = ""
        if events[0].type == RUN_ACCEPTED:
            signature = self._bus.sealer.signature(_encode(events[0]))
        body = _encode(Record(after, events, signature=signature, revision=revision))
        if len(body) > INLINE_BYTES:
            if await self.tombstone(tenant, run):  # The fence would come too late for the payload.
                raise Fenced(f"{run} has been erased.")
            # Named for its content, so that a repeated append stores the very same record.
            name = self.payload_prefix(tenant, run) + blake2b(body, digest_size=16).hexdigest()
            await self.payloads.put(name, body)
            body = _encode(Record(after, payload=name, revision=revision))
        stream, subject = self.locate(tenant, run)
        try:
            async with self._turns[stream]:
                return await self._bus.store(subject, body, {FENCE_HEADER: str(after)})
        except Refused as error:
            if error.err_code != WRONG_LAST_SEQUENCE:
                raise
        # The winner may be this writer's own earlier attempt, whose answer was lost.
        chain = [link async for link in self._backwards(tenant, run, after)]
        if not chain and await self.head(tenant, run) >= after:
            raise Unavailable("The journal is still settling an earlier append.")
        if chain and chain[-1][1] == body:
            return chain[-1][0]
        raise Fenced(f"Another writer has taken {run}.")

    async def head(self, tenant: str, run: str) -> int:
        stream, subject = self.locate(tenant, run)
        head = await self._bus.stored(stream, last_by_subj=subject)
        return head.seq if head else 0

    async def read(self, tenant: str, run: str, after: int = 0) -> list[Entry]:
        try:
            return await self._read(tenant, run, after)
        except (MissingRecord, MissingPayload):  # It may have been revised just as it was read.
            return await self._read(tenant, run, after)

    async def _read(self, tenant: str, run: str, after: int) -> list[Entry]:
        chain = [link async for link in self._backwards(tenant, run, after)]
        entries = [await self._entry(tenant, run, *link) for link in reversed(chain)]
        return [entry for entry in entries if entry.events]

    async def last(self, tenant: str, run: str) -> Entry | None:
        stream, subject = self.locate(tenant, run)
        head = await self._bus.stored(stream, last_by_subj=subject)
        entry = None if head is None else await self._entry(tenant, run, head.seq, head.data)
        return entry if entry and entry.events else None

    async def bury(self, tenant: str, run: str, after: int) -> None:
        """Append a tombstone, a record of no events. The run then reads as absent, and no fence
        that anyone holds, not even 0, lets an append in."""
        subject = self.locate(tenant, run)[1]
        try:
            await self._bus.store(subject, _encode(Record(after)), {FENCE_HEADER: str(after)})
        except Refused as error:
            if error.err_code == WRONG_LAST_SEQUENCE:
                raise Fenced(f"Another writer has taken {run}.") from None
            raise

    async def tombstone(self, tenant: str, run: str) -> int | None:
        """Its position, if the run has been erased."""
        stream, subject = self.locate(tenant, run)
        head = await self._bus.stored(stream, last_by_subj=subject)
        with suppress(Forged):
            if head and decode_record(head.data).is_tombstone:
                return head.seq
        return None

    async def buried(self, tenant: str, run: str) -> list[int]:
        """The positions of the records that are left under the run's tombstone, oldest first."""
        return await self.before(tenant, run, await self.tombstone(tenant, run) or 0)

    async def revision_at(self, tenant: str, run: str, position: int) -> Revision | None:
        """If that is what the record is. Only a read of the run shows it to be the gateway's."""
        message = await self._bus.stored(self.locate(tenant, run)[0], seq=position)
        record = message and decode_record(message.data)
        return Revision(position, record.payload) if record and record.revision else None

    async def before(self, tenant: str, run: str, end: int) -> list[int]:
        stream, subject = self.locate(tenant, run)
        positions: list[int] = []
        start = 1
        # By subject, since a runner's record may name any other as its `previous`.
        while start < end:
            message = await self._bus.stored(stream, seq=start, next_by_subj=subject)
            if message is None or message.seq >= end:
                break
            positions.append(message.seq)
            start = message.seq + 1
        return positions

    async def _backwards(
        self, tenant: str, run: str, after: int
    ) -> AsyncIterator[tuple[int, bytes]]:
        """Follow `previous` from the newest record. A get by sequence scans nothing."""
        stream, subject = self.locate(tenant, run)
        head = await self._bus.stored(stream, last_by_subj=subject)
        if head is None or head.seq <= after:
            return
        position, body = head.seq, head.data
        ahead: dict[int, bytes] = {}
        singly = records_before_pages(body, after)
        for followed in count(1):
            yield position, body
            record = decode_record(body)
            previous = record.previous
            if previous <= after or record.is_tombstone or record.revision:
                return
            if previous >= position:
                raise Forged(f"A record of {run} follows a later one.")
            if followed == singly:
                ahead = await read_ahead(self._bus, stream, subject, after + 1, previous)
            position = previous
            body = ahead.pop(position, b"") or await self._record_at(tenant, run, position)

    async def _record_at(self, tenant: str, run: str, position: int) -> bytes:
        stream, subject = self.locate(tenant, run)
        message = await self._bus.stored(stream, seq=position)
        if message is None:
            raise MissingRecord(f"The journal of {run} is being removed.")
        if message.subject != subject:
            raise Forged(f"A record of {run} follows another run's.")
        return message.data

    async def _entry(self, tenant: str, run: str, position: int, body: bytes) -> Entry:
        events, _ = await self._events_of(tenant, run, decode_record(body))
        return Entry(position, [opened(event) for event in events])

    async def events_in(
        self, tenant: str, run: str, body: bytes
    ) -> tuple[list[Event[msgspec.Raw]], list[msgspec.Raw]]:
        """What a stored record tells a follower: its events, and each one's JSON. Raises Forged.

        A revision tells nothing new while the records that it replaces are there, and those are
        overwritten only once the gateway's leader and the ledger's have read past it.
        """
        record = decode_record(body)
        events = await self._events_of(tenant, run, record)
        if record.revision:
            stream, _ = self.locate(tenant, run)
            if await self._bus.stored(stream, seq=record.previous):
                return [], []
        return events

    async def _events_of(
        self, tenant: str, run: str, record: RawRecord
    ) -> tuple[list[Event[msgspec.Raw]], list[msgspec.Raw]]:
        previous, revision = record.previous, record.revision
        if record.payload:
            prefix = self.payload_prefix(tenant, run)
            if not (
                record.payload.startswith(prefix) and _DIGEST.fullmatch(record.payload, len(prefix))
            ):
                raise Forged(f"A record of {run} names another run's payload.")
            record = decode_record(await self.payloads.get(record.payload))
        try:
            events = [decode_event(raw) for raw in record.events]
        except (ValueError, RecursionError):
            raise Forged(f"A record of {run} holds something that is not an event.") from None
        if not all(is_sound(event, tenant, run) for event in events):
            raise Forged(f"A record of {run} has an event that is not that run's.")
        for event, raw in zip(events, record.events, strict=True):
            if event.type == RUN_ACCEPTED and not self._is_signed(raw, record.signature):
                raise Forged(f"An acceptance of {run} is not the gateway's.")
        if revision and not isinstance(self._bus, PoolBus):
            genuine = self._seal_of(previous, record.events)
            if not compare_digest(revision.encode(), genuine.encode()):
                raise Forged(f"A revision of {run} is not the gateway's.")
        for end, event in enumerate(events[:-1], 1):
            if event.type in _RESULTS:  # Nothing follows a result.
                return events[:end], record.events[:end]
        return events, record.events

    def _is_signed(self, acceptance: msgspec.Raw, signature: str) -> bool:
        if isinstance(self._bus, PoolBus):
            return True  # It has no key, and could deceive only itself.
        return compare_digest(signature.encode(), self._bus.sealer.signature(acceptance).encode())


def _new_turns() -> asyncio.Semaphore:
    return asyncio.Semaphore(_APPENDS_IN_FLIGHT)
