"""The model proxy's requests, as gateways pass them on. So a runner listens on no port for them."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from nats.aio.msg import Msg

from tailrace.bus import tunnel
from tailrace.bus.pool import PoolBus
from tailrace.errors import Unavailable
from tailrace.proxy.exchange import Exchange
from tailrace.proxy.server import Door
from tailrace.tasks import Spawned, background, until_available
from tailrace_schemas import subjects


class ProxyTunnel(Door):
    def __init__(self, bus: PoolBus) -> None:
        super().__init__()
        self._bus = bus
        self._id = secrets.token_hex(8)
        self._answering = Spawned()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        try:
            async with self._bus.subscribed(
                subjects.proxy_knock(self._bus.pool, self._id), self._knocked
            ):
                yield
        finally:
            await self._answering.finish(grace=1)

    async def admission(self, seconds: float) -> tuple[str, str]:
        subject = subjects.proxy_token(self._bus.pool)
        wanted = tunnel.encode(tunnel.TokenWanted(self._id, seconds))
        answer = await until_available(lambda: self._bus.request(subject, wanted))
        given = tunnel.decode_admission(answer)
        return given.url, given.token

    async def _knocked(self, message: Msg) -> None:
        self._answering.start(self._serve(tunnel.decode_knock(message.data)))

    async def _serve(self, knock: tunnel.Knock) -> None:
        exchange = _Tunnelled(self._bus, knock)
        async with background(exchange.keep_alive()):
            await self.answer(exchange, [knock.token])
        with suppress(ConnectionError):
            await exchange.take(tunnel.End())


class _Tunnelled(Exchange):
    def __init__(self, bus: PoolBus, knock: tunnel.Knock) -> None:
        super().__init__(knock.method, knock.path, knock.headers)
        self._bus, self._subject = bus, knock.answer_on
        self._is_cut = False

    async def take(self, step: tunnel.Step) -> bytes:
        """No step follows one that may be lost, so the client never gets an answer with a hole."""
        if not self._is_cut:
            try:
                return await self._bus.request(
                    self._subject, tunnel.encode(step), timeout=tunnel.SILENCE_SECONDS
                )
            except Unavailable:
                self._is_cut = True
        raise ConnectionResetError

    async def keep_alive(self) -> None:
        while not self._is_cut:
            await self._bus.publish(self._subject, tunnel.encode(tunnel.Working()))
            await asyncio.sleep(tunnel.SILENCE_SECONDS / 3)

    async def read(self) -> bytes:
        return (await self.take(tunnel.Read()))[len(tunnel.OK) :]

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        await self.take(tunnel.Begin(status, headers))

    async def _write(self, data: bytes) -> None:
        for start in range(0, len(data), tunnel.PIECE_BYTES):
            await self.take(tunnel.Write(data[start : start + tunnel.PIECE_BYTES]))
