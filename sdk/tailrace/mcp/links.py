"""Connections to one server. No two tenants share one, and a call has its own while it lasts.

So whatever a call does to its connection, or to the process behind it, no other call is in the way.
"""

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Self

from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.types import CONNECTION_CLOSED, Implementation

from tailrace.mcp.endpoint import Address, Endpoint
from tailrace.mcp.faults import AnswerTooLarge, McpError, ServerFailed, ServerLost
from tailrace.mcp.pins import MAX_TOOLS, Definition
from tailrace.mcp.transports import Wire

START_SECONDS = 120
IDLE_SECONDS = 300
_CLOSE_SECONDS = 5


class Link:
    """A client, kept in a task of its own, since it must be left in the task that entered it."""

    def __init__(self, endpoint: Endpoint, address: Address) -> None:
        self._endpoint = endpoint
        self.wire = Wire(endpoint, address)
        self._client: Client | None = None
        self._failure: BaseException = ConnectionError("it was closed")
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        self.expiry: asyncio.TimerHandle | None = None
        self.keeper = asyncio.create_task(self._keep(), context=contextvars.Context())

    @property
    def is_starting(self) -> bool:
        return not self._settled.is_set()

    @property
    def is_open(self) -> bool:
        return not (self._closing.is_set() or self.wire.overflowed)

    @property
    def was_idle(self) -> bool:
        return self.expiry is not None

    async def client(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise self.fault(self._failure)
        return self._client

    async def definitions(self) -> AsyncGenerator[Definition]:
        """What the server offers now, page by page."""
        client, cursor, left = await self.client(), None, MAX_TOOLS
        while left > 0:
            try:
                page = await client.list_tools(cursor=cursor)
            except Exception as error:
                raise self.fault(error) from error
            for tool in page.tools:
                yield Definition(
                    tool.name, tool.description or "", tool.input_schema, tool.output_schema
                )
            if not (cursor := page.next_cursor):
                return
            left -= max(1, len(page.tools))
        raise ServerFailed(f"The MCP server {self._endpoint.name} lists over {MAX_TOOLS} tools.")

    async def definition_of(self, name: str) -> Definition | None:
        async with aclosing(self.definitions()) as offered:
            async for definition in offered:
                if definition.name == name:
                    return definition
        return None

    def fault(self, error: BaseException) -> McpError:
        """For a developer. It may quote the server, so no model is shown it."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        server, wire = f"The MCP server {self._endpoint.name}", self.wire
        if wire.overflowed:
            most = self._endpoint.max_answer_bytes
            return AnswerTooLarge(f"{server} sent more than max_answer_bytes, {most:,}.")
        if wire.status >= 300:
            return ServerFailed(f"{server} answered with HTTP status {wire.status}.")
        reason = str(error)[:300] or type(error).__name__
        is_closed = isinstance(error, MCPError) and error.code == CONNECTION_CLOSED
        if is_closed or isinstance(error, ConnectionClosedError | OSError):
            said = f" It last wrote: {wire.last_words}" if wire.last_words else ""
            return ServerLost(f"{server} cannot be reached: {reason}.{said}")
        return ServerFailed(f"{server} failed: {reason}")

    def close(self) -> None:
        self._closing.set()
        if self.is_starting:
            self.keeper.cancel()

    async def _keep(self) -> None:
        client = Client(
            self.wire.opened(),
            client_info=Implementation(name="tailrace", version=""),
            cache=None,  # A pin is checked against what the server says now.
            validate_tool_results=False,  # It would run the server's patterns on the event loop.
        )
        try:
            async with asyncio.timeout(START_SECONDS) as patience, client:
                patience.reschedule(None)
                self._client = client
                self._settled.set()
                try:
                    await self._closing.wait()
                finally:
                    patience.reschedule(asyncio.get_running_loop().time() + _CLOSE_SECONDS)
        except Exception as error:
            self._failure = error
        finally:
            self._client = None
            self._closing.set()
            self._settled.set()


class Links:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._turns = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(endpoint.connections)
        )
        self._idle = defaultdict[str, list[Link]](list)
        self._of_tenant = defaultdict[str, set[Link]](set)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if links := [link for some in self._of_tenant.values() for link in some]:
            for link in links:
                link.close()
            await asyncio.wait([link.keeper for link in links])

    @asynccontextmanager
    async def borrowed(self, tenant: str, address: Address) -> AsyncIterator[Link]:
        """If the block raises or is cancelled, the link is given up and its process killed."""
        async with self._turns[tenant]:
            link = self._idle_link(tenant, address) or self._new_link(tenant, address)
            try:
                yield link
            except BaseException:
                if not link.is_starting:  # A slow start may yet serve the next try.
                    link.wire.kill()
                    link.close()
                raise
            finally:
                if link.is_open:
                    link.expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, link.close)
                    self._idle[tenant].append(link)
                else:
                    link.close()

    def _idle_link(self, tenant: str, address: Address) -> Link | None:
        """The one used last, so that calls made one by one all meet the same process."""
        idle = self._idle[tenant] = [link for link in self._idle[tenant] if link.is_open]
        for link in reversed(idle):
            if link.wire.address == address:
                idle.remove(link)
                assert link.expiry is not None
                link.expiry.cancel()
                return link
        return None

    def _new_link(self, tenant: str, address: Address) -> Link:
        links = self._of_tenant[tenant]
        if sum(link.is_open for link in links) >= self._endpoint.connections:
            self._idle[tenant].pop(0).close()  # Its credentials are another user's, or old.
        link = Link(self._endpoint, address)
        links.add(link)
        link.keeper.add_done_callback(lambda _: links.discard(link))
        return link


async def offered_by(endpoint: Endpoint, address: Address) -> list[Definition]:
    async with Links(endpoint) as links, links.borrowed("", address) as link:
        try:
            async with asyncio.timeout(START_SECONDS):
                return [definition async for definition in link.definitions()]
        except TimeoutError as error:
            raise link.fault(error) from None
