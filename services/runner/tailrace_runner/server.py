"""The runner as a service."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from tailrace.bus import Bus
from tailrace.bus.control import agents_of
from tailrace.bus.work import declare_pool
from tailrace.config import Settings
from tailrace.errors import ConfigError
from tailrace.residents import Residents
from tailrace.tasks import until_available
from tailrace_runner.app import host, load_agents
from tailrace_runner.runner import Runner
from tailrace_schemas.catalogue import AgentSpec


async def register(settings: Settings, bus: Bus, pool: str) -> list[AgentSpec]:
    """Publish the pool's agents, so that their tasks are accepted even when no runner is up."""
    specs = [agent.spec_under(settings.pins) for agent in load_agents(settings, pool).values()]
    for other in settings.all_pools.keys() - {pool}:
        theirs = agents_of(bus, other)
        await until_available(theirs.refresh)
        if shared := {spec.name for spec in specs} & {spec.name for spec in theirs.items}:
            raise ConfigError(
                f"The pools {pool} and {other} both have an agent named {min(shared)!r}. Rename "
                f"one or, if it has moved, run `tailrace register --pool {other}` first."
            )
    await declare_pool(bus, pool)
    await until_available(lambda: agents_of(bus, pool).change(lambda _: specs))
    return specs


@asynccontextmanager
async def running(settings: Settings, bus: Bus, pool: str) -> AsyncIterator[None]:
    async with aclosing(Residents()) as residents:
        agents = {
            name: await host(agent, settings, residents)
            for name, agent in load_agents(settings, pool).items()
        }
        await register(settings, bus, pool)
        async with Runner(bus, pool, agents, residents.gates).working():
            yield
