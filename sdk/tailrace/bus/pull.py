"""Pulling from a consumer with one standing request, so that a message arrives without a poll."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count

import msgspec
from nats.aio.msg import Msg

from tailrace.bus.connection import Bus, translated
from tailrace.bus.streams import SECOND
from tailrace.errors import Unavailable

PULL_SECONDS = 2
"""How long a request usually stands. So long may pass before one that was lost is missed."""

_SHORTEST_SECONDS = 0.1
_GRACE_SECONDS = 1
_OVERDUE_SECONDS = 0.02
_MAX_BYTES = 16 << 20  # Well under what makes the server drop a slow client.
_HEADER_BLOCK = len("NATS/1.0\r\n\r\n")


def delivery_of(message: Msg) -> tuple[int, int, int]:
    """How often it was delivered, its stream sequence and its consumer sequence."""
    tokens = message.reply.split(".")
    at = 4 if len(tokens) == 9 else 6  # Newer servers may add a domain and an account.
    return int(tokens[at]), int(tokens[at + 1]), int(tokens[at + 2])


def size_of(message: Msg) -> int:
    """As the server counts it against a request's `max_bytes`.

    A message that takes the very last byte ends the request, and the server does not say so.
    A header that is not plain ASCII may be miscounted, which leaves that to a timeout.
    """
    size = len(message.subject) + len(message.reply) + len(message.data)
    if headers := message.headers:
        size += _HEADER_BLOCK + sum(len(f"{name}: {value}\r\n") for name, value in headers.items())
    return size


class Puller:
    def __init__(self, bus: Bus, stream: str, consumer: str) -> None:
        self._bus = bus
        self._next = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        self._inbox = bus.new_inbox()
        self._requests = count()
        self._reply = ""
        self._owed = self._bytes_left = 0
        self._seconds: float = PULL_SECONDS
        self._may_be_dropped, self._overdue_at = False, 0.0
        self._silences = 0
        self._trouble = ""
        self._arrived: list[Msg] = []
        self._news: asyncio.Future[bool] | None = None

    @asynccontextmanager
    async def listening(self) -> AsyncIterator["Puller"]:
        """After the exit, `leftovers` has all that was delivered and not fetched."""
        async with self._bus.subscribed(f"{self._inbox}.*", self._receive, drain=True):
            yield self

    async def fetch(self, room: int, seconds: float = PULL_SECONDS) -> list[Msg]:
        """Whatever has arrived, waiting for the first; empty when the request ran out idle."""
        if not self._owed and not self._arrived:
            await self._ask(room, seconds)
        if not self._arrived and self._owed:
            await self._await_news()
        if self._trouble and not self._arrived:
            trouble, self._trouble = self._trouble, ""
            raise Unavailable(f"Pulling from {self._next}: {trouble}")
        return self.leftovers()

    async def run_out(self) -> None:
        """Wait for the standing request to end. Across accounts the server cannot tell that a
        message found no listener, so one sent as this leaves would wait out its ack_wait."""
        while self._owed and self._bus.nc.is_connected:
            await self._await_news()

    def give_up(self) -> None:
        """Take the standing request for lost, so that the next fetch makes another."""
        self._end("")

    async def _await_news(self) -> None:
        loop = asyncio.get_running_loop()
        self._news = loop.create_future()
        if self._may_be_dropped:
            timer = loop.call_at(self._overdue_at, self._wake, True)
        else:
            timer = loop.call_later(self._seconds + _GRACE_SECONDS, self._end, "no answer")
        try:
            is_overdue = await self._news
        finally:
            timer.cancel()
        if is_overdue and self._owed:
            await self._see_out()

    async def _see_out(self) -> None:
        """Whatever the request did get is taken in first, or the next would overfill the room.

        The message that dropped one request answers the next, so a second silence is an outage.
        """
        self._silences += 1
        try:
            async with asyncio.timeout(_GRACE_SECONDS):
                await self._bus.flush()
            self._end("no answer" if self._silences > 1 else self._trouble)
        except (TimeoutError, Unavailable):
            self._end("no answer")

    def leftovers(self) -> list[Msg]:
        arrived, self._arrived = self._arrived, []
        return arrived

    async def _ask(self, room: int, seconds: float) -> None:
        self._reply = f"{self._inbox}.{next(self._requests)}"
        self._owed, self._trouble, self._seconds = room, "", max(seconds, PULL_SECONDS)
        self._bytes_left = _MAX_BYTES
        seconds = max(seconds, _SHORTEST_SECONDS)
        # nats-server 2.9 may drop a request without a word if a message comes just as it expires.
        server = self._bus.nc.connected_server_version
        self._may_be_dropped = (server.major, server.minor) == (2, 9)
        self._overdue_at = asyncio.get_running_loop().time() + seconds + _OVERDUE_SECONDS
        request = {"batch": room, "max_bytes": _MAX_BYTES, "expires": int(seconds * SECOND)}
        with translated():
            await self._bus.nc.publish(self._next, msgspec.json.encode(request), self._reply)

    async def _receive(self, message: Msg) -> None:
        self._silences = 0
        if message.reply:
            self._arrived.append(message)
            self._bytes_left -= size_of(message)
            self._owed = max(0, self._owed - 1) if self._bytes_left else 0
            self._wake()
        elif message.subject == self._reply:
            headers = message.headers or {}
            status = f"{headers.get('Status')} {headers.get('Description', '')}".splitlines()[0]
            ordinary = status.startswith("408") or "MaxBytes" in status or "Completed" in status
            if ordinary:
                # A replicated consumer says this at once, but holds the messages back until their
                # delivery is replicated. To ask again meanwhile would be to overfill the room.
                unsent = int(headers.get("Nats-Pending-Messages", self._owed))
                self._owed = max(0, self._owed - unsent)
                self._wake()
            else:
                self._end(status)

    def _end(self, trouble: str) -> None:
        self._owed, self._trouble = 0, trouble
        self._wake()

    def _wake(self, is_overdue: bool = False) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(is_overdue)
