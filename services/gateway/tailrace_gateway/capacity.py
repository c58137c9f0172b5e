"""Whether there is room for one more task. Refusing new work is what keeps accepted work safe."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from tailrace.bus import Bus
from tailrace.config import Rate
from tailrace.errors import RateLimited, Unavailable
from tailrace.postgres import Pool, reachable
from tailrace.tasks import Spawned
from tailrace_gateway.index import count_queued
from tailrace_gateway.tenants import Consumers
from tailrace_schemas import subjects

WATERMARK = 0.8
"""New tasks are refused above this share of a store; the rest is left to the live runs."""

_TRIM_ABOVE = 0.5
_FRESH_SECONDS = 1.0
_PERIODS = {"second": 1, "minute": 60, "hour": 3600}

# A generic cell rate algorithm, in Postgres so that the limit holds across replicas.
_TAKE_ALLOWANCE = """
INSERT INTO rates VALUES ($1, now() + make_interval(secs => $2))
ON CONFLICT (tenant) DO UPDATE
SET whole_at = greatest(rates.whole_at, now()) + make_interval(secs => $2)
WHERE rates.whole_at + make_interval(secs => $2) <= now() + make_interval(secs => $3)
RETURNING true
"""


class _Gauge:
    """A level that is measured at most once a second, beside the tasks and never in their way."""

    def __init__(self, measure: Callable[[], Awaitable[int]], spawned: Spawned) -> None:
        self._measure = measure
        self._spawned = spawned
        self._measured = 0
        self._added = 0
        self._stale_at = 0.0
        self._first: asyncio.Task[None] | None = None

    async def level(self) -> int:
        if asyncio.get_running_loop().time() >= self._stale_at:
            self._stale_at = float("inf")
            measuring = self._spawned.start(self._refresh())
            self._first = self._first or measuring
        if self._first is not None and not self._first.done():
            await asyncio.wait([self._first])
        return self._measured + self._added

    def add(self, amount: int) -> None:
        self._added += amount

    async def _refresh(self) -> None:
        counted = self._added
        try:
            with suppress(Unavailable):  # The last level is the best guess there is.
                self._measured = await self._measure()
                self._added -= counted
        finally:
            self._stale_at = asyncio.get_running_loop().time() + _FRESH_SECONDS


class Capacity:
    def __init__(self, bus: Bus, pool: Pool, spawned: Spawned) -> None:
        self._bus = bus
        self._pool = pool
        self._tenants = bus.settings.tenants
        self._storage = storage = bus.settings.storage
        self._journals = [
            _Gauge(partial(self._bytes_in, subjects.journal_stream(partition)), spawned)
            for partition in range(storage.partitions)
        ]
        self._payloads = _Gauge(partial(self._bytes_in, f"OBJ_{subjects.PAYLOADS_BUCKET}"), spawned)
        self._results = {t: _Gauge(partial(self._results_of, t), spawned) for t in self._tenants}
        self._queues = {t: _Gauge(partial(self._queue_of, t), spawned) for t in self._tenants}

    async def make_room(self, tenant: str, run: str, size: int) -> None:
        """Count the task in, or raise Unavailable with the cause."""
        storage, config = self._storage, self._tenants[tenant]
        journal = self._journals[subjects.partition_of(run, storage.partitions)]
        for gauge, limit, key in (
            (journal, storage.journal_bytes // storage.partitions, "journal_bytes"),
            (self._payloads, storage.payload_bytes, "payload_bytes"),
        ):
            if await gauge.level() > limit * WATERMARK:
                raise _later(
                    Unavailable(
                        f"The journal is too full for new tasks. Raise storage.{key}, "
                        "or lower storage.retention_days."
                    )
                )
        if await self._results[tenant].level() > storage.results_bytes * WATERMARK:
            message = "Too many results are unread. Let each consumer catch up, or remove it."
            raise _later(RateLimited(message))
        if await self._queues[tenant].level() >= config.max_queued:
            raise RateLimited(f"{config.max_queued} tasks are queued, the tenant's max_queued.")
        if config.rate is not None:
            await self._take_allowance(tenant, config.rate)
        journal.add(size)
        self._queues[tenant].add(1)

    async def _take_allowance(self, tenant: str, rate: Rate) -> None:
        period = _PERIODS[rate.per]
        with reachable():
            taken = await self._pool.fetchval(_TAKE_ALLOWANCE, tenant, period / rate.tasks, period)
        if not taken:
            refusal = RateLimited(f"The tenant's rate is {rate.tasks} tasks a {rate.per}.")
            raise _later(refusal, max(period / rate.tasks, 0.1))

    async def _bytes_in(self, stream: str) -> int:
        return int((await self._bus.stream_state(stream))["bytes"])

    async def _results_of(self, tenant: str) -> int:
        stream = subjects.results_stream(tenant)
        state = await self._bus.stream_state(stream)
        if state["bytes"] <= self._storage.results_bytes * _TRIM_ABOVE:
            return int(state["bytes"])
        await Consumers(self._bus).drop_consumed(tenant, state["last_seq"])
        return await self._bytes_in(stream)

    async def _queue_of(self, tenant: str) -> int:
        with reachable():
            return await count_queued(self._pool, tenant)


def _later(refusal: Unavailable, seconds: float = 5) -> Unavailable:
    refusal.retry_after = seconds
    return refusal
