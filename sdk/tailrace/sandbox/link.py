"""Many byte streams over the one that joins a runner to a sandbox.

This file also runs inside the sandbox, so it uses only the standard library of Python 3.11.
Neither end trusts the other with its memory: each stream has a window, and a frame past it ends
the link.
"""

import asyncio
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress

CONTROL, STDIN, STDOUT, STDERR = range(4)
"""The streams that both ends begin with. The sandbox opens one more for each connection."""

MAX_CONNECTIONS = 128
CHUNK = 64 * 1024
WINDOW = 4 * CHUNK
HEARTBEAT_SECONDS = 2
SILENCE_SECONDS = 60

DATA, CREDIT, END, CLOSE, OPEN, BEAT = range(6)
HEADER = struct.Struct("!BII")
"""The kind, the stream, and a number: the length of DATA, the bytes of CREDIT, the port of OPEN."""


class Stream:
    def __init__(self, link: "Link", number: int) -> None:
        self._link, self._number = link, number
        self._received = bytearray()
        self._credit = WINDOW
        self._changed = asyncio.Event()
        self._writing = asyncio.Lock()
        self._has_ended = False
        self.closed = asyncio.Event()

    async def read(self, most: int = WINDOW) -> bytes:
        """Whatever has arrived; empty at the end."""
        await self._until(lambda: bool(self._received) or self._has_ended)
        data = bytes(self._received[:most])
        del self._received[:most]
        if data:
            await self._send(CREDIT, len(data))
        return data

    async def write(self, data: bytes) -> None:
        async with self._writing:
            sent = 0
            while sent < len(data):
                await self._until(lambda: self._credit > 0)
                if self.closed.is_set():
                    raise BrokenPipeError("The other end of the stream is closed.")
                part = data[sent : sent + min(CHUNK, self._credit)]
                self._credit -= len(part)
                sent += len(part)
                await self._send(DATA, len(part), part)

    async def end(self) -> None:
        """Nothing more will be written."""
        async with self._writing:
            await self._send(END)

    async def close(self) -> None:
        self.receive(CLOSE)
        if self._link.streams.pop(self._number, None):
            await self._send(CLOSE)

    def receive(self, kind: int, number: int = 0, data: bytes = b"") -> None:
        credit = self._credit + (number if kind == CREDIT else 0)
        if len(self._received) + len(data) > WINDOW or credit > WINDOW:
            raise ConnectionAbortedError("The other end overran a stream's window.")
        self._received += data
        self._credit = credit
        self._has_ended |= kind in (END, CLOSE)
        if kind == CLOSE:
            self.closed.set()
        self._changed.set()

    async def _send(self, kind: int, number: int = 0, data: bytes = b"") -> None:
        await self._link.send(kind, self._number, number, data)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self.closed.is_set()):
            self._changed.clear()
            await self._changed.wait()


class Link:
    def __init__(
        self, reader: asyncio.StreamReader, write: Callable[[bytes], Awaitable[object]]
    ) -> None:
        self._reader, self._write = reader, write
        self.control, self.stdin, self.stdout, self.stderr = own = [
            Stream(self, number) for number in (CONTROL, STDIN, STDOUT, STDERR)
        ]
        self.streams = dict(enumerate(own))
        self._newest = STDERR

    async def open(self, port: int) -> Stream:
        self._newest += 1
        stream = self.streams[self._newest] = Stream(self, self._newest)
        await self.send(OPEN, self._newest, port)
        return stream

    async def send(self, kind: int, stream: int = 0, number: int = 0, data: bytes = b"") -> None:
        with suppress(OSError):  # `serve` finds that the link is down, and closes every stream.
            await self._write(HEADER.pack(kind, stream, number) + data)

    async def serve(self, opened: Callable[[Stream, int], object]) -> None:
        """Deliver frames until the other end goes away, falls silent or breaks the rules."""
        beating = asyncio.create_task(self._beat())
        try:
            with suppress(OSError, EOFError):
                while True:
                    async with asyncio.timeout(SILENCE_SECONDS):
                        await self._deliver(opened)
        finally:
            beating.cancel()
            for stream in self.streams.values():
                stream.receive(CLOSE)

    async def _deliver(self, opened: Callable[[Stream, int], object]) -> None:
        kind, name, number = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        if kind > BEAT or (kind == DATA and number > CHUNK):
            raise ConnectionAbortedError("That is not a frame.")
        data = await self._reader.readexactly(number) if kind == DATA else b""
        if kind == OPEN:
            if name <= self._newest:
                raise ConnectionAbortedError("A stream was opened twice.")
            self._newest, self.streams[name] = name, Stream(self, name)
            opened(self.streams[name], number)
        elif kind != BEAT and name in self.streams:
            self.streams[name].receive(kind, number, data)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.send(BEAT)


def writing_to(writer: asyncio.StreamWriter) -> Callable[[bytes], Awaitable[None]]:
    async def write(data: bytes) -> None:
        if writer.is_closing():
            raise BrokenPipeError("The connection is closed.")
        writer.write(data)
        await writer.drain()

    return write


async def copy_in(reader: asyncio.StreamReader, stream: Stream) -> None:
    with suppress(OSError):
        while data := await reader.read(CHUNK):
            await stream.write(data)
    await stream.end()


async def copy_out(stream: Stream, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await stream.read():
            await writing_to(writer)(data)


async def read_line(stream: Stream, limit: int) -> bytes:
    """A message that is the only one on its way. It is cut short if the stream or the limit is."""
    line = bytearray()
    while not line.endswith(b"\n") and len(line) < limit and (data := await stream.read()):
        line += data
    return bytes(line)
