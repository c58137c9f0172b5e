"""Issuing a run's permits, each from its row in the index, until the run has ended."""

import time

import msgspec

from tailrace.bus import Bus, seals
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.seals import Bounds, Permit
from tailrace.errors import Unavailable
from tailrace.postgres import Pool, reachable
from tailrace_gateway.index import Change

_RUN = "SELECT id, tenant, pool, bounds, finished_at FROM runs WHERE id = $1"
_decode_bounds = msgspec.json.Decoder(Bounds).decode


def permit_for(bus: Bus, run: Change) -> Permit:
    assert run.bounds is not None
    since = run.accepted_at.timestamp() if run.accepted_at else time.time()
    until = 0 if run.finished_at else since + seals.PERMIT_SECONDS
    return bus.sealer.permit(run.tenant, run.id, _decode_bounds(run.bounds), until)


async def renewed(bus: Bus, db: Pool, pool: str, old: Permit) -> Permit | None:
    """None if the run is over. The old one may have lapsed, as a wake can wait for any time."""
    if not bus.sealer.has_issued(old):
        return None
    with reachable():
        row = await db.fetchrow(_RUN, old.run)
    if row is None or row["pool"] is None:
        if await JetStreamJournal(bus).last(old.tenant, old.run):
            raise Unavailable(f"The index has yet to reach {old.run}.")
        return None
    fresh = permit_for(bus, Change(**row))
    # Once a run has been removed, another task can have its id.
    is_the_same_run = row["pool"] == pool and fresh.bounds == old.bounds
    return fresh if is_the_same_run and fresh.until else None
