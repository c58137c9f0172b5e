"""The model proxy's door: it issues and checks tokens, and passes each request to a runner.

The runner has the providers' keys and is the journal's one writer, so all that is done with a
request is done there. A token names its runner, and any gateway can check it.
"""

import asyncio
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hmac import compare_digest

from nats.aio.msg import Msg
from starlette import routing
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from yarl import URL

from tailrace.bus import Bus, tunnel
from tailrace.proxy.access import TOKEN_PREFIX, tokens_in
from tailrace.proxy.refusals import EVENT_STREAM, RETRY_HEADERS, Refused, revoked
from tailrace_schemas import names, subjects

PREFIX = "/proxy"
"""Apart from the gateway's own /v1, so that a sandbox can be shown the one without the other."""

_TOKEN = re.compile(
    rf"{TOKEN_PREFIX}(({names.POOL.pattern})\.([0-9a-f]{{16}})\.([0-9]{{1,12}})\.[0-9a-f]{{16}})"
    r"\.([0-9a-f]{32})"
)
_PASSED_ON = "anthropic-", "upgrade"
_MOST_STEPS_WAITING = 16


def route(door: "ProxyDoor") -> routing.Route:
    """Not one of ROUTES: its credential is a run's token, and its API is the providers'."""
    return routing.Route(PREFIX + "/{path:path}", door)


class ProxyDoor:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._id = secrets.token_hex(8)
        self._calls: dict[str, asyncio.Queue[Msg]] = {}
        """By the subject on which each is answered, which only its own pool can send on."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with (
            self._bus.subscribed(subjects.proxy_answer("*", self._id, "*"), self._hear),
            self._bus.subscribed(subjects.proxy_token("*"), self._issue, queue="gateway"),
        ):
            yield

    async def _issue(self, message: Msg) -> None:
        try:
            wanted = tunnel.decode_token_wanted(message.data)
        except (ValueError, RecursionError):
            await self._bus.reply(message, b"")
            return
        pool, until = message.subject.split(".")[1], int(time.time() + wanted.seconds) + 1
        claims = f"{pool}.{wanted.runner}.{until}.{secrets.token_hex(8)}"
        token = f"{TOKEN_PREFIX}{claims}.{self._bus.sealer.mark('proxy', claims)}"
        await self._bus.reply(message, tunnel.encode(tunnel.Admission(self._url(), token)))

    def _url(self) -> str:
        settings = self._bus.settings
        host, port = settings.gateway.host, settings.gateway.port
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        own = URL.build(scheme="http", host=host, port=port)
        return str(URL(settings.proxy.url or own).with_path(PREFIX))

    def _checked(self, request: Request) -> tuple[str, str, str]:
        """The token, its pool and its runner. Whether it is revoked is for that runner to say."""
        for token in tokens_in(request.headers):
            if parts := _TOKEN.fullmatch(token):
                claims, pool, runner, until, mark = parts.groups()
                is_ours = compare_digest(mark, self._bus.sealer.mark("proxy", claims))
                if is_ours and time.time() < int(until):
                    return token, pool, runner
        raise revoked()

    async def _hear(self, message: Msg) -> None:
        try:
            self._calls[message.subject].put_nowait(message)
        except (KeyError, asyncio.QueueFull):
            await self._bus.reply(message, b"")

    @asynccontextmanager
    async def _knocking(self, request: Request) -> AsyncIterator["_Call"]:
        token, pool, runner = self._checked(request)
        subject = subjects.proxy_answer(pool, self._id, secrets.token_hex(8))
        headers = {
            name: ",".join(request.headers.getlist(name))
            for name in request.headers
            if name.startswith(_PASSED_ON)
        }
        path = "/" + request.path_params["path"]
        knock = tunnel.Knock(subject, token, request.method, path, headers)
        steps = self._calls[subject] = asyncio.Queue(_MOST_STEPS_WAITING)
        try:
            await self._bus.publish(subjects.proxy_knock(pool, runner), tunnel.encode(knock))
            yield _Call(self._bus, steps)
        finally:
            del self._calls[subject]
            while not steps.empty():  # Or the runner would wait to learn that the client has left.
                await self._bus.reply(steps.get_nowait(), b"")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            async with self._knocking(request) as call:
                await (await call.response(request))(scope, receive, send)
        except Refused as refused:
            await Response(refused.body, refused.status, refused.headers)(scope, receive, send)
        except ClientDisconnect:
            pass


@dataclass(slots=True)
class _Call:
    bus: Bus
    steps: asyncio.Queue[Msg]

    async def response(self, request: Request) -> Response:
        body = _pieces(request)
        while isinstance(step := await self._next(body), tunnel.Read):
            pass
        if not isinstance(step, tunnel.Begin):
            raise _lost()
        # A runner hosts a team's code, which must not serve pages or cookies beside the console.
        is_stream = step.headers.get("content-type") == EVENT_STREAM
        headers = {name: step.headers[name] for name in RETRY_HEADERS if name in step.headers}
        headers["content-type"] = EVENT_STREAM if is_stream else "application/json"
        headers["x-content-type-options"] = "nosniff"
        return StreamingResponse(self._answer(), step.status, headers)

    async def _answer(self) -> AsyncIterator[bytes]:
        try:
            while isinstance(step := await self._next(), tunnel.Write):
                yield step.data
        except Refused as refused:
            yield refused.event

    async def _next(self, body: AsyncIterator[bytes] | None = None) -> tunnel.Step:
        """The runner's next step, answered."""
        step: tunnel.Step = tunnel.Working()
        try:
            while isinstance(step, tunnel.Working):
                async with asyncio.timeout(tunnel.SILENCE_SECONDS):
                    message = await self.steps.get()
                step = tunnel.decode_step(message.data)
        except (TimeoutError, ValueError, RecursionError):
            raise _lost() from None
        answer = b""
        try:
            piece = await anext(body, b"") if body and isinstance(step, tunnel.Read) else b""
            answer = tunnel.OK + piece
        finally:
            await self.bus.reply(message, answer)
        return step


async def _pieces(request: Request) -> AsyncIterator[bytes]:
    async for chunk in request.stream():
        for start in range(0, len(chunk), tunnel.PIECE_BYTES):
            yield chunk[start : start + tunnel.PIECE_BYTES]


def _lost() -> Refused:
    return Refused("The runner that holds this run does not answer.", 503)
