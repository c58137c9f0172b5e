"""Following the whole journal in order, from cursors that the reader keeps with its own data."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from msgspec import Raw
from nats.aio.msg import Msg

from tailrace.bus.connection import Bus, StoredMessage
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.objects import MissingPayload
from tailrace.bus.pull import PULL_SECONDS, Puller, delivery_of
from tailrace.bus.records import Forged
from tailrace.bus.streams import SECOND
from tailrace.errors import Unavailable
from tailrace.tasks import background, until_beat
from tailrace_schemas import names, subjects
from tailrace_schemas.events import Event

log = logging.getLogger("tailrace.bus")

_BATCH = 512
_PAYLOAD_PATIENCE = 15
"""A payload is stored before its record, so only a deposed leader can miss it, and not for long."""


@dataclass(slots=True)
class Appended:
    """One append. Decode an event's data with `fact_of`; `encoded` is each event's own JSON."""

    partition: int
    position: int
    events: list[Event[Raw]]
    """Empty for the tombstone of an erased run, and for a forged record."""
    encoded: list[Raw]


class JournalFeed:
    def __init__(self, bus: Bus, cursors: Mapping[int, int]) -> None:
        self._bus = bus
        self._journal = JetStreamJournal(bus)
        partitions = range(bus.settings.storage.partitions)
        self.cursors = {partition: cursors.get(partition, 0) for partition in partitions}
        """The last position of each partition that `take` has returned."""
        self._read = dict(self.cursors)
        self._ready: list[Appended] = []
        self._arrived = asyncio.Event()
        self._room = asyncio.Event()

    @asynccontextmanager
    async def following(self) -> AsyncIterator["JournalFeed"]:
        async with background(*(self._follow(partition) for partition in self.cursors)):
            yield self

    async def take(self, timeout: float) -> list[Appended]:
        """What has arrived since the last call, each run's in order; empty after `timeout`."""
        if not self._ready:
            self._arrived.clear()
            timer = asyncio.get_running_loop().call_later(timeout, self._arrived.set)
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()
        batch, self._ready = self._ready, []
        self._room.set()
        for appended in batch:
            self.cursors[appended.partition] = appended.position
        return batch

    async def _follow(self, partition: int) -> None:
        while True:
            try:
                await self._read_until_broken(partition)
            except Unavailable as error:
                log.info("Reading journal partition %d again: %s", partition, error)
                with suppress(Unavailable):
                    await self._read_from_leader(partition)
                await asyncio.sleep(0.2)

    async def _read_from_leader(self, partition: int) -> None:
        """Slow, but a damaged cluster can go on placing every new consumer on a stuck replica."""
        for _ in range(4 * _BATCH):
            if (message := await self._next_unread(partition)) is None:
                return
            await self._offer(partition, message.seq, message)

    async def _read_until_broken(self, partition: int) -> None:
        # Nothing is acknowledged, so the server keeps no state worth having: on any doubt,
        # make a new consumer at the last position read.
        stream = subjects.journal_stream(partition)
        config = {
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self._read[partition] + 1,
            "ack_policy": "none",
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": 30 * SECOND,
        }
        request = {"stream_name": stream, "config": config}
        name = (await self._bus.api(f"CONSUMER.CREATE.{stream}", request, timeout=2))["name"]
        received, behind, is_whole = 0, False, False
        reconnects = self._bus.nc.stats["reconnects"]
        async with Puller(self._bus, stream, name).listening() as puller:
            while True:
                messages = await puller.fetch(_BATCH, until_beat(PULL_SECONDS))
                if behind and not messages:
                    raise Unavailable("the consumer is idle, but the journal has more")
                if not messages and reconnects != self._bus.nc.stats["reconnects"]:
                    raise Unavailable("the connection was lost, and the consumer may be too")
                # Otherwise one server loses a delivery only in a flood.
                may_lag = self._bus.settings.storage.replicas > 1 or not is_whole
                # Judged after one more pull, since a record may have come just as this one ended.
                behind = not messages and may_lag and await self._next_unread(partition) is not None
                is_whole = not (messages or behind)
                for message in messages:
                    _, position, number = delivery_of(message)
                    received += 1
                    if number != received:
                        raise Unavailable("a delivery was lost")
                    if position > self._read[partition]:
                        await self._offer(partition, position, message)

    async def _next_unread(self, partition: int) -> StoredMessage | None:
        """Asked of the leader: the consumer may be on a replica that has fallen behind."""
        return await self._bus.stored(
            subjects.journal_stream(partition),
            seq=self._read[partition] + 1,
            next_by_subj=subjects.journal(partition, "*", "*"),
        )

    async def _offer(self, partition: int, position: int, message: Msg | StoredMessage) -> None:
        while len(self._ready) >= 2 * _BATCH:
            self._room.clear()
            await self._room.wait()
        try:
            events, encoded = await self._events_in(message)
        except Forged as error:
            log.warning(
                "Ignoring record %d of journal partition %d: %s", position, partition, error
            )
            events, encoded = [], []
        self._ready.append(Appended(partition, position, events, encoded))
        self._read[partition] = position
        self._arrived.set()

    async def _events_in(self, message: Msg | StoredMessage) -> tuple[list[Event[Raw]], list[Raw]]:
        _, _, tenant, run, _ = message.subject.split(".")
        if not names.RUN.fullmatch(run) or message.subject != self._journal.locate(tenant, run)[1]:
            raise Forged("Its subject lacks the run's seal.")
        try:
            return await self._journal.events_in(tenant, run, message.data)
        except MissingPayload:
            stored = message.metadata.timestamp if isinstance(message, Msg) else message.time
            if time.time() - stored.timestamp() < _PAYLOAD_PATIENCE:
                raise
            raise Forged(f"A record of {run} names a payload that was never stored.") from None


async def journal_ends(bus: Bus) -> dict[int, int]:
    """Each partition's last position. A reader whose cursors are there has seen all up to now."""
    partitions = range(bus.settings.storage.partitions)
    states = await asyncio.gather(
        *(bus.stream_state(subjects.journal_stream(p)) for p in partitions)
    )
    return {partition: state["last_seq"] for partition, state in enumerate(states)}
