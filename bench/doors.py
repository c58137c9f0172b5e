"""Each way in, as a product would use it: a function that runs one task and returns its output."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import msgspec
import nats

from bench.stack import Stack
from bench.workload import QUESTION
from tailrace import Client

type Run = Callable[[], Awaitable[object]]


@asynccontextmanager
async def over_nats(stack: Stack, agent: str, tenant: str = "acme") -> AsyncIterator[Run]:
    """A plain nats-py client, with only the tenant's URL."""
    connection = await nats.connect(stack.tenants[tenant]["nats_url"])
    stream = connection.jetstream(timeout=30)
    waiting: dict[str, asyncio.Future[object]] = {}

    async def on_result(message) -> None:
        result = msgspec.json.decode(message.data)["data"]
        if answer := waiting.pop(result["task_id"], None):
            answer.set_result(result["output"] or result["error"])

    async def run() -> object:
        task = task_event(agent)
        answer = waiting[task["id"]] = asyncio.get_running_loop().create_future()
        await stream.publish("tailrace.tasks", msgspec.json.encode(task))
        return await answer

    await connection.subscribe(f"tailrace.results.{agent}", cb=on_result)
    try:
        yield run
    finally:
        await connection.close()


@asynccontextmanager
async def over_http(stack: Stack, agent: str, tenant: str = "acme") -> AsyncIterator[Run]:
    async with Client(stack.gateway, stack.tenants[tenant]["token"]) as client:

        async def run() -> object:
            return (await client.run(agent, QUESTION)).output

        yield run


def task_event(agent: str) -> dict[str, object]:
    return {
        "specversion": "1.0",
        "type": "tailrace.task.requested.v1",
        "source": "/bench",
        "id": uuid.uuid4().hex,
        "data": {"agent": agent, "input": QUESTION, "user": "u1"},
    }
