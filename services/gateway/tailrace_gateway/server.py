"""The gateway as a service."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import batched

from tailrace.bus import Bus
from tailrace.bus.work import declare_pool
from tailrace.config import Settings
from tailrace.postgres import Connection, lead, open_schema
from tailrace.tasks import background
from tailrace_gateway.a2a_push import pushing
from tailrace_gateway.coordinator import Coordinator
from tailrace_gateway.courier import Courier
from tailrace_gateway.eraser import Eraser
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.nats_door import nats_doors
from tailrace_gateway.pool_door import PoolDoor
from tailrace_gateway.reaper import Reaper
from tailrace_gateway.rooms.conductor import Conductor
from tailrace_gateway.rooms.hearing import answering_runs
from tailrace_gateway.scheduler import Scheduler
from tailrace_gateway.standings import answering_standings
from tailrace_gateway.strays import Strays
from tailrace_gateway.stream_lookups import answering_lookups
from tailrace_gateway.tenants import declare_tenant
from tailrace_gateway.web import application, serving
from tailrace_gateway.webhooks.forwarder import Forwarder
from tailrace_gateway.webhooks.starter import Starter

_SCHEMA = "gateway"


@asynccontextmanager
async def running(settings: Settings, bus: Bus) -> AsyncIterator[None]:
    for pool in settings.all_pools:
        await declare_pool(bus, pool, settings.runner.ack_wait)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        gateway = Gateway(bus, await enter(open_schema(settings, _SCHEMA, "tailrace_gateway")))
        stack.push_async_callback(gateway.spawned.finish)

        pools = PoolDoor(bus, gateway.pool)

        async def coordinate(db: Connection) -> None:
            async with (
                pools.relaying_text(),
                Scheduler(gateway).firing(db),
                Conductor(gateway).conducting(db),
                pushing(gateway, db),
                Courier(settings, gateway.pool).delivering(db),
                Forwarder(gateway).forwarding(),
                Starter(gateway).starting(db),
                background(
                    Reaper(bus, gateway.pool).keep_reaping(),
                    Strays(bus, gateway.pool).keep_removing(),
                    Eraser(gateway).keep_erasing(),
                ),
            ):
                await Coordinator(gateway, db).lead()

        await enter(gateway.roster.records.mirroring())
        for tenants in batched(list(gateway.roster.known), 16):
            await asyncio.gather(*(declare_tenant(bus, tenant) for tenant in tenants))
        await enter(gateway.proxy.open())
        await enter(answering_standings(bus))
        await enter(pools.open())
        await enter(gateway.identities.serving())
        await enter(answering_runs(bus, gateway.rooms.record))
        await enter(gateway.audit.keeping())
        await enter(gateway.catalogue.mirroring())
        await enter(gateway.switches.mirroring())
        await enter(gateway.fleet.listening())
        await enter(gateway.erasures.bars.mirroring())
        await enter(background(lead(settings, _SCHEMA, coordinate)))
        await enter(nats_doors(bus, gateway.roster, gateway.intake, gateway.shredder))
        await enter(answering_lookups(bus))
        await enter(serving(application(gateway), settings.gateway))
        stack.callback(gateway.watcher.dismiss)
        yield
