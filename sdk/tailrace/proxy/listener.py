"""The proxy's door in library mode, which has no gateway: one HTTP server for an event loop."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web
from yarl import URL

from tailrace.config import Settings
from tailrace.config.proxy import ProxyConfig
from tailrace.errors import ConfigError
from tailrace.proxy.access import TOKEN_PREFIX, tokens_in
from tailrace.proxy.exchange import Exchange
from tailrace.proxy.server import Door
from tailrace.residents import residents_here


async def listener(settings: Settings | None) -> Door:
    config = settings.proxy if settings else ProxyConfig()
    return await residents_here().entered(_Listening(config.host, config.port))


class _Listener(Door):
    url = ""

    async def admission(self, seconds: float) -> tuple[str, str]:
        return self.url, TOKEN_PREFIX + secrets.token_hex(24)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        exchange = _Direct(request)
        await self.answer(exchange, tokens_in(request.headers))
        return exchange.response


class _Direct(Exchange):
    def __init__(self, request: web.Request) -> None:
        headers = {name.lower(): ",".join(request.headers.getall(name)) for name in request.headers}
        super().__init__(request.method, request.path, headers)
        self._request = request
        self.response = web.StreamResponse()

    async def read(self) -> bytes:
        return await self._request.content.readany()

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.response = web.StreamResponse(status=status, headers=headers)
        await self.response.prepare(self._request)

    async def _write(self, data: bytes) -> None:
        if self.response.prepared:
            await self.response.write(data)


@dataclass(frozen=True)
class _Listening:
    host: str
    port: int

    @asynccontextmanager
    async def __call__(self) -> AsyncIterator[Door]:
        door, app = _Listener(), web.Application()
        app.router.add_route("*", "/{path:.*}", door.handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, self.host, self.port).start()
            except OSError as error:
                raise ConfigError(
                    f"The model proxy cannot listen on {self.host}:{self.port}: {error.strerror}. "
                    "Change proxy.host or proxy.port."
                ) from None
            door.url = str(URL.build(scheme="http", host=self.host, port=runner.addresses[0][1]))
            yield door
        finally:
            await runner.cleanup()
