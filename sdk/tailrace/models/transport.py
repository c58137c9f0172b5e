"""One HTTP request to a provider, with no retry and no redirect."""

from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp

from tailrace.models.endpoint import Endpoint
from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode

MAX_RESPONSE_BYTES = 16 << 20

_CONNECT_SECONDS = 10
# Under uvicorn's 5 s: a request on a connection that the server is closing is charged at its bound.
_IDLE_SECONDS = 4
_MAX_DETAIL = 500
_NEVER_CONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes


class Transport:
    def __init__(self, alias: str, endpoint: Endpoint) -> None:
        self._alias = alias
        self._endpoint = endpoint
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: bytes) -> Response:
        """The whole response, whatever its status, or CallFailed."""
        session = self._session or self._open()
        try:
            async with session.post(self._endpoint.url, data=body, allow_redirects=False) as answer:
                return Response(answer.status, answer.headers, await self._read(answer.content))
        except (aiohttp.ClientError, OSError) as error:
            sent = not isinstance(error, _NEVER_CONNECTED)
            what = "lost its connection" if sent else "could not be reached"
            # The cause is dropped because aiohttp's errors hold the request's headers.
            raise CallFailed(
                self.describe(what, str(error) or type(error).__name__),
                code=ErrorCode.MODEL_UNAVAILABLE,
                maybe_billed=sent,
                outage=not sent,
            ) from None

    def describe(self, what: str, detail: str) -> str:
        """A one-line message that is safe to store and show, though a server wrote the detail."""
        detail = self._endpoint.without_secrets(detail)[:_MAX_DETAIL]
        printable = "".join(each if each.isprintable() else " " for each in detail)
        return f"Model {self._alias!r} {what}: {' '.join(printable.split()) or 'no detail'}"

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    def _open(self) -> aiohttp.ClientSession:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            headers=self._endpoint.headers,
            proxy=self._endpoint.proxy,
            cookie_jar=aiohttp.DummyCookieJar(),  # Tenants share the session.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )
        return self._session

    async def _read(self, content: aiohttp.StreamReader) -> bytes:
        chunks, size = [], 0
        while chunk := await content.readany():
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_RESPONSE_BYTES:
                raise CallFailed(
                    self.describe("sent too much", f"the limit is {MAX_RESPONSE_BYTES >> 20} MiB."),
                    code=ErrorCode.MODEL_REJECTED,
                    maybe_billed=True,
                )
        return b"".join(chunks)
