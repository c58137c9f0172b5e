"""A tenant's product: it publishes tasks, and reads their results from a durable consumer."""

import asyncio
import json
from collections import defaultdict
from contextlib import asynccontextmanager, suppress

import nats
import nats.errors

from tailrace import Client
from tailrace.tasks import background
from tailrace_schemas.api import Consumer, NewConsumer
from tests.support.waiting import eventually

_SOURCE = "/chaos"


def step(tool, operation, **arguments):
    return tool, {"operation": operation, **arguments}


class Product:
    def __init__(self, tenant, client, connection):
        self.tenant = tenant
        self.client = client
        self.accepted = set()
        self.copies = defaultdict(dict)
        """Each task's results by their place in the stream, so a redelivery is not a second."""
        self._stream = connection.jetstream(timeout=3)

    @classmethod
    @asynccontextmanager
    async def connected(cls, tenant, gateway, token, nats_urls):
        async def ignore(_):
            pass

        options = {"max_reconnect_attempts": -1, "reconnect_time_wait": 0.25, "error_cb": ignore}
        connection = await nats.connect(nats_urls, pending_size=0, **options)
        try:
            async with Client(gateway, token, retry_for=300) as client:
                product = cls(tenant, client, connection)
                path = "/v1/consumers/audit"
                consumer = await client.request("PUT", path, Consumer, body=NewConsumer())
                async with background(product._read(consumer)):
                    yield product
        finally:
            with suppress(nats.errors.Error, OSError):
                await connection.close()

    async def _read(self, consumer):
        pull = await self._stream.pull_subscribe_bind(consumer.consumer, consumer.stream)
        while not asyncio.current_task().cancelling():  # nats-py may swallow a cancellation.
            try:
                for message in await pull.fetch(256, timeout=0.25):
                    result = json.loads(message.data)["data"]
                    self.copies[result["task_id"]][message.metadata.sequence.stream] = result
                    await message.ack()
            except (nats.errors.Error, OSError):
                await asyncio.sleep(0.01)

    def _plan(self, task, calls, more):
        return json.dumps({"task": task, "tenant": self.tenant, "calls": calls, **more})

    async def submit(self, task, *calls, agent="worker", **more):
        """Over HTTP. Returns the run's id."""
        run = await self.client.submit(agent, self._plan(task, calls, more), id=task)
        self.accepted.add(task)
        return run

    async def publish(self, task, *calls, agent="worker", **more):
        """Over NATS, again and again until it is acknowledged."""
        event = {
            "specversion": "1.0",
            "type": "tailrace.task.requested.v1",
            "source": _SOURCE,
            "id": task,
            "data": {"agent": agent, "input": self._plan(task, calls, more)},
        }
        while task not in self.accepted:
            try:
                await self._stream.publish("tailrace.tasks", json.dumps(event).encode())
                self.accepted.add(task)
            except (nats.errors.Error, OSError):
                await asyncio.sleep(0.5)

    @property
    def results(self):
        return {task: next(iter(copies.values())) for task, copies in self.copies.items()}

    def unanswered(self):
        return self.accepted - self.copies.keys()

    async def result(self, task):
        await eventually(lambda: task in self.copies, timeout=90)
        return self.results[task]

    async def facts(self, run, kind):
        """The data of the run's events of one type, so far."""
        return [e.data async for e in self.client.events(run, follow=False) if e.type == kind]

    async def has_read_all(self):
        listing = await self.client.request("GET", "/v1/consumers", dict)
        return not listing["consumers"][0]["pending"]
