"""One HTTP request under a policy, with its redirects."""

import asyncio
import json
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict, Unpack

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import SocketFactoryType
from aiohttp.http import HttpProcessingError
from yarl import URL

from tailrace.egress.policy import EgressDenied, EgressPolicy, host_of
from tailrace.errors import TailraceError

_REDIRECTS = (301, 302, 303, 307, 308)
# Any other header may be a credential, whatever its name.
_FOR_ANY_ORIGIN = ("accept", "accept-language", "range", "user-agent")


class FetchFailed(TailraceError):
    """No whole answer came within the limits. The request may still have had its effect."""


class FetchOptions(TypedDict, total=False):
    method: str
    headers: Mapping[str, str]
    body: bytes | str
    json: object
    follow_redirects: bool


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    url: str = field(repr=False)
    """After any redirects."""
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    charset: str | None = None

    @property
    def text(self) -> str:
        with suppress(LookupError, ValueError):  # The server named no character set that exists.
            return self.body.decode(self.charset or "utf-8", errors="replace")
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True, slots=True)
class _Request:
    method: str
    url: URL
    headers: dict[str, str]
    body: bytes | str | None


async def fetch(
    policy: EgressPolicy,
    url: str,
    *,
    resolver: AbstractResolver | None = None,
    socket_factory: SocketFactoryType | None = None,
    **options: Unpack[FetchOptions],
) -> Response:
    """The response, whatever its status. Raises EgressDenied or FetchFailed."""
    request, limits = _first_request(policy.check_url(url), options), policy.limits
    # Connections and cookies end with the call, so none that one tenant may use serves another.
    connector = aiohttp.TCPConnector(
        resolver=_Checking(policy, resolver or aiohttp.ThreadedResolver()),
        use_dns_cache=False,
        socket_factory=socket_factory,
    )
    session = aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        trust_env=False,  # A proxy would resolve the name itself, and .netrc adds credentials.
    )
    try:
        async with session, asyncio.timeout(limits.timeout):
            for _ in range(limits.max_redirects + 1):
                async with session.request(
                    request.method,
                    request.url,
                    headers=request.headers,
                    data=request.body,
                    allow_redirects=False,
                ) as answer:
                    redirects = answer.status in _REDIRECTS and "Location" in answer.headers
                    if not (redirects and options.get("follow_redirects", True)):
                        return await _read(answer, limits.max_response_bytes)
                request = _redirected(policy, request, answer.status, answer.headers["Location"])
        problem = (
            f"was reached by more than {limits.max_redirects} redirects (egress.max_redirects)"
        )
    except TimeoutError:
        problem = f"gave no whole answer within {limits.timeout:g} s (egress.timeout)"
    except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
        problem = f"could not be fetched: {type(error).__name__}"  # Its text quotes the URL.
    raise FetchFailed(f"{host_of(request.url)} {problem}.")


class _Checking(AbstractResolver):
    """The connector uses just the addresses that this returns, so no second lookup can differ."""

    def __init__(self, policy: EgressPolicy, resolver: AbstractResolver) -> None:
        self._policy = policy
        self._resolver = resolver

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await self._resolver.resolve(host, port, family)
        if not found:
            raise OSError("no address")
        for each in found:
            self._policy.check_address(host.lower().removesuffix("."), each["host"])
        return found

    async def close(self) -> None:
        """The resolver inside is its owner's to close."""


def _first_request(url: URL, options: FetchOptions) -> _Request:
    if unknown := options.keys() - FetchOptions.__optional_keys__:
        raise TypeError(f"fetch() has no option {', '.join(sorted(unknown))}")
    method, body = options.get("method", "GET").upper(), options.get("body")
    headers = {name.lower(): value for name, value in options.get("headers", {}).items()}
    if "host" in headers or method == "CONNECT":
        raise EgressDenied("A Host header, or CONNECT, could reach a host that the URL is not of.")
    if "json" in options:
        if body is not None:
            raise TypeError("fetch() takes body or json, not both")
        body = json.dumps(options["json"], allow_nan=False)
        headers.setdefault("content-type", "application/json")
    return _Request(method, url, headers, body)


def _redirected(policy: EgressPolicy, request: _Request, status: int, location: str) -> _Request:
    host = host_of(request.url)
    try:
        url = policy.check_url(request.url.join(URL(location)))
    except ValueError:
        raise FetchFailed(f"{host} redirects to something that is not a URL.") from None
    if request.url.scheme == "https" and url.scheme == "http":
        raise EgressDenied(f"{host} redirects from https to http.")
    becomes_get = request.method != "HEAD" if status == 303 else request.method == "POST"
    if becomes_get and status < 307:
        kept = {k: v for k, v in request.headers.items() if not k.startswith("content-")}
        request = replace(request, method="GET", headers=kept, body=None)
    if _origin(url) != _origin(request.url):
        if request.body:
            raise EgressDenied(f"{host} redirects the request's body to another origin.")
        kept = {k: v for k, v in request.headers.items() if k in _FOR_ANY_ORIGIN}
        request = replace(request, headers=kept)
    return replace(request, url=url)


def _origin(url: URL) -> tuple[str, str, int | None]:
    return url.scheme, host_of(url), url.port


async def _read(answer: aiohttp.ClientResponse, limit: int) -> Response:
    body = bytearray()
    async for chunk in answer.content.iter_any():  # Decompressed a piece at a time.
        body += chunk
        if len(body) > limit:
            raise FetchFailed(
                f"{host_of(answer.url)} sent more than {limit:,} bytes (egress.max_response_bytes)."
            )
    return Response(answer.status, str(answer.url), answer.headers, bytes(body), answer.charset)
