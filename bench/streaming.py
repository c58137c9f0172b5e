"""What streaming adds to the first token on loopback, and what a stalled reader costs a run.

python -m bench.streaming [--runs 50] [--nats-server PATH]
"""

import argparse
import asyncio
import json
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

import aiohttp
import nats
import uvloop
from aiohttp import web
from yarl import URL

from bench.stack import Stack, dev_stack
from tailrace import Agent, Client, Text
from tailrace.config_loader import load_settings

type Reading = Callable[[], Awaitable[float]]
"""Runs one task to its end, and returns when its first text came."""

writer = Agent("writer")

THINKING_SECONDS = 0.05
SHORT = ["Hello. ", *["And so on. "] * 4], 0.02
LONG = ["And so on, and so forth. " * 8] * 2000, 0.0
STALLED_READERS = 8


class Provider:
    """Chat Completions, streamed. It notes when it wrote its first token."""

    def __init__(self) -> None:
        self.tokens, self.pause = SHORT
        self.first_token_at = 0.0
        self.url = ""

    @asynccontextmanager
    async def serving(self) -> AsyncIterator["Provider"]:
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._answer)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def write(delta: dict[str, str], finish: str | None = None, **rest: object) -> None:
            chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **rest}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        await asyncio.sleep(THINKING_SECONDS)
        self.first_token_at = time.perf_counter()
        for token in self.tokens:
            await write({"content": token})
            await asyncio.sleep(self.pause)
        await write({}, "stop", usage={"prompt_tokens": 10, "completion_tokens": 10})
        await response.write(b"data: [DONE]\n\n")
        return response


async def first_text(pieces: AsyncIterator[object]) -> float:
    return min([time.perf_counter() async for piece in pieces if isinstance(piece, Text)])


async def readings(stack: Stack, provider: Provider, closing: AsyncExitStack) -> dict[str, Reading]:
    tenant, settings = stack.tenants["acme"], load_settings(stack.folder / "tailrace.toml")
    http = await closing.enter_async_context(aiohttp.ClientSession())
    client = await closing.enter_async_context(Client(stack.gateway, tenant["token"]))
    connection = await closing.enter_async_context(await nats.connect(tenant["nats_url"]))
    heard: defaultdict[str, asyncio.Queue[float]] = defaultdict(asyncio.Queue)

    async def hear(message) -> None:
        heard[message.subject].put_nowait(time.perf_counter())

    await connection.subscribe("tailrace.text.*", cb=hear)

    async def direct() -> float:
        async with http.post(f"{provider.url}/chat/completions") as response:
            return min([time.perf_counter() async for _ in response.content.iter_any()])

    async def over_nats() -> float:
        result = await client.run(writer, "Write.", stream=True)
        return await asyncio.wait_for(heard[f"tailrace.text.{result.run_id}"].get(), 10)

    return {
        "direct": direct,
        "kit": lambda: first_text(writer.stream("Write.", settings=settings)),
        "NATS": over_nats,
        "SSE": lambda: first_text(client.stream(writer, "Write.")),
    }


async def run_seconds(stack: Stack, client: Client, stalled_readers: int) -> float:
    gateway, token = URL(stack.gateway), stack.tenants["acme"]["token"]
    began = time.perf_counter()
    run = await client.submit(writer, "Write.", stream=True)
    request = f"GET /v1/runs/{run}/events HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {token}"
    with ExitStack() as readers:
        for _ in range(stalled_readers):
            reader = readers.enter_context(socket.socket())
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            reader.connect((gateway.host, gateway.port))
            reader.sendall(f"{request}\r\n\r\n".encode())
        await client.result(run)
        return time.perf_counter() - began


async def main(runs: int, nats_server: str | None) -> None:
    async with AsyncExitStack() as closing:
        provider = await closing.enter_async_context(Provider().serving())
        stack = closing.enter_context(
            dev_stack(provider.url, "bench", nats_server, app="bench.streaming")
        )
        medians = {}
        for way, read in (await readings(stack, provider, closing)).items():
            await read()
            delays = [await read() - provider.first_token_at for _ in range(runs)]
            medians[way] = 1000 * statistics.median(delays)
        direct = medians.pop("direct")
        print(f"First token, median of {runs}: {direct:.2f} ms read straight from the provider.")
        for way, median in medians.items():
            print(f"  {way:5} adds {median - direct:.2f} ms")

        provider.tokens, provider.pause = LONG
        async with Client(stack.gateway, stack.tenants["acme"]["token"]) as client:
            times: dict[int, list[float]] = {0: [], STALLED_READERS: []}
            for _ in range(max(1, runs // 5)):
                for readers, taken in times.items():
                    taken.append(await run_seconds(stack, client, readers))
        print(f"A run that writes {len(''.join(LONG[0])):,} characters, median of {len(times[0])}:")
        for readers, taken in times.items():
            print(f"  {1000 * statistics.median(taken):.0f} ms with {readers} stalled readers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--nats-server")
    options = parser.parse_args()
    uvloop.run(main(options.runs, options.nats_server))
