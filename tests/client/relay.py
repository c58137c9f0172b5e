"""A bad network between a client and the real gateway."""

import asyncio
from contextlib import asynccontextmanager, suppress

from yarl import URL


class Relay:
    def __init__(self, gateway, cuts):
        self._gateway = URL(gateway)
        self._cuts = iter(cuts)
        self.sent = b""
        self.connections = 0

    async def carry(self, reader, writer):
        self.connections += 1
        allowed = next(self._cuts, None)
        answers, upstream = await asyncio.open_connection(self._gateway.host, self._gateway.port)
        sending = asyncio.create_task(self._send(reader, upstream))
        with suppress(ConnectionError):
            while chunk := await answers.read(1 << 16):
                writer.write(chunk[:allowed])
                await writer.drain()
                if allowed is not None and (allowed := allowed - len(chunk)) <= 0:
                    break
        sending.cancel()
        writer.close()
        upstream.close()

    async def _send(self, reader, upstream):
        with suppress(ConnectionError):
            while chunk := await reader.read(1 << 16):
                self.sent += chunk
                upstream.write(chunk)
        upstream.close()


@asynccontextmanager
async def relay(gateway, cuts=()):
    """Cuts its first connections, each after as many bytes of answer as `cuts` says."""
    between = Relay(gateway, cuts)
    async with await asyncio.start_server(between.carry, "127.0.0.1", 0) as server:
        between.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield between
