"""What was copied out of revised runs: results and approvals, wakes, deliveries, business keys."""

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec import structs

from tailrace.bus.connection import INLINE_BYTES, StoredMessage
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.keyvalue import JetStreamKeyValue
from tailrace.bus.records import decode_event
from tailrace.bus.work import Wake
from tailrace.driver.operations import Record
from tailrace.quotes import Quotes
from tailrace_gateway.deliveries import Outgoing
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.stored import Stored
from tailrace_schemas import subjects
from tailrace_schemas.events import CONTENT_TYPE, Event, opened
from tailrace_schemas.facts import Fact

_KEYS = f"KV_{subjects.KEYS_BUCKET}"
_KEY_PREFIX = f"$KV.{subjects.KEYS_BUCKET}."
_UNSENT = "SELECT id, run, request FROM deliveries WHERE tenant = $1 AND run = ANY ($2)"
_REWORD = "UPDATE deliveries SET request = $4 WHERE tenant = $1 AND id = $2 AND request = $3"


class Copies:
    """Each replacement is stored before its original is overwritten, so a crash loses none."""

    def __init__(self, gateway: Gateway, tenant: str, quotes: Mapping[str, Quotes]) -> None:
        self._bus = gateway.bus
        self._pool = gateway.pool
        self._shredder = gateway.shredder
        self._journal = JetStreamJournal(gateway.bus)
        self._tenant = tenant
        self._quotes = quotes

    async def scrub(self) -> bool:
        """Whether any held something to take out."""
        stores = self._results, self._wakes, self._deliveries, self._operations
        return any([await scrub() for scrub in stores])

    async def quoted_operations(self) -> set[str]:
        """The runs whose results under business keys are to change."""
        return {clean.run async for _, clean in self._operations_to_change()}

    async def _results(self) -> bool:
        stream, found = subjects.results_stream(self._tenant), False
        retained = defaultdict[str, list[int]](list)
        async for message in self._shredder.scan(stream, subjects.outbox(self._tenant, ">")):
            # Not an alert, nor one that only says where its data is.
            with suppress(msgspec.DecodeError):
                if (run := decode_event(message.data).run) in self._quotes:
                    retained[run].append(message.seq)
        for run, sequences in retained.items():
            journaled = await self._journaled(run)
            for sequence in sequences:
                if stored := await self._bus.stored(stream, seq=sequence):
                    sent = decode_event(stored.data)
                    revised = journaled.get((sent.id, sent.time))
                    if revised is not None and revised != opened(sent):
                        await self._replace(stream, stored, revised)
                        found = True
        return found

    async def _replace(self, stream: str, message: StoredMessage, revised: Event[Fact]) -> None:
        body = msgspec.json.encode(revised)
        if len(body) <= INLINE_BYTES and await self._is_owed(stream, message):
            once = f"{revised.id}@revised.{message.seq}"
            headers = {"Content-Type": CONTENT_TYPE, "Nats-Msg-Id": once}
            await self._bus.store(message.subject, body, headers)
        await self._shredder.shred(stream, message.seq)

    async def _is_owed(self, stream: str, message: StoredMessage) -> bool:
        """It is not sent again once its consumers have all acknowledged it."""
        listing = await self._bus.api(f"CONSUMER.LIST.{stream}")
        wanting = message.subject, f"{message.subject.rpartition('.')[0]}.*"
        floors = [
            info["ack_floor"]["stream_seq"]
            for info in listing["consumers"] or ()
            if info["config"].get("filter_subject") in wanting
        ]
        return bool(listing.get("missing")) or min(floors, default=0) < message.seq

    async def _wakes(self) -> bool:
        """A new run's wake carries its input. One that does not has the runner read the journal."""
        found = False
        for pool in self._bus.settings.all_pools:
            queue = subjects.work_stream(pool)
            async for message in self._shredder.scan(queue, subjects.work(pool)):
                with suppress(msgspec.DecodeError):
                    wake = msgspec.json.decode(message.data, type=Wake)
                    if wake.events and await self._is_outdated(wake):
                        bare = structs.replace(wake, position=0, events=())
                        await self._bus.store(message.subject, msgspec.json.encode(bare))
                        await self._shredder.shred(queue, message.seq)
                        found = True
        return found

    async def _is_outdated(self, wake: Wake) -> bool:
        if wake.run not in self._quotes:
            return False
        entries = await self._journal.read(self._tenant, wake.run)
        return bool(entries) and entries[0].events[0] != opened(decode_event(wake.events[0]))

    async def _deliveries(self) -> bool:
        found, query = False, f"{_UNSENT} AND request IS NOT NULL"
        for delivery, run, stored in await self._pool.fetch(
            query, self._tenant, list(self._quotes)
        ):
            request = msgspec.msgpack.decode(stored, type=Outgoing)
            if (clean := await self._clean_body(run, request)) != request.body:
                reworded = msgspec.msgpack.encode(structs.replace(request, body=clean))
                await self._pool.execute(_REWORD, self._tenant, delivery, stored, reworded)
                found = True
        return found

    async def _clean_body(self, run: str, request: Outgoing) -> bytes:
        """An event is taken from the revised journal, so that its type and status stay whole."""
        if request.endpoint is not None:
            attributes = msgspec.json.decode(request.body, type=dict[str, msgspec.Raw])
            if "data" not in attributes:  # It only says where that is.
                return request.body
            sent = decode_event(request.body)
            if revised := (await self._journaled(run)).get((sent.id, sent.time)):
                if revised == opened(sent):
                    return request.body
                return msgspec.json.encode(attributes | {"data": revised.data})
        return self._quotes[run].text(request.body.decode()).encode()

    async def _journaled(self, run: str) -> dict[tuple[str, datetime], Event[Fact]]:
        entries = await self._journal.read(self._tenant, run)
        return {(each.id, each.time): each for entry in entries for each in entry.events}

    async def _operations(self) -> bool:
        store, found = JetStreamKeyValue(self._bus, subjects.KEYS_BUCKET), False
        async for message, clean in self._operations_to_change():
            key = message.subject.removeprefix(_KEY_PREFIX)
            await store.swap(key, msgspec.json.encode(clean), message.seq)
            await self._shredder.shred(_KEYS, message.seq)  # Either way, it is not the latest.
            found = True
        return found

    async def _operations_to_change(self) -> AsyncIterator[tuple[Stored, Record]]:
        async for message in self._shredder.scan(_KEYS, f"{_KEY_PREFIX}{self._tenant}.>"):
            try:
                record = msgspec.json.decode(message.data, type=Record)
            except (ValueError, RecursionError):
                continue
            quotes = self._quotes.get(record.run)
            if quotes and (clean := quotes.text(record.content)) != record.content:
                yield message, structs.replace(record, content=clean)
