"""Following the journal, and turning each of its charges into an entry exactly once."""

import asyncio
from contextlib import suppress
from typing import NoReturn

from nats.aio.msg import Msg

from tailrace.bus import Bus
from tailrace.bus.cursors import has_read
from tailrace.bus.feed import JournalFeed, journal_ends
from tailrace.errors import Unavailable
from tailrace.postgres import LEASE_SECONDS, Connection, Pool, load_cursors, reachable
from tailrace.tasks import backoff, until_beat
from tailrace_ledger.charges import entries_in
from tailrace_ledger.lateness import without_late
from tailrace_ledger.metrics import count_settled
from tailrace_ledger.shares import name_parents
from tailrace_schemas import subjects

CATCH_UP_SECONDS = 10.0

_LINGER_SECONDS = 0.05
_FULL_BATCH = 512
_VACUUM_EVERY = 20_000
_HURRY = subjects.call("ledger", "hurry")

# One statement, so that no tenant's lock is held while this process takes its turn.
_SETTLE = """
    WITH moved AS (
        INSERT INTO cursors SELECT * FROM unnest($4::int[], $5::bigint[])
        ON CONFLICT (partition) DO UPDATE SET position = excluded.position
    )
    SELECT settle($1, $2, $3)
"""


async def hurry(bus: Bus) -> None:
    """Tell the leader, whichever replica it is, that someone waits for settlement."""
    await bus.publish(_HURRY)


async def catch_up(bus: Bus, pool: Pool) -> None:
    """Return once every charge that is now in the journal has its entry."""
    ends = await journal_ends(bus)
    deadline = asyncio.get_running_loop().time() + CATCH_UP_SECONDS
    attempt = 0
    while True:
        with reachable():
            cursors = await load_cursors(pool)
        if await has_read(bus, cursors, ends):
            return
        if asyncio.get_running_loop().time() > deadline:
            raise Unavailable("The ledger is still catching up with the journal.")
        await hurry(bus)
        attempt += 1
        await asyncio.sleep(backoff(attempt, first=0.005, cap=0.2))


async def durable_cursors(pool: Pool) -> dict[int, int]:
    """How far the journal is settled for good, so that what lies before may be deleted."""
    with reachable():
        # Locking a row writes to Postgres's log, so this commit flushes the leader's before it.
        rows = await pool.fetch("SELECT * FROM cursors ORDER BY partition FOR SHARE")
    return {row["partition"]: row["position"] for row in rows}


class Settler:
    def __init__(self, bus: Bus, db: Connection) -> None:
        """`db` is the leader's own connection."""
        self._bus = bus
        self._db = db
        self._awaited = asyncio.Event()
        self._since_vacuum = 0

    async def run(self) -> NoReturn:
        # A settlement lost in a crash takes its cursors with it, and is made again; a reservation
        # that relied on it has flushed it. So the tenants' locks need not wait for the disk.
        await self._db.execute("SET synchronous_commit = off")
        feed = JournalFeed(self._bus, await load_cursors(self._db))
        async with self._bus.subscribed(_HURRY, self._hurry), feed.following():
            while True:
                await self._settle_next(feed)

    async def _hurry(self, _: Msg) -> None:
        self._awaited.set()

    async def _settle_next(self, feed: JournalFeed) -> None:
        batch = await feed.take(until_beat(LEASE_SECONDS // 3))
        if not batch:
            await self._db.execute("SELECT")  # Keeps the lease.
            return
        if len(batch) < _FULL_BATCH:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    await self._awaited.wait()
            batch += await feed.take(0)
        self._awaited.clear()

        await name_parents(self._db, batch)
        entries = await without_late(self._bus, self._db, list(entries_in(batch)))
        await self._db.execute(
            _SETTLE,
            list({entry[1] for entry in entries}),
            [entry[0] for entry in entries],
            entries,
            list(feed.cursors),
            list(feed.cursors.values()),
        )
        count_settled(entries)
        self._since_vacuum += len(entries)
        if self._since_vacuum >= _VACUUM_EVERY:
            # Autovacuum comes once a minute at best, by when nearly every row here is dead.
            self._since_vacuum = 0
            await self._db.execute("VACUUM (SKIP_LOCKED) holds")
