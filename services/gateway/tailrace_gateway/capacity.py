"""Whether there is room for one more task. Refusing new work is what keeps accepted work safe."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial

from tailrace.bus import Bus
from tailrace.bus.connection import INLINE_BYTES
from tailrace.config import TenantConfig
from tailrace.errors import RateLimited, Unavailable
from tailrace.postgres import Pool, reachable
from tailrace.tasks import Spawned
from tailrace_gateway.index import count_queued
from tailrace_gateway.roster import Roster
from tailrace_gateway.tenants import Consumers
from tailrace_schemas import subjects

WATERMARK = 0.8
"""New tasks are refused above this share of a store; the rest is left to the live runs."""

_FRESH_SECONDS = 1.0
_REST_PER_MEASURING = 4
_MOST_UNMEASURED = 16
"""So many of a quiet tenant's tasks may share a measurement, if they could fill only 1% of its
limit. Otherwise each would pay for its own, since they come more than a second apart."""
_PERIODS = {"second": 1, "minute": 60, "hour": 3600}

# A generic cell rate algorithm, in Postgres so that the limit holds across replicas.
_TAKE_ALLOWANCE = """
INSERT INTO rates VALUES ($1, now() + make_interval(secs => $2))
ON CONFLICT (tenant) DO UPDATE
SET whole_at = greatest(rates.whole_at, now()) + make_interval(secs => $2)
WHERE rates.whole_at + make_interval(secs => $2) <= now() + make_interval(secs => $3)
RETURNING true
"""


class OverRate(RateLimited):
    """`retry_after` is the time in which the rate allows one task."""


class _Gauge:
    """A level that is measured beside the tasks. Only a task that it would refuse waits for it."""

    def __init__(
        self, measure: Callable[[], Awaitable[int]], spawned: Spawned, per_task: float = math.inf
    ) -> None:
        """`per_task` is the most that one task adds."""
        self._per_task = per_task
        self._asked = 0
        self._measure = measure
        self._spawned = spawned
        self._measured: int | None = None
        self._added = 0
        self._measuring: asyncio.Task[None] | None = None
        self._stale_at = self._rested_at = -math.inf

    async def reaches(self, limit: float) -> bool:
        in_doubt = self._measured is None or self._measured + self._added >= limit
        due = self._rested_at if in_doubt else self._stale_at
        self._asked += 1
        can_wait = not in_doubt and self._asked < min(
            _MOST_UNMEASURED, limit / 100 / self._per_task
        )
        if self._measuring is None and not can_wait and time.monotonic() >= due:
            self._asked = 0
            self._measuring = self._spawned.start(self._refresh())
        if in_doubt and self._measuring is not None:
            await asyncio.wait([self._measuring])
        return (self._measured or 0) + self._added >= limit

    def add(self, amount: int) -> None:
        self._added += amount

    async def _refresh(self) -> None:
        counted, began = self._added, time.monotonic()
        try:
            with suppress(Unavailable):  # The last level is the best guess there is.
                self._measured = await self._measure()
                self._added -= counted
        finally:
            now = time.monotonic()
            self._measured, self._measuring = self._measured or 0, None
            self._stale_at = now + _FRESH_SECONDS
            # A flood of refused tasks must not keep a store busy with counting.
            self._rested_at = now + min((now - began) * _REST_PER_MEASURING, _FRESH_SECONDS)


class Capacity:
    def __init__(self, bus: Bus, tenants: Roster, pool: Pool, spawned: Spawned) -> None:
        self._bus = bus
        self._pool = pool
        self._tenants = tenants
        self._storage = storage = bus.settings.storage
        self._journals = [
            _Gauge(partial(self._bytes_in, subjects.journal_stream(partition)), spawned)
            for partition in range(storage.partitions)
        ]
        self._payloads = _Gauge(partial(self._bytes_in, f"OBJ_{subjects.PAYLOADS_BUCKET}"), spawned)
        result = bus.settings.guards.max_output_bytes
        self._results = cache(lambda t: _Gauge(partial(Consumers(bus).trim, t), spawned, result))
        self._queues = cache(lambda t: _Gauge(partial(self._queue_of, t), spawned, 1))

    def is_metered(self, tenant: str) -> bool:
        return self._config_of(tenant).rate is not None

    async def make_room(self, tenant: str, run: str, size: int) -> None:
        """Count the task in, or raise Unavailable with the cause."""
        await self.require_storage(tenant, run, size)
        most = self._config_of(tenant).max_queued
        if await self._queues(tenant).reaches(most):
            raise RateLimited(f"{most} tasks are queued, the tenant's max_queued.")
        await self._take_allowance(tenant)
        self._queues(tenant).add(1)
        self._store_of(run, size).add(size)

    async def require_storage(self, tenant: str, run: str, size: int = 0) -> None:
        storage = self._storage
        for gauge, limit, key in (
            (self._journal_of(run), storage.journal_bytes // storage.partitions, "journal_bytes"),
            (self._payloads, storage.payload_bytes, "payload_bytes"),
        ):
            needed = size if gauge is self._store_of(run, size) else 0
            if await gauge.reaches(limit * WATERMARK - needed):
                fix = f"Raise storage.{key}, or lower storage.retention_days."
                raise _later(Unavailable(f"The journal is too full for new tasks. {fix}"))
        if await self._results(tenant).reaches(storage.results_bytes * WATERMARK):
            message = "Too many results are unread. Let each consumer catch up, or remove it."
            raise _later(RateLimited(message))

    async def _take_allowance(self, tenant: str) -> None:
        rate = self._config_of(tenant).rate
        if rate is None:
            return
        period = _PERIODS[rate.per]
        # Rounded down to what Postgres keeps, or the last task of a burst would not fit.
        turn = period * 10**6 // rate.tasks / 10**6
        with reachable():
            taken = await self._pool.fetchval(_TAKE_ALLOWANCE, tenant, turn, period)
        if not taken:
            raise _later(OverRate(f"The tenant's rate is {rate.tasks} tasks per {rate.per}."), turn)

    def _config_of(self, tenant: str) -> TenantConfig:
        if (config := self._tenants.get(tenant)) is None:
            raise Unavailable(f"The tenant {tenant} is disabled.")
        return config

    def _store_of(self, run: str, size: int) -> _Gauge:
        return self._payloads if size > INLINE_BYTES else self._journal_of(run)

    def _journal_of(self, run: str) -> _Gauge:
        return self._journals[subjects.partition_of(run, self._storage.partitions)]

    async def _bytes_in(self, stream: str) -> int:
        return int((await self._bus.stream_state(stream))["bytes"])

    async def _queue_of(self, tenant: str) -> int:
        with reachable():
            return await count_queued(self._pool, tenant)


def _later(refusal: Unavailable, seconds: float = 5) -> Unavailable:
    refusal.retry_after = seconds
    return refusal
