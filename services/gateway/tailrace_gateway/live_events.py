"""A run's events and text as server-sent events. The journal makes up for whatever is missed."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

import msgspec
from nats.aio.msg import Msg

from tailrace.bus.records import decode_event
from tailrace.ports import Entry, Journal
from tailrace_gateway.reasoning import published
from tailrace_schemas import events

LOOK_ANYWAY_SECONDS = 5

_BUFFERED_BYTES = 1 << 20
_OUTCOMES = frozenset({events.MODEL_REPLIED, events.MODEL_FAILED})
_RESULTS = frozenset(events.RESULT_TYPES.values())


class Listener:
    """What the bus has said to one reader. Past a bound it is dropped, so nothing waits on it."""

    def __init__(self) -> None:
        self._heard: list[bytes] = []
        self.dismissed = False
        self._overflowed = False
        self._size = 0
        self._news = asyncio.Event()

    async def hear(self, message: Msg) -> None:
        if self._size < _BUFFERED_BYTES:
            self._heard.append(message.data)
            self._size += len(message.data)
        else:
            self._overflowed = True
        self._news.set()

    def dismiss(self) -> None:
        self.dismissed = True
        self._news.set()

    async def take(self, timeout: float) -> list[bytes]:
        """Empty if nothing came in time, or something was dropped, or the gateway is stopping."""
        if not (self._heard or self._overflowed or self.dismissed):
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._news.wait()
        if self.dismissed or not self._heard:
            self._overflowed = False
            return []
        heard, self._heard, self._size = self._heard, [], 0
        return heard


class Frames:
    """One reader's place in a run: it gets each event past the ordinal `after`, once."""

    def __init__(self, after: int) -> None:
        self._after = after
        self._position = 0
        self._request = 0
        """The ordinal of the model request that has no outcome yet."""
        self._ended = False

    def of(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        for entry in entries:
            self._position = entry.position
            for event in entry.events:
                self._note(event.type, event.ordinal)
                if event.ordinal > self._after:
                    yield self._frame(event.ordinal, published(event))

    async def follow(
        self, journal: Journal, tenant: str, run: str, live: Listener
    ) -> AsyncGenerator[bytes]:
        """`live` hears the run's progress and its text."""
        early: list[bytes] = []
        while True:
            for frame in self.of(await journal.read(tenant, run, self._position)):
                yield frame
            if self._ended or live.dismissed:
                return
            # Text may outrun the news of its request, which is in the journal before it is sent.
            if caught_up := b"".join(filter(None, map(self._live, early))):
                yield caught_up
            early = []
            while not (early or self._ended) and (heard := await live.take(LOOK_ANYWAY_SECONDS)):
                fresh = list(takewhile(lambda frame: frame is not None, map(self._live, heard)))
                early = heard[len(fresh) :]
                if together := b"".join(filter(None, fresh)):  # One write, however many came.
                    yield together
            if self._ended:
                return
            if not (early or live.dismissed):
                yield b": waiting\n\n"

    def _live(self, encoded: bytes) -> bytes | None:
        """Its frame; empty if it comes too late, and None if the journal must be read first."""
        try:
            event = decode_event(encoded)
        except msgspec.DecodeError:
            return None  # It was too large to be published with its data.
        if event.type == events.TEXT_DELTA:
            if event.ordinal > self._after:
                return None
            return b"data: %b\n\n" % encoded if event.ordinal == self._request else b""
        if event.ordinal != self._after + 1:
            return b"" if event.ordinal <= self._after else None
        self._note(event.type, event.ordinal)
        return self._frame(event.ordinal, encoded)

    def _note(self, kind: str, ordinal: int) -> None:
        if kind == events.MODEL_REQUESTED:
            self._request = ordinal
        elif kind in _OUTCOMES:
            self._request = 0
        self._ended = kind in _RESULTS

    def _frame(self, ordinal: int, encoded: bytes) -> bytes:
        self._after = ordinal
        return b"id: %d\ndata: %b\n\n" % (ordinal, encoded)
