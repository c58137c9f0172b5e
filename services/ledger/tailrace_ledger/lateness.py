"""Refusing charges that a runner appends, with no hold, to a run that has ended or been removed."""

import asyncio
import logging
from functools import partial
from typing import cast

from tailrace.bus import Bus
from tailrace.bus.extent import extent_of
from tailrace.postgres import LEASE_SECONDS, Connection
from tailrace.tasks import until_available
from tailrace_ledger.charges import EntryRow

log = logging.getLogger("tailrace.ledger")

type _Run = tuple[str, str]
"""With its tenant."""

_RUN, _POSITION = 5, 15


async def without_late(bus: Bus, db: Connection, entries: list[EntryRow]) -> list[EntryRow]:
    """A charge for an open hold counts wherever it is, since its call was allowed.

    So does any other within its run: a restore of Postgres loses holds. Only those are looked for
    in the journal, and in the ordinary course there are none.
    """
    if not entries:
        return entries
    query = "SELECT array_agg(id) FROM holds WHERE id = ANY ($1)"
    held = set(await db.fetchval(query, [entry[0] for entry in entries]) or ())
    unheld = {_run_of(entry): _position_of(entry) for entry in entries if entry[0] not in held}
    if not unheld:
        return entries
    reading = asyncio.create_task(_ends_of(bus, unheld))
    try:
        while not (await asyncio.wait([reading], timeout=LEASE_SECONDS / 3))[0]:
            await db.execute("SELECT")  # Keeps the lease, or a long run would be read for ever.
    finally:
        reading.cancel()
    ends = reading.result()
    return [e for e in entries if e[0] in held or _position_of(e) <= ends[_run_of(e)]]


async def _ends_of(bus: Bus, unheld: dict[_Run, int]) -> dict[_Run, int]:
    ends: dict[_Run, int] = {}
    for run, latest in unheld.items():
        ends[run] = await until_available(partial(extent_of, bus, *run, latest))
        if ends[run] < latest:
            log.warning("Ignoring what was charged to %s, with no hold, after its end.", run[1])
    return ends


def _run_of(entry: EntryRow) -> _Run:
    return entry[1], cast(str, entry[_RUN])


def _position_of(entry: EntryRow) -> int:
    return cast(int, entry[_POSITION])
