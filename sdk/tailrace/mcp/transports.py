"""The two ways to reach a server. Unlike the library's own, neither reads past a limit."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from tailrace.logs import redacted
from tailrace.mcp.endpoint import Address, Endpoint

log = logging.getLogger("tailrace.mcp")

_EXIT_SECONDS = 2
_LAST_WORDS_BYTES = 2000


class Wire:
    """A transport, and what it saw go wrong, which the library's errors do not say."""

    def __init__(self, endpoint: Endpoint, address: Address) -> None:
        self._endpoint, self.address = endpoint, address
        self.overflowed = False
        self.status = 0
        """Of the latest HTTP request that carried a message."""
        self._last_words = b""
        self._process: asyncio.subprocess.Process | None = None

    @property
    def last_words(self) -> str:
        """The end of a process's standard error."""
        return redacted(self._last_words.decode(errors="replace")).strip()

    def opened(self) -> AbstractAsyncContextManager[Any]:
        target = self.address.target
        return self._over_http(target) if isinstance(target, str) else self._over_stdio(target)

    def kill(self) -> None:
        """The whole group, since `npx` and `uvx` run the server as their child."""
        if (process := self._process) is not None:
            self._process = None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    @asynccontextmanager
    async def _over_http(self, url: str) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                # A small compressed answer can unpack to any size.
                headers={**self.address.values, "accept-encoding": "identity"},
                timeout=httpx2.Timeout(None),  # Each call has its own deadline.
                event_hooks={"response": [self._limit]},
            ) as http,
            streamable_http_client(
                url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    async def _limit(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.status = response.status_code
        if response.headers.get("content-encoding", "identity") != "identity":
            raise httpx2.DecodingError("The answer is compressed.")
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Limited(response.stream, self._endpoint.max_answer_bytes, self)

    @asynccontextmanager
    async def _over_stdio(self, command: tuple[str, ...]) -> AsyncIterator[Any]:
        process = self._process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=self.address.values,
            cwd=self._endpoint.folder,
            limit=self._endpoint.max_answer_bytes,
            start_new_session=True,
        )
        assert process.stdin and process.stdout and process.stderr
        hear, heard = anyio.create_memory_object_stream[SessionMessage]()
        say, said = anyio.create_memory_object_stream[SessionMessage]()
        pumps = [
            asyncio.create_task(self._read(process.stdout, hear)),
            asyncio.create_task(self._write(process.stdin, said)),
            asyncio.create_task(self._keep_last_words(process.stderr)),
        ]
        try:
            with heard, say:
                yield heard, say
        finally:
            process.stdin.close()
            try:
                await asyncio.wait(pumps, timeout=_EXIT_SECONDS)
            finally:
                self.kill()
                for pump in pumps:
                    pump.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _EXIT_SECONDS)

    async def _read(
        self, output: asyncio.StreamReader, hear: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        with hear, suppress(anyio.BrokenResourceError):
            try:
                while line := await output.readline():
                    try:
                        message = jsonrpc_message_adapter.validate_json(line, by_name=False)
                    except ValueError:  # Many servers print a banner.
                        log.debug("%s wrote a line that is not MCP", self._endpoint.name)
                    else:
                        await hear.send(SessionMessage(message))
            except ValueError:
                self.overflowed = True
                self.kill()
        while await output.read(1 << 16):  # A process does not end while its pipe is full.
            pass

    async def _write(
        self, input: asyncio.StreamWriter, said: MemoryObjectReceiveStream[SessionMessage]
    ) -> None:
        with said, suppress(OSError, RuntimeError):  # uvloop raises the latter for a closed pipe.
            async for each in said:
                text = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                input.write(f"{text}\n".encode())
                await input.drain()

    async def _keep_last_words(self, errors: asyncio.StreamReader) -> None:
        while chunk := await errors.read(1 << 16):
            self._last_words = (self._last_words + chunk)[-_LAST_WORDS_BYTES:]


class _Limited(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, most: int, wire: Wire) -> None:
        self._stream, self._left, self._wire = stream, most, wire

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._left -= len(chunk)
            if self._left < 0:
                self._wire.overflowed = True
                raise httpx2.ReadError("The answer is too large.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
