"""The runner as a service."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import msgspec

from tailrace.bus.pool import PoolBus, Registration
from tailrace.config import Settings
from tailrace.errors import ConfigError, Unavailable
from tailrace.residents import Residents
from tailrace.tasks import until_available
from tailrace_runner.app import host, load_agents
from tailrace_runner.runner import Runner
from tailrace_schemas import subjects
from tailrace_schemas.catalogue import AgentSpec


async def register(settings: Settings, bus: PoolBus) -> list[AgentSpec]:
    """Publish the pool's agents, so that their tasks are accepted even when no runner is up."""
    specs = [agent.spec_under(settings.pins) for agent in load_agents(settings, bus.pool).values()]
    wanted = Registration(specs, settings.storage.partitions, settings.runner.ack_wait)

    async def ask() -> bytes:
        try:
            subject = subjects.pool_registration(bus.pool)
            return await bus.request(subject, msgspec.json.encode(wanted))
        except Unavailable:
            raise Unavailable(
                f"No gateway answers the pool {bus.pool}. Check that one is running, and that "
                "nats_url is this pool's own."
            ) from None

    if problem := msgspec.json.decode(await until_available(ask), type=str):
        raise ConfigError(problem)
    return specs


@asynccontextmanager
async def running(settings: Settings, bus: PoolBus) -> AsyncIterator[None]:
    async with aclosing(Residents()) as residents:
        agents = {
            name: await host(agent, settings, residents)
            for name, agent in load_agents(settings, bus.pool).items()
        }
        await register(settings, bus)
        async with Runner(bus, agents, residents.gates).working():
            yield
