"""The proxy's HTTP side. The runs of an event loop share a listener; tokens tell them apart."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec
from aiohttp import web
from yarl import URL

from tailrace.config_proxy import ProxyConfig
from tailrace.errors import ConfigError
from tailrace.models.estimate import text_tokens
from tailrace.models.failures import UNREADABLE
from tailrace.proxy.access import ModelAccess
from tailrace.proxy.apis import APIS, Json, Messages, Responses
from tailrace.proxy.refusals import Refused, revoked
from tailrace.proxy.relay import refusal
from tailrace.proxy.session import Session
from tailrace.residents import residents_here

MAX_REQUEST_BYTES = 32 << 20

type _Sessions = dict[bytes, Session]
"""By the digest of the token, so that the time of a look-up tells nothing of it."""

type _Handler = Callable[[Session, web.Request], Awaitable[web.StreamResponse]]

_COUNTED = {
    f"{Messages.path}/count_tokens": Messages.path,
    f"{Responses.path}/input_tokens": Responses.path,
}
_decode = msgspec.json.Decoder(dict[str, Any]).decode


@asynccontextmanager
async def serving(session: Session) -> AsyncIterator[ModelAccess]:
    settings = session.shift.hosted.settings
    config = settings.proxy if settings else ProxyConfig()
    url, sessions = await residents_here().entered(_Listener(config.host, config.port))
    sessions[key := _digest(session.token)] = session
    try:
        yield ModelAccess(url, session.token, session.models)
    finally:
        del sessions[key]


@dataclass(frozen=True)
class _Listener:
    host: str
    port: int

    @asynccontextmanager
    async def __call__(self) -> AsyncIterator[tuple[str, _Sessions]]:
        sessions: _Sessions = {}

        async def handle(request: web.Request) -> web.StreamResponse:
            return await _answer(sessions, request)

        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", handle)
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
            port = runner.addresses[0][1]
            yield str(URL.build(scheme="http", host=self.host, port=port)), sessions
        finally:
            await runner.cleanup()


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


async def _answer(sessions: _Sessions, request: web.Request) -> web.StreamResponse:
    headers = request.headers
    tokens = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
    try:
        session = next(filter(None, (sessions.get(_digest(token)) for token in tokens)), None)
        if session is None:
            raise revoked()
        session.require_open()
        async with session.room:
            return await _handler_of(request)(session, request)
    except Refused as refused:
        return refusal(refused)


def _handler_of(request: web.Request) -> _Handler:
    method, path = request.method, request.path
    if method == "POST" and any(api.path == path for api in APIS.values()):
        return _call
    if method == "POST" and path in _COUNTED:
        return _count
    if method == "GET" and (path == "/v1/models" or path.startswith("/v1/models/")):
        return _list
    if "upgrade" in request.headers:  # Codex then falls back to plain HTTP at once.
        raise Refused("The model proxy has no WebSocket.", 426)
    raise Refused(f"The model proxy does not serve {method} {path[:200]}.", 404)


async def _body_of(request: web.Request) -> Json:
    try:
        return _decode(await request.read())
    except web.HTTPRequestEntityTooLarge:
        raise Refused(f"The request is over {MAX_REQUEST_BYTES >> 20} MiB.", 413) from None
    except (*UNREADABLE, ConnectionError):
        raise Refused("The body is not a JSON object.") from None


async def _call(session: Session, request: web.Request) -> web.StreamResponse:
    return await session.call(request, await _body_of(request))


async def _count(session: Session, request: web.Request) -> web.StreamResponse:
    """An estimate, made here: to ask the provider would send it text that is on no record."""
    given = await _body_of(request)
    session.alias_for(given.get("model"), _COUNTED[request.path])
    tokens = text_tokens(await request.read())
    return web.json_response({"object": "response.input_tokens", "input_tokens": tokens})


async def _list(session: Session, request: web.Request) -> web.StreamResponse:
    """One body has the fields of both vendors' lists, and of Codex's."""
    ids = list(dict.fromkeys([*session.models, *(each.id for each in session.models.values())]))
    common = {"object": "model", "type": "model", "owned_by": "tailrace", "created": 0}
    listed = {
        each: {"id": each, "display_name": each, "created_at": "1970-01-01T00:00:00Z", **common}
        for each in ids
    }
    if wanted := request.path.removeprefix("/v1/models").removeprefix("/"):
        if wanted not in listed:
            raise Refused(f"This run has no model {wanted[:100]!r}.", 404)
        return web.json_response(listed[wanted])
    paging = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return web.json_response({"object": "list", "data": [*listed.values()], "models": [], **paging})
