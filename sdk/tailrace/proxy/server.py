"""What the proxy serves, by whichever door a request comes. Tokens tell the runs apart."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from hashlib import sha256
from typing import Any

import msgspec

from tailrace.models.estimate import text_tokens
from tailrace.models.failures import UNREADABLE
from tailrace.proxy.access import ModelAccess
from tailrace.proxy.apis import APIS, Json, Messages, Responses
from tailrace.proxy.exchange import Exchange, Whole
from tailrace.proxy.refusals import Refused, revoked
from tailrace.proxy.session import Session

MAX_REQUEST_BYTES = 32 << 20

type _Handler = Callable[[Session, Exchange], Awaitable[Whole | None]]

_COUNTED = {
    f"{Messages.path}/count_tokens": Messages.path,
    f"{Responses.path}/input_tokens": Responses.path,
}
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class Door(ABC):
    def __init__(self) -> None:
        self._sessions: dict[bytes, Session] = {}
        """By the digest of the token, so that the time of a look-up tells nothing of it."""

    @abstractmethod
    async def admission(self, seconds: float) -> tuple[str, str]:
        """The base URL, and a new token that is needed for no longer than this."""

    @asynccontextmanager
    async def serving(self, session: Session, seconds: float) -> AsyncIterator[ModelAccess]:
        url, session.token = await self.admission(seconds)
        self._sessions[key := _digest(session.token)] = session
        try:
            yield ModelAccess(url, session.token, session.models)
        finally:
            del self._sessions[key]

    async def answer(self, request: Exchange, tokens: Iterable[str]) -> None:
        try:
            session = next(filter(None, map(self._sessions.get, map(_digest, tokens))), None)
            if session is None:
                raise revoked()
            session.require_open()
            async with session.room:
                if whole := await _handler_of(request)(session, request):
                    await request.send(whole)
        except Refused as refused:
            await request.refuse(refused)


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def _handler_of(request: Exchange) -> _Handler:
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


async def _body_of(request: Exchange) -> tuple[bytes, Json]:
    body = bytearray()
    try:
        while piece := await request.read():
            body += piece
            if len(body) > MAX_REQUEST_BYTES:
                raise Refused(f"The request is over {MAX_REQUEST_BYTES >> 20} MiB.", 413)
        return bytes(body), _decode(body)
    except (*UNREADABLE, ConnectionError):
        raise Refused("The body is not a JSON object.") from None


async def _call(session: Session, request: Exchange) -> Whole | None:
    _, given = await _body_of(request)
    return await session.call(request, given)


async def _count(session: Session, request: Exchange) -> Whole:
    """An estimate, made here: to ask the provider would send it text that is on no record."""
    body, given = await _body_of(request)
    session.alias_for(given.get("model"), _COUNTED[request.path])
    tokens = text_tokens(body)
    return _json({"object": "response.input_tokens", "input_tokens": tokens})


async def _list(session: Session, request: Exchange) -> Whole:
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
        return _json(listed[wanted])
    paging = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return _json({"object": "list", "data": [*listed.values()], "models": [], **paging})


def _json(value: object) -> Whole:
    return Whole(msgspec.json.encode(value))
