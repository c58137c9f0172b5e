"""Reading a long run's records a page at a time, where following their chain takes a trip each.

A page may come from a replica that lags, or not at all. So the chain still says which records
count, and whatever the pages lack is asked of the stream's leader.
"""

import asyncio
from contextlib import suppress

import msgspec
from nats.aio.msg import Msg

from tailrace.bus.connection import INLINE_BYTES, REQUEST_SECONDS, Bus, translated
from tailrace.bus.pool import Page, PoolBus
from tailrace.bus.pull import delivery_of, size_of
from tailrace.bus.streams import SECOND
from tailrace.errors import Unavailable

_MOST_RECORDS = 2048
_CREATE_SECONDS = 1
_SHORT_CHAIN = 64
"""So many records are read one by one. Pages take a consumer, which is dearer to make."""
_LONG_RUN = 4 * _SHORT_CHAIN
"""In events, of which a record usually has up to three."""


class _Numbered(msgspec.Struct):
    ordinal: int


class _Head(msgspec.Struct):
    events: list[_Numbered] = []


_decode_head = msgspec.json.Decoder(_Head).decode


def records_before_pages(head: bytes, after: int) -> int:
    """How many to read one by one. A whole run's newest record tells how long the run is."""
    with suppress(ValueError, RecursionError):  # Whoever reads the record refuses it.
        if not after and any(event.ordinal > _LONG_RUN for event in _decode_head(head).events):
            return 1
    return _SHORT_CHAIN


async def read_ahead(bus: Bus, stream: str, subject: str, start: int, end: int) -> dict[int, bytes]:
    """Records of the subject by position: all from `start` to `end`, unless something fails."""
    found: dict[int, bytes] = {}
    with suppress(Unavailable):
        while start <= end:
            if isinstance(bus, PoolBus):
                page = await bus.page(start)
            else:
                page = await read_page(bus, stream, subject, start)
            if not page:
                break
            found.update(page)
            start = page[-1][0] + 1
    return found


async def read_page(bus: Bus, stream: str, subject: str, start: int) -> Page:
    """As many from `start` on as fit in one message."""
    config = {
        "filter_subject": subject,
        "deliver_policy": "by_start_sequence",
        "opt_start_seq": start,
        "ack_policy": "none",
        "mem_storage": True,
        "num_replicas": 1,
        "inactive_threshold": SECOND,  # Which is all that removes it.
    }
    request = {"stream_name": stream, "config": config}
    consumer = await bus.api(f"CONSUMER.CREATE.{stream}", request, timeout=_CREATE_SECONDS)
    if not (wanted := min(consumer["num_pending"], _MOST_RECORDS)):
        return []
    page: Page = []
    ended, inbox, bytes_left = asyncio.Event(), bus.new_inbox(), INLINE_BYTES

    async def receive(message: Msg) -> None:
        nonlocal bytes_left
        if message.reply:  # One with no reply says why no more come.
            page.append((delivery_of(message)[1], message.data))
            bytes_left -= size_of(message)
        if not message.reply or len(page) == wanted or not bytes_left:
            ended.set()

    pull = msgspec.json.encode({"batch": wanted, "max_bytes": INLINE_BYTES, "no_wait": True})
    async with bus.subscribed(inbox, receive):
        with translated():
            next_ = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer['name']}"
            await bus.nc.publish(next_, pull, inbox)
            async with asyncio.timeout(REQUEST_SECONDS):
                await ended.wait()
    return page
