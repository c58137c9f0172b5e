"""Small shared values that every replica mirrors: each pool's agents, and the stop switches."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

import msgspec
from nats.aio.msg import Msg

from tailrace.bus.connection import Bus
from tailrace.bus.keyvalue import JetStreamKeyValue
from tailrace.errors import Unavailable
from tailrace.tasks import background, until_available, until_beat
from tailrace_schemas import subjects
from tailrace_schemas.api import Switch
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.tenants import TenantRecord

SWITCHES = "switches"

_RECHECK_SECONDS = 5  # Only makes up for a lost hint.


class Mirrored[Item]:
    def __init__(self, bus: Bus, key: str, item: type[Item]) -> None:
        self._bus = bus
        self._key = key
        self._store = JetStreamKeyValue(bus, subjects.CONTROL_BUCKET)
        self._decode = msgspec.json.Decoder(list[item]).decode  # type: ignore[valid-type]
        self.items: list[Item] = []
        self.revision = 0
        self._moved = asyncio.Event()

    async def moves_from(self, revision: int) -> None:
        while self.revision == revision:
            await self._moved.wait()

    async def refresh(self) -> None:
        found = await self._store.get(self._key)
        if found is not None and found.revision > self.revision:
            self.items, self.revision = self._decode(found.value), found.revision
            self._moved.set()
            self._moved.clear()

    async def change(self, edit: Callable[[list[Item]], list[Item]]) -> None:
        while True:
            await self.refresh()
            wanted = msgspec.json.encode(edit(self.items))
            if self._decode(wanted) == self.items:  # As values: 2 is read back as 2.0.
                break
            await self._store.swap(self._key, wanted, self.revision)
        await self._bus.publish(subjects.changed(self._key))

    @asynccontextmanager
    async def mirroring(self) -> AsyncIterator["Mirrored[Item]"]:
        async with self._bus.subscribed(subjects.changed(self._key), self._on_hint):
            await until_available(self.refresh)
            async with background(self._recheck()):
                yield self

    async def _on_hint(self, _: Msg | None = None) -> None:
        with suppress(Unavailable):
            await self.refresh()

    async def _recheck(self) -> None:
        while True:
            await asyncio.sleep(until_beat(_RECHECK_SECONDS))
            await self._on_hint()


def agents_of(bus: Bus, pool: str) -> Mirrored[AgentSpec]:
    return Mirrored(bus, f"agents.{pool}", AgentSpec)


def tenant_records(bus: Bus) -> Mirrored[TenantRecord]:
    return Mirrored(bus, "tenants", TenantRecord)


def stop_switches(bus: Bus) -> Mirrored[Switch]:
    return Mirrored(bus, SWITCHES, Switch)


def switch_stopping(switches: Iterable[Switch], tenant: str, agent: str) -> Switch | None:
    for switch in switches:
        if switch.tenant in (None, tenant) and switch.agent in (None, agent):
            return switch
    return None
