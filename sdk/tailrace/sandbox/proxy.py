"""A sandbox's only way out: an HTTP proxy for its allowlist, and a door to its one service.

It runs in the runner. A connection carries one request, which is parsed and written afresh, so
that nothing can follow it to the server unjudged.
"""

import asyncio
import socket
from collections.abc import Iterable
from contextlib import closing, suppress
from http import HTTPStatus

import h11
from yarl import URL

from tailrace.config.sandbox import host_and_ports
from tailrace.egress.policy import EgressDenied, EgressPolicy, host_of
from tailrace.egress.resolving import checked_addresses
from tailrace.sandbox.contract import Service
from tailrace.sandbox.link import Stream, copy_in, copy_out, writing_to
from tailrace.tasks import first_of

type _Upstream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_MAX_REASONS = 20
_CONNECT_SECONDS = 30
_NOT_PASSED_ON = frozenset(
    {b"host", b"connection", b"keep-alive", b"upgrade", b"te", b"forwarded", b"x-real-ip"}
)


class Proxy:
    def __init__(self, policy: EgressPolicy, hosts: Iterable[str], service: Service | None) -> None:
        self._policy, self._service = policy, service
        self._allowed = [host_and_ports(entry) for entry in hosts]
        self.refused: dict[str, None] = {}

    async def serve(self, stream: Stream, *, to_service: bool) -> None:
        # A client that has gone must not keep a lookup waiting, or a paid answer streaming.
        await first_of(self._answer(stream, to_service), stream.closed.wait())
        await stream.close()

    async def _answer(self, stream: Stream, to_service: bool) -> None:
        try:
            await self._relay(stream, to_service)
        except EgressDenied as error:
            if len(self.refused) < _MAX_REASONS:
                self.refused[error.message] = None
            await _refuse(stream, HTTPStatus.FORBIDDEN, error.message)
        except (h11.RemoteProtocolError, ValueError):
            await _refuse(stream, HTTPStatus.BAD_REQUEST, "That is not well-formed HTTP.")
        except OSError:
            await _refuse(stream, HTTPStatus.BAD_GATEWAY, "The server cannot be reached.")

    async def _relay(self, stream: Stream, to_service: bool) -> None:
        client = h11.Connection(h11.SERVER, max_incomplete_event_size=64 * 1024)
        request = await _next_event(client, stream)
        if not isinstance(request, h11.Request):
            return
        if {b"content-length", b"transfer-encoding"} <= dict(request.headers).keys():
            raise h11.RemoteProtocolError("two lengths")
        async with asyncio.timeout(_CONNECT_SECONDS):
            route = self._to_service if to_service else self._to_host
            url, target, (reader, writer) = await route(request)
        with closing(writer), suppress(OSError, h11.ProtocolError):
            if request.method == b"CONNECT":
                await stream.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                writer.write(client.trailing_data[0])
                sending = copy_out(stream, writer)
            else:
                sending = _pass_on(_rewritten(request, url, target), client, stream, writer)
            await first_of(sending, copy_in(reader, stream))

    async def _to_service(self, request: h11.Request) -> tuple[URL, bytes, _Upstream]:
        path = request.target.partition(b"?")[0].decode()
        if not (self._service and self._service.offers(path) and request.method != b"CONNECT"):
            raise EgressDenied(f"{path[:80]!r} is not a path that this sandbox may use.")
        url = URL(self._service.origin)
        upstream = await asyncio.open_connection(url.raw_host, url.port, ssl=url.scheme == "https")
        return url, request.target, upstream

    async def _to_host(self, request: h11.Request) -> tuple[URL, bytes, _Upstream]:
        target = request.target.decode()
        if request.method == b"CONNECT":
            target = f"https://{target}"
        elif not target.startswith("http://"):
            raise EgressDenied("The proxy takes CONNECT, or a whole http:// URL.")
        url = URL(target, encoded=True)
        host, port = host_of(url), url.port or 0
        # Before any lookup, which would itself carry the name outside.
        if not self._allows(host, port):
            raise EgressDenied(f"{f'{host}:{port}'[:80]!r} is not in sandbox.network.")
        self._policy.check_url(url)
        return url, url.raw_path_qs.encode(), await self._connect(host, port)

    def _allows(self, host: str, port: int) -> bool:
        return any(
            port in ports and (host.endswith(rule[1:]) if rule.startswith("*.") else host == rule)
            for rule, ports in self._allowed
        )

    async def _connect(self, host: str, port: int) -> _Upstream:
        for address in await checked_addresses(self._policy, host, port):
            with suppress(OSError):
                return await asyncio.open_connection(address, port, flags=socket.AI_NUMERICHOST)
        raise ConnectionRefusedError


def _rewritten(request: h11.Request, url: URL, target: bytes) -> h11.Request:
    headers = [
        (name, value)
        for name, value in request.headers
        if name not in _NOT_PASSED_ON and not name.startswith((b"proxy-", b"x-forwarded-"))
    ]
    own = [(b"host", (url.host_port_subcomponent or "").encode()), (b"connection", b"close")]
    return h11.Request(method=request.method, target=target, headers=own + headers)


async def _pass_on(
    request: h11.Request, client: h11.Connection, stream: Stream, writer: asyncio.StreamWriter
) -> None:
    server, write = h11.Connection(h11.CLIENT), writing_to(writer)
    with suppress(OSError):  # A server may answer without reading it all.
        await write(server.send(request))
        while isinstance(event := await _next_event(client, stream), h11.Data):
            await write(server.send(event))
        await write(server.send(h11.EndOfMessage()))
    while await stream.read():  # Until the client hangs up.
        pass


async def _next_event(client: h11.Connection, stream: Stream) -> object:
    while (event := client.next_event()) is h11.NEED_DATA:
        client.receive_data(await stream.read())
    return event


async def _refuse(stream: Stream, status: HTTPStatus, why: str) -> None:
    body = f"{why}\n".encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nconnection: close\r\n"
        f"content-type: text/plain\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    with suppress(ConnectionError):
        await stream.write(head.encode() + body)
