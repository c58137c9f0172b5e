"""HTTP to the gateway: its problems as typed errors, and retries within a bounded time."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from tailrace.client.address import Address
from tailrace.errors import ConfigError, TailraceError, Unavailable, error_from
from tailrace.tasks import backoff
from tailrace_schemas.errors import ErrorInfo, Problem

type Query = Mapping[str, str | int | float | None]

LONGEST_WAIT = 30.0
"""Seconds that one long poll lasts. A connection that is silent for twice as long is dead."""

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=2 * LONGEST_WAIT)
_PASSING_STATUSES = {408, 429, 502, 503, 504}


class Patience:
    """Spaces out the attempts of one outage, and gives up after `seconds` of it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.renew()

    def renew(self) -> None:
        self._failures = 0
        self._give_up_at = 0.0

    async def wait_out(self, error: Unavailable) -> None:
        """Sleep until the next attempt is due, or raise `error` if that would be too late."""
        if not self._failures:
            self._give_up_at = time.monotonic() + self._seconds
        self._failures += 1
        pause = error.retry_after + backoff(self._failures, first=0.1, cap=2.0)
        if time.monotonic() + pause > self._give_up_at:
            raise error
        await asyncio.sleep(pause)


class Transport:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def fetch(
        self,
        method: str,
        path: str,
        *,
        query: Query | None = None,
        body: bytes | None = None,
        content_type: str = "application/json",
        patience: Patience,
        repeatable: bool,
    ) -> bytes:
        """The response's body. Unless `repeatable`, a request that may have arrived is final."""
        headers = {"Content-Type": content_type} if body else {}
        while True:
            try:
                async with self.open(method, path, query, headers, body) as response:
                    return await response.read()
            except Unavailable as error:
                if not (repeatable or isinstance(error.__cause__, aiohttp.ClientConnectorError)):
                    raise
                await patience.wait_out(error)

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        query: Query | None,
        headers: Mapping[str, str],
        body: bytes | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One attempt. Failures while the body is read are translated too."""
        url = self._address.url
        try:
            async with self._connect().request(
                method,
                url + path,
                params={name: value for name, value in (query or {}).items() if value is not None},
                headers=headers,
                data=body,
                allow_redirects=False,
            ) as response:
                if response.status >= 300:
                    raise self._refusal(response, await response.read())
                yield response
        except (aiohttp.InvalidURL, aiohttp.ClientSSLError) as error:
            raise ConfigError(f"Cannot use the gateway's address {url}: {error}") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "it did not answer"
            failure = Unavailable(f"Cannot reach the gateway at {url}: {cause}")
            failure.retry_after = 0.0
            raise failure from error

    def _connect(self) -> aiohttp.ClientSession:
        if self._session is None:
            headers = {"Authorization": f"Bearer {self._address.token}"}
            if self._address.tenant:
                headers["Tailrace-Tenant"] = self._address.tenant
            # No limit: every awaited run holds a connection, and must not block the next submit.
            connector = aiohttp.TCPConnector(limit=0)
            self._session = aiohttp.ClientSession(
                connector=connector, headers=headers, timeout=_TIMEOUT
            )
        return self._session

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> TailraceError:
        try:
            problem = msgspec.json.decode(body, type=Problem)
            error = error_from(ErrorInfo(problem.code, problem.detail))
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Not the gateway's own answer: a proxy's, or another server's.
            answered = f"{self._address.url} answered {response.status} {response.reason}"
            if response.status not in _PASSING_STATUSES:
                return ConfigError(f"{answered}. Is it the address of a Tailrace gateway?")
            error = Unavailable(f"{answered}.")
        if isinstance(error, Unavailable):
            seconds = response.headers.get("Retry-After", "")
            error.retry_after = float(seconds) if seconds.isdecimal() else 0.0
        return error
