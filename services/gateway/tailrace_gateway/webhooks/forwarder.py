"""The leading gateway turns each result and approval event into the deliveries that it calls for.

It reads a tenant's results stream as any product would, and acknowledges an event once its
deliveries are stored. Their ids come from the event, so reading one twice adds nothing.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import batched
from typing import NoReturn

import msgspec
from msgspec import Raw, Struct
from nats.aio.msg import Msg

from tailrace.bus.connection import Refused
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.pull import Puller
from tailrace.bus.streams import SECOND, declare_consumer
from tailrace.errors import Unavailable
from tailrace.tasks import background, until_available
from tailrace_gateway import skipping
from tailrace_gateway.deliveries import Outgoing, delivery_id
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.webhooks.replies import Replies
from tailrace_schemas import subjects
from tailrace_schemas.approvals import Approval
from tailrace_schemas.events import APPROVAL_TYPES, RESULT_TYPES

log = logging.getLogger("tailrace.gateway")

CONSUMER = "~webhooks"
"""No name that a product can add or remove."""

_BATCH = 128
_AT_ONCE = 4
"""Half of the gateway's connections to Postgres."""
_ACK_SECONDS = 10
_TOPICS = {
    **dict.fromkeys(RESULT_TYPES.values(), "results"),
    **dict.fromkeys(APPROVAL_TYPES.values(), "approvals"),
}


class _Event(Struct):
    id: str
    type: str
    time: datetime
    user: str = ""
    run: str = ""
    agent: str = ""
    ordinal: int = 0
    data: Raw = Raw()
    """Empty if it was too large for a message."""


class Forwarder:
    """One term as leader."""

    def __init__(self, gateway: Gateway) -> None:
        self._bus = bus = gateway.bus
        self._roster = gateway.roster
        self._deliveries = gateway.deliveries
        self._journal = JetStreamJournal(bus)
        self._replies = Replies(gateway)
        self._endpoints = bus.settings.webhooks.endpoints
        self._tenants = {each.tenant for each in self._endpoints.values()} | self._replies.tenants

    @asynccontextmanager
    async def forwarding(self) -> AsyncIterator[None]:
        """Enter it before the term's first result: a new consumer begins with the next event."""
        for tenant in self._tenants & self._roster.known.keys():
            with suppress(Unavailable):
                await self._declare(tenant)
        async with background(self._release_others(), *map(self._keep_reading, self._tenants)):
            yield

    async def _declare(self, tenant: str) -> None:
        bus = self._bus
        await declare_consumer(
            bus,
            subjects.results_stream(tenant),
            CONSUMER,
            deliver_policy="new",
            ack_wait=_ACK_SECONDS * SECOND,
            num_replicas=1 if skipping.consumers_can_skip(bus) else bus.settings.storage.replicas,
        )

    async def _release_others(self) -> None:
        """A consumer that nobody reads would keep its tenant's results from being trimmed."""

        async def release(tenant: str) -> None:
            with suppress(Refused):  # Mostly, there is none.
                await self._bus.api(f"CONSUMER.DELETE.{subjects.results_stream(tenant)}.{CONSUMER}")

        for tenant in self._roster.known.keys() - self._tenants:
            await until_available(partial(release, tenant))

    async def _keep_reading(self, tenant: str) -> NoReturn:
        puller = Puller(self._bus, subjects.results_stream(tenant), CONSUMER)
        async with puller.listening():
            while True:
                while tenant not in self._roster.known:
                    await self._roster.records.moves_from(self._roster.records.revision)
                try:
                    await self._declare(tenant)
                    while True:
                        await self._take(tenant, await puller.fetch(_BATCH))
                except Unavailable as error:
                    log.debug("Webhooks of %s wait: %s", tenant, error)
                    await asyncio.sleep(0.5)

    async def _take(self, tenant: str, messages: list[Msg]) -> None:
        by_run = defaultdict[str, list[tuple[_Event, Msg]]](list)
        for message in messages:
            try:
                event = msgspec.json.decode(message.data, type=_Event)
                by_run[event.run].append((event, message))
            except msgspec.DecodeError:  # Not one that Tailrace wrote.
                await self._bus.publish(message.reply, b"+ACK")
        for some in batched(by_run.values(), _AT_ONCE):
            async with asyncio.TaskGroup() as group:
                for events in some:
                    group.create_task(self._in_order(tenant, events))

    async def _in_order(self, tenant: str, events: list[tuple[_Event, Msg]]) -> None:
        for event, message in events:
            try:
                if event.type in _TOPICS:
                    await until_available(partial(self._forward, tenant, event, message.data))
            except Exception:
                log.exception("%s could not be forwarded", event.id)
            with suppress(Unavailable):
                await self._bus.publish(message.reply, b"+ACK")

    async def _forward(self, tenant: str, event: _Event, encoded: bytes) -> None:
        # With the time, since a task that is sent again after its run was removed is a new run.
        topic, origin = _TOPICS[event.type], f"{event.id}@{event.time.timestamp()}"
        for name, endpoint in self._endpoints.items():
            is_wanted = topic in endpoint.events and event.agent in (
                endpoint.agents or [event.agent]
            )
            if endpoint.tenant == tenant and is_wanted:
                await self._deliveries.enqueue(
                    tenant,
                    delivery_id(name, origin),
                    Outgoing(endpoint.url, _with_timestamp(event, encoded), endpoint=name),
                    kind=topic.removesuffix("s"),
                    user=event.user,
                    run=event.run,
                )
        if tenant not in self._replies.tenants:
            return
        if topic == "results":
            await self._replies.result(tenant, event.run, event.user)
        elif approval := await self._approval_in(tenant, event):
            await self._replies.approval(tenant, origin, event.user, approval)

    async def _approval_in(self, tenant: str, event: _Event) -> Approval | None:
        if event.data:
            return msgspec.json.decode(event.data, type=Approval)
        for entry in await self._journal.read(tenant, event.run):
            for each in entry.events:
                if each.ordinal == event.ordinal and isinstance(each.data, Approval):
                    return each.data
        return None


def _with_timestamp(event: _Event, encoded: bytes) -> bytes:
    """A CloudEvent has `type` and `data`, as Standard Webhooks asks, but calls this `time`."""
    attributes = msgspec.json.decode(encoded, type=dict[str, Raw])
    return msgspec.json.encode({"timestamp": event.time} | attributes)
