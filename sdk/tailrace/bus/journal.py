"""The journal on JetStream: one subject per run, one message per append."""

from collections.abc import AsyncIterator, Sequence
from hashlib import blake2b
from typing import Any

import msgspec

from tailrace.bus.connection import INLINE_BYTES, Bus, Refused
from tailrace.bus.objects import Objects
from tailrace.errors import Unavailable
from tailrace.ports import Entry, Fenced
from tailrace_schemas import subjects
from tailrace_schemas.events import Event, opened
from tailrace_schemas.facts import Fact

FENCE_HEADER = "Nats-Expected-Last-Subject-Sequence"
WRONG_LAST_SEQUENCE = 10071


class Record(msgspec.Struct, omit_defaults=True):
    """One append as it is stored. Stream sequences stay here, out of the events that users see."""

    previous: int
    events: Any = ()
    payload: str = ""
    """The object that holds the events instead, when they are large."""


class _RawRecord(msgspec.Struct):
    previous: int
    events: list[msgspec.Raw] = []
    payload: str = ""

    @property
    def is_tombstone(self) -> bool:
        return not self.events and not self.payload


_encode = msgspec.json.Encoder().encode
_decode_record = msgspec.json.Decoder(_RawRecord).decode
decode_event = msgspec.json.Decoder(Event[msgspec.Raw]).decode


class JetStreamJournal:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._partitions = bus.settings.storage.partitions
        self.payloads = Objects(bus, subjects.PAYLOADS_BUCKET)

    def locate(self, tenant: str, run: str) -> tuple[str, str]:
        """The run's stream and subject."""
        partition = subjects.partition_of(run, self._partitions)
        return subjects.journal_stream(partition), subjects.journal(partition, tenant, run)

    async def append(self, events: Sequence[Event[Fact]], after: int) -> int:
        tenant, run = events[0].tenant, events[0].run
        body = _encode(Record(after, events))
        if len(body) > INLINE_BYTES:
            if await self.tombstone(tenant, run):  # The fence would come too late for the payload.
                raise Fenced(f"{run} has been erased.")
            # Named for its content, so that a repeated append stores the very same record.
            name = f"{tenant}/{run}/{blake2b(body, digest_size=16).hexdigest()}"
            await self.payloads.put(name, body)
            body = _encode(Record(after, payload=name))
        try:
            return await self._bus.store(
                self.locate(tenant, run)[1], body, {FENCE_HEADER: str(after)}
            )
        except Refused as error:
            if error.err_code != WRONG_LAST_SEQUENCE:
                raise
        # The winner may be this writer's own earlier attempt, whose answer was lost.
        chain = [link async for link in self._backwards(tenant, run, after)]
        if not chain and await self._head_is(tenant, run, after):
            raise Unavailable("The journal is still settling an earlier append.")
        if chain and chain[-1][1] == body:
            return chain[-1][0]
        raise Fenced(f"Another writer has taken {run}.")

    async def _head_is(self, tenant: str, run: str, position: int) -> bool:
        stream, subject = self.locate(tenant, run)
        head = await self._bus.stored(stream, last_by_subj=subject)
        return (head.seq if head else 0) >= position

    async def read(self, tenant: str, run: str, after: int = 0) -> list[Entry]:
        chain = [link async for link in self._backwards(tenant, run, after)]
        entries = [await self._entry(position, body) for position, body in reversed(chain)]
        return [entry for entry in entries if entry.events]

    async def last(self, tenant: str, run: str) -> Entry | None:
        stream, subject = self.locate(tenant, run)
        head = await self._bus.stored(stream, last_by_subj=subject)
        entry = None if head is None else await self._entry(head.seq, head.data)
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
        return head.seq if head and _decode_record(head.data).is_tombstone else None

    async def buried(self, tenant: str, run: str) -> list[int]:
        """The positions of the records that are left under the run's tombstone, oldest first."""
        stream, positions = self.locate(tenant, run)[0], []
        position = await self.tombstone(tenant, run)
        while position and (message := await self._bus.stored(stream, seq=position)):
            positions.append(position)
            position = _decode_record(message.data).previous
        return positions[:0:-1]

    async def _backwards(
        self, tenant: str, run: str, after: int
    ) -> AsyncIterator[tuple[int, bytes]]:
        """Follow `previous` from the newest record. A get by sequence scans nothing."""
        stream, subject = self.locate(tenant, run)
        message = await self._bus.stored(stream, last_by_subj=subject)
        while message is not None and message.seq > after:
            yield message.seq, message.data
            record = _decode_record(message.data)
            previous = record.previous
            if previous <= after or record.is_tombstone:
                return
            message = await self._bus.stored(stream, seq=previous)
            if message is None:
                raise Unavailable(f"The journal of {run} is being removed.")

    async def _entry(self, position: int, body: bytes) -> Entry:
        return Entry(position, [opened(decode_event(raw)) for raw in await self.events_in(body)])

    async def events_in(self, body: bytes) -> list[msgspec.Raw]:
        """A stored record's events, each as the JSON that it was written in."""
        record = _decode_record(body)
        if record.payload:
            record = _decode_record(await self.payloads.get(record.payload))
        return record.events
