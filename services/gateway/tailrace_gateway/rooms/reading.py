"""Reading a room's record. The bus only says when to look, so no lost message matters."""

from collections.abc import AsyncGenerator
from typing import Annotated

from msgspec import Meta, Struct

from tailrace.errors import RequestError
from tailrace_gateway.identity import Caller
from tailrace_gateway.live_events import LOOK_ANYWAY_SECONDS
from tailrace_gateway.rooms.record import ENTRY_COLUMNS, Record, changed, entry_of
from tailrace_gateway.rooms.seats import READ, RoomSeats
from tailrace_gateway.watching import Watcher
from tailrace_schemas.rooms import Entry, EntryList

_PAGE = f"""
SELECT {ENTRY_COLUMNS} FROM room_entries WHERE room = $1 AND seq > $2 AND seq <= $3 ORDER BY seq
"""


class EntryFilter(Struct, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0, description="The seq of the last entry that you have.")] = 0
    limit: Annotated[int, Meta(ge=1, le=200)] = 100


class Reading:
    def __init__(self, record: Record, seats: RoomSeats, watcher: Watcher) -> None:
        self._record = record
        self._seats = seats
        self._watcher = watcher

    async def entries(self, caller: Caller, id: str, wanted: EntryFilter) -> EntryList:
        caller.require(READ)
        # Only up to what there was while the caller was seen to have a seat.
        last = (await self._seats.visible(caller, id)).last_seq
        if wanted.after > last:
            raise RequestError(f"The room's last entry is number {last}.")
        end = min(last, wanted.after + wanted.limit)
        rows = await self._record.fetch(_PAGE, id, wanted.after, end) if end > wanted.after else []
        return EntryList(list(map(entry_of, rows)), end if end < last else None)

    async def follow(self, caller: Caller, id: str, after: int) -> AsyncGenerator[list[Entry]]:
        """Each entry past `after` once, and an empty list after a few quiet seconds.

        It raises NotFound once the caller has no seat, and ends if the gateway stops.
        """
        await self._seats.visible(caller, id)  # Before the id goes into a subject.
        async with self._watcher.listening(changed(id)) as hints:
            while not hints.dismissed:
                page = await self.entries(caller, id, EntryFilter(after))
                yield page.entries
                after = page.entries[-1].seq if page.entries else after
                if page.next is None:
                    await hints.take(LOOK_ANYWAY_SECONDS)
