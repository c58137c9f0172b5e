"""Which runners are alive, and how much work each agent has."""

import time
from collections import defaultdict
from contextlib import AbstractAsyncContextManager

import msgspec
from nats.aio.msg import Msg

from tailrace.bus import Bus
from tailrace.bus.control import Mirrored, switch_stopping
from tailrace.postgres import Pool, reachable
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.identity import Caller
from tailrace_schemas import subjects
from tailrace_schemas.api import Switch
from tailrace_schemas.oversight import (
    PRESENCE_SECONDS,
    Activity,
    AgentActivity,
    LiveRunner,
    Presence,
)

_SILENCE_SECONDS = 3 * PRESENCE_SECONDS + 1
_MOST_IN_A_POOL = 1000
_OPEN_RUNS = """
SELECT agent,
    count(*) FILTER (WHERE status = 'queued'),
    count(*) FILTER (WHERE status = 'running'),
    count(*) FILTER (WHERE status IN ('waiting', 'outcome_unknown')),
    min(accepted_at) FILTER (WHERE status = 'queued')
FROM runs WHERE stage <> 'done' AND tenant = $1 GROUP BY agent
"""
_IDLE = 0, 0, 0, None


class Fleet:
    """Every gateway listens for itself, so nothing is stored."""

    def __init__(
        self, bus: Bus, pool: Pool, catalogue: Catalogue, switches: Mirrored[Switch]
    ) -> None:
        self._bus = bus
        self._pool = pool
        self._catalogue = catalogue
        self._switches = switches
        self._heard: defaultdict[str, dict[str, tuple[float, Presence]]] = defaultdict(dict)
        """By pool, and in the order in which they last spoke."""

    def listening(self) -> AbstractAsyncContextManager[None]:
        return self._bus.subscribed(subjects.pool_presence("*"), self._hear)

    async def activity(self, caller: Caller) -> Activity:
        tenant = caller.tenant
        await self._catalogue.refresh()
        await self._switches.refresh()
        with reachable():
            load = {agent: tuple(of) for agent, *of in await self._pool.fetch(_OPEN_RUNS, tenant)}
        agents = []
        for name in [spec.name for spec in self._catalogue.usable_by(tenant)]:
            pool = (await self._catalogue.find(tenant, name)).pool
            stopped = switch_stopping(self._switches.items, tenant, name) is not None
            queued, running, waiting, oldest = load.get(name, _IDLE)
            runners = self._hosting(pool, name, says_load=caller.is_operator)
            agents.append(
                AgentActivity(name, pool, runners, queued, running, waiting, oldest, stopped)
            )
        return Activity(agents)

    def _hosting(self, pool: str, agent: str, *, says_load: bool) -> list[LiveRunner]:
        since = time.monotonic() - _SILENCE_SECONDS
        alive = (one for heard_at, one in self._heard[pool].values() if heard_at > since)
        return [
            LiveRunner(
                one.name, version, one.started_at, one.slots, one.busy if says_load else None
            )
            for one in sorted(alive, key=lambda one: (one.name, one.id))
            if (version := one.versions.get(agent)) is not None
        ]

    async def _hear(self, message: Msg) -> None:
        try:
            said = msgspec.json.decode(message.data, type=Presence)
        except (ValueError, RecursionError):
            return
        heard, now = self._heard[message.subject.split(".")[1]], time.monotonic()
        heard.pop(said.id, None)
        while heard and heard[first := next(iter(heard))][0] < now - _SILENCE_SECONDS:
            del heard[first]
        if not said.has_left and len(heard) < _MOST_IN_A_POOL:
            heard[said.id] = now, said
