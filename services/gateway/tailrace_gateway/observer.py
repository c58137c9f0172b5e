"""Metrics and spans of runs. Only the leader has them, so replicas can be summed."""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import TYPE_CHECKING

from msgspec import Raw

from tailrace import telemetry
from tailrace.bus import Bus
from tailrace.bus.feed import Appended
from tailrace.postgres import Pool, reachable
from tailrace.tasks import background
from tailrace.telemetry.metrics import Counter, Gauge, Histogram, Labels
from tailrace_schemas import facts
from tailrace_schemas.events import Event

if TYPE_CHECKING:
    from tailrace_gateway.narrator import Narrator

TASKS = Counter("tailrace_tasks", "Runs that were begun.", "tenant", "agent")
RUNS = Counter("tailrace_runs", "Runs that ended.", "tenant", "agent", "status", "code")
RELEASES = Counter("tailrace_run_releases", "Runs that runners gave up.", "agent", "reason")
DURATION = Histogram("tailrace_run_seconds", "From acceptance to the result.", "agent")
QUEUED = Histogram("tailrace_queue_seconds", "From acceptance to the first claim.", "agent")
OPEN = Gauge("tailrace_open_runs", "Runs that have not ended.", "tenant", "pool", "status")
DEPTH = Gauge("tailrace_queue_depth", "Runs that could start.", "pool", "waiting_for")

_REMEMBERED = 100_000
_OPEN = """
    SELECT tenant, coalesce(pool, ''), coalesce(status, ''), count(*) FROM runs
    WHERE stage <> 'done' AND stage <> 'undelivered' GROUP BY 1, 2, 3
"""
_DEPTH = """
    SELECT coalesce(pool, ''), CASE stage WHEN 'ready' THEN 'share' ELSE 'runner' END, count(*)
    FROM runs
    WHERE stage <> 'done' AND (stage = 'ready' OR stage = 'admitted' AND status <> 'running')
    GROUP BY 1, 2
"""


class Observer:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._pool = pool
        self._accepted_at: OrderedDict[str, datetime] = OrderedDict()
        self._narrator: Narrator | None = None
        if telemetry.tracing is not None:
            from tailrace_gateway import narrator

            self._narrator = narrator.Narrator(bus, telemetry.tracing)

    @asynccontextmanager
    async def observing(self) -> AsyncIterator[None]:
        with OPEN.read_by(lambda: self._count(_OPEN)), DEPTH.read_by(lambda: self._count(_DEPTH)):
            async with background(*([self._narrator.keep_up()] if self._narrator else [])):
                yield

    def narrate(self, batch: list[Appended]) -> None:
        if self._narrator is not None:
            for appended in batch:
                for event in appended.events:
                    self._narrator.hear(event)

    def count(self, event: Event[Raw], fact: facts.Fact) -> None:
        if isinstance(fact, facts.RunAccepted):
            TASKS.add((event.tenant, event.agent))
            self._accepted_at[event.run] = event.time
            if len(self._accepted_at) > _REMEMBERED:
                self._accepted_at.popitem(last=False)
        elif isinstance(fact, facts.RunClaimed):
            if event.claim == 1 and (began := self._accepted_at.get(event.run)):
                QUEUED.observe((event.agent,), (event.time - began).total_seconds())
        elif isinstance(fact, facts.RunResult):
            RUNS.add(
                (event.tenant, event.agent, fact.status, fact.error.code if fact.error else "")
            )
            if began := self._accepted_at.pop(event.run, None):
                DURATION.observe((event.agent,), (event.time - began).total_seconds())
        elif isinstance(fact, facts.RunReleased):
            RELEASES.add((event.agent, fact.reason))

    async def _count(self, query: str) -> dict[Labels, float]:
        with reachable():
            return {tuple(labels): count for *labels, count in await self._pool.fetch(query)}
