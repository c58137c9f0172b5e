"""The work queue: one wake for each time that a run is admitted to its pool."""

from datetime import datetime

import msgspec

from tailrace.bus.connection import Bus
from tailrace.bus.seals import Permit
from tailrace.bus.streams import SECOND, declare_consumer, declare_stream
from tailrace.tasks import until_available
from tailrace_schemas import subjects


class Wake(msgspec.Struct, frozen=True, omit_defaults=True):
    tenant: str
    run: str
    ordinal: int
    """The event that made the run runnable. A wake for any other is stale."""
    permit: Permit
    position: int = 0
    events: tuple[msgspec.Raw, ...] = ()
    """A new run's whole journal, up to `position`, which spares the runner a read."""
    restored_at: datetime | None = None


class Eviction(msgspec.Struct, frozen=True):
    """Whoever was woken for the run before this event has lost it. The fence would say so too."""

    run: str
    ordinal: int
    gently: bool = False
    """Nobody has taken it yet. The runner is to finish its step, and then release it."""


async def declare_pool(bus: Bus, pool: str, ack_wait: float) -> None:
    """Make the pool's queue, and the consumer that its runners share, whose lag scales them."""
    stream = subjects.work_stream(pool)
    await declare_stream(bus, stream, [subjects.work(pool)], retention="workqueue")
    await until_available(
        lambda: declare_consumer(
            bus,
            stream,
            pool,
            ack_wait=int(ack_wait * SECOND),
            max_ack_pending=-1,
        )
    )
