"""Room in a full journal for the gateway's own appends, so that any run can still be ended.

A stream has one limit for all its writers, and lowering a limit drops the oldest messages, so none
can be lifted for a moment. Instead a partition that is filling up takes on ballast: padded records
of no run. The gateway deletes some whenever an append of its own does not fit.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import NoReturn

import msgspec

from tailrace.bus import Bus
from tailrace.bus.connection import INLINE_BYTES, Refused
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.records import Record
from tailrace.errors import Unavailable
from tailrace.tasks import until_beat
from tailrace_gateway.stored import discard, next_stored
from tailrace_schemas import names, subjects
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact

_REST_SECONDS = 5.0
_LAY_ABOVE, _DROP_BELOW = 0.7, 0.6
_SHARE = 0.02
_MOST_PIECES = 4096
_PIECE = msgspec.json.encode(Record(0)).ljust(4096)
_NO_TENANT = "_"
_FULL = "maximum bytes exceeded"


class Ballast:
    """One partition's."""

    def __init__(self, bus: Bus, partition: int) -> None:
        storage = bus.settings.storage
        runs = (names.run_id("ballast", str(number)) for number in count())
        run = next(r for r in runs if subjects.partition_of(r, storage.partitions) == partition)
        self._bus = bus
        self._stream, self._subject = JetStreamJournal(bus).locate(_NO_TENANT, run)
        self._limit = storage.journal_bytes // storage.partitions
        self._may_have_any = True

    async def adjust(self) -> None:
        level = await self._used() / self._limit
        if level > _LAY_ABOVE:
            self._may_have_any = True
            wanted = min(int(self._limit * _SHARE) // len(_PIECE) + 1, _MOST_PIECES)
            for _ in range(wanted - await self.pieces()):
                if self._limit - await self._used() < 2 * len(_PIECE):
                    return  # What a deleted piece has left is for the append that needed it.
                await self._bus.store(self._subject, _PIECE)
        elif level < _DROP_BELOW and self._may_have_any:
            self._may_have_any = bool(await self._first_piece())
            if self._may_have_any:
                await self._bus.api(f"STREAM.PURGE.{self._stream}", {"filter": self._subject})

    async def pieces(self) -> int:
        info = await self._bus.api(
            f"STREAM.INFO.{self._stream}", {"subjects_filter": self._subject}
        )
        return int(info["state"].get("subjects", {}).get(self._subject, 0))

    async def give_way(self) -> bool:
        """Delete one piece. False if there is none, or if room here is not what is lacking."""
        if self._limit - await self._used() > INLINE_BYTES + len(_PIECE):
            return False
        if piece := await self._first_piece():
            await discard(self._bus, self._stream, piece)
        return bool(piece)

    async def _used(self) -> int:
        return int((await self._bus.stream_state(self._stream))["bytes"])

    async def _first_piece(self) -> int | None:
        # Not the last: once that is deleted, nats-server 2.9 finds no last one at all.
        piece = await next_stored(self._bus, self._stream, self._subject, 1)
        return piece.seq if piece else None


async def keep_ballast(bus: Bus) -> NoReturn:
    partitions = [Ballast(bus, number) for number in range(bus.settings.storage.partitions)]
    while True:
        await asyncio.sleep(until_beat(_REST_SECONDS))
        for ballast in partitions:
            with suppress(Unavailable):
                await ballast.adjust()


class InsistentJournal(JetStreamJournal):
    """Its appends go in even when runners' no longer do."""

    async def append(self, events: Sequence[Event[Fact]], after: int) -> int:
        while True:
            try:
                return await super().append(events, after)
            except Refused as error:
                partition = subjects.partition_of(events[0].run, self._partitions)
                if _FULL not in str(error) or not await Ballast(self._bus, partition).give_way():
                    raise
