"""One HTTP request to a provider, with no retry and no redirect."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp
from msgspec import Struct
from yarl import URL

from tailrace.logs import clipped
from tailrace.models.credentials import Credentials, NoCredentials
from tailrace.models.endpoint import Endpoint, proxy_for
from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode

MAX_RESPONSE_BYTES = 16 << 20
MAX_STREAM_BYTES = 128 << 20
"""A stream spends a few hundred bytes on each token."""

_CONNECT_SECONDS = 10
# Under uvicorn's 5 s: a request on a connection that the server is closing is charged at its bound.
_KEEPALIVE_SECONDS = 4
_MAX_DETAIL = 500
_BROKEN = (aiohttp.ClientError, OSError)
_NEVER_CONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)


class Response(Struct):
    status: int
    headers: Mapping[str, str]
    body: bytes = b""
    chunks: AsyncIterator[bytes] | None = None
    """In place of the body, if it is a stream."""


class Transport:
    """Every failure to send or to receive is a CallFailed."""

    def __init__(self, alias: str, endpoint: Endpoint, idle_timeout: float | None = None) -> None:
        self._alias = alias
        self._endpoint = endpoint
        self._proxy = proxy_for(endpoint.url)
        self._patience = aiohttp.ClientTimeout(
            sock_connect=_CONNECT_SECONDS, sock_read=idle_timeout
        )
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: bytes, extra: Mapping[str, str] | None = None) -> Response:
        """The whole response, whatever its status."""
        session, url = self._session or self._open(), self._endpoint.url
        credentials = self._endpoint.credentials
        headers = await self._signed(credentials, url, body, extra) if credentials else extra
        try:
            async with session.post(
                url, data=body, headers=headers, allow_redirects=False
            ) as answer:
                return Response(answer.status, answer.headers, await self._read(answer.content))
        except _BROKEN as error:
            raise self._broken(error) from None

    @asynccontextmanager
    async def stream(
        self, body: bytes, extra: Mapping[str, str] | None = None
    ) -> AsyncIterator[Response]:
        """An error comes whole, and so does the reply of a server that cannot stream."""
        session, url = (
            self._session or self._open(),
            self._endpoint.stream_url or self._endpoint.url,
        )
        credentials = self._endpoint.credentials
        headers = await self._signed(credentials, url, body, extra) if credentials else extra
        try:
            answer = await session.post(
                url, data=body, headers=headers, allow_redirects=False, timeout=self._patience
            )
        except _BROKEN as error:
            raise self._broken(error) from None
        async with answer:
            if answer.status == 200 and answer.content_type != "application/json":
                yield Response(answer.status, answer.headers, chunks=self._chunks(answer.content))
                return
            try:
                whole = await self._read(answer.content)
            except _BROKEN as error:
                raise self._broken(error) from None
            yield Response(answer.status, answer.headers, whole)

    def describe(self, what: str, detail: str) -> str:
        """A one-line message that is safe to store and show, though a server wrote the detail."""
        detail = clipped(self.without_credentials(detail), _MAX_DETAIL)
        printable = "".join(each if each.isprintable() else " " for each in detail)
        return f"Model {self._alias!r} {what}: {' '.join(printable.split()) or 'no detail'}"

    def without_credentials(self, text: str) -> str:
        tokens = self._endpoint.credentials.secrets if self._endpoint.credentials else ()
        for secret in (self._endpoint.key, self._proxy and self._proxy.raw_password, *tokens):
            if secret:
                text = text.replace(secret, "[secret]")
        return text

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    def _open(self) -> aiohttp.ClientSession:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            headers=self._endpoint.headers,
            proxy=self._proxy,
            cookie_jar=aiohttp.DummyCookieJar(),  # Tenants share the session.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )
        return self._session

    async def _signed(
        self, credentials: Credentials, url: URL, body: bytes, extra: Mapping[str, str] | None
    ) -> Mapping[str, str]:
        try:
            return {**(extra or {}), **await credentials.headers(str(url), body)}
        except NoCredentials as error:
            raise CallFailed(
                self.describe("has no credentials", str(error)),
                code=ErrorCode.MODEL_UNAVAILABLE if error.passing else ErrorCode.MODEL_REJECTED,
                maybe_billed=False,
                outage=error.passing,
            ) from None

    async def _read(self, content: aiohttp.StreamReader) -> bytes:
        chunks, size = [], 0
        while chunk := await content.readany():
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_RESPONSE_BYTES:
                raise self._too_much(MAX_RESPONSE_BYTES)
        return b"".join(chunks)

    async def _chunks(self, content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
        size = 0
        try:
            while chunk := await content.readany():
                size += len(chunk)
                if size > MAX_STREAM_BYTES:
                    raise self._too_much(MAX_STREAM_BYTES)
                yield chunk
        except _BROKEN as error:
            raise self._broken(error) from None

    def _too_much(self, limit: int) -> CallFailed:
        message = self.describe("sent too much", f"the limit is {limit >> 20} MiB.")
        return CallFailed(message, code=ErrorCode.MODEL_REJECTED, maybe_billed=True)

    def _broken(self, error: Exception) -> CallFailed:
        """Raise it with no cause, because aiohttp's errors hold the request's headers."""
        sent = not isinstance(error, _NEVER_CONNECTED)
        what = "lost its connection" if sent else "could not be reached"
        detail = str(error) or type(error).__name__
        if isinstance(error, aiohttp.SocketTimeoutError):
            what, detail = "fell silent", f"idle_timeout is {self._patience.sock_read:g} s."
        message = self.describe(what, detail)
        return CallFailed(
            message, code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=sent, outage=not sent
        )
