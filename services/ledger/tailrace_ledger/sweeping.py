"""Releasing holds whose call never reached the journal, and now never can."""

import asyncio
from datetime import datetime, timedelta
from itertools import batched
from typing import Literal

import asyncpg
import msgspec

from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.records import Forged
from tailrace.errors import Unavailable
from tailrace.postgres import Pool, reachable
from tailrace_schemas.approvals import Approval
from tailrace_schemas.facts import RunReleased, RunResult, held_in

type _Finding = Literal["named", "abandoned", "undecided"]

FIRST_LOOK = timedelta(seconds=5)
LONGEST_PAUSE = timedelta(minutes=1)

_PAGE = 2048
_AT_ONCE = 64

# Each pause is as long as the hold was old at the last look, so the pauses double.
_DUE = """
    SELECT id, tenant, user_id, run, writer, after FROM holds
    WHERE CASE WHEN isfinite(examined_at)
        THEN examined_at + least(greatest(examined_at - held_at, $2), $3) <= $1 END
    LIMIT $4
"""
_NAMELESS = """
    SELECT id, tenant, user_id, run, writer, after FROM holds WHERE tenant = $1 AND user_id = ''
"""
_RELEASE = "SELECT settle($1, $2, '{}')"
# A missing balance means zero, and a deposed runner's hold must leave no erased user's name.
_DROP_EMPTY = """
    DELETE FROM balances USING unnest($1::text[], $2::text[]) AS who (tenant, name)
    WHERE (balances.tenant, scope, balances.name) = (who.tenant, 'user', who.name)
        AND spent = 0 AND held = 0
"""
# A hold that is locked is being settled; waiting for it could deadlock with the rest of its batch.
_MARK = """
    UPDATE holds SET examined_at = CASE WHEN id = ANY ($2) THEN 'infinity' ELSE $3::timestamptz END
    WHERE id IN (SELECT id FROM holds WHERE id = ANY ($1) FOR UPDATE SKIP LOCKED)
"""


async def sweep(pool: Pool, journal: JetStreamJournal, now: datetime) -> None:
    """Examine every hold that is due."""
    with reachable():
        while True:
            due = await pool.fetch(_DUE, now, FIRST_LOOK, LONGEST_PAUSE, _PAGE)
            for start in range(0, len(due), _AT_ONCE):
                await _sweep_these(pool, journal, due[start : start + _AT_ONCE], now)
            if len(due) < _PAGE:
                return


async def sweep_tenant(pool: Pool, journal: JetStreamJournal, tenant: str, now: datetime) -> None:
    """Examine at once the holds that name no user, as those of an erased one do."""
    with reachable():
        for some in batched(await pool.fetch(_NAMELESS, tenant), _AT_ONCE):
            await _sweep_these(pool, journal, list(some), now)


async def _sweep_these(
    pool: Pool, journal: JetStreamJournal, holds: list[asyncpg.Record], now: datetime
) -> None:
    findings = await asyncio.gather(*(_examine(journal, hold) for hold in holds))
    ids: dict[_Finding, list[str]] = {"named": [], "abandoned": [], "undecided": []}
    for hold, finding in zip(holds, findings, strict=True):
        ids[finding].append(hold["id"])
    if ids["abandoned"]:
        tenants = [hold["tenant"] for hold in holds]
        await pool.execute(_RELEASE, tenants, ids["abandoned"])
        await pool.execute(_DROP_EMPTY, tenants, [hold["user_id"] for hold in holds])
    await pool.execute(_MARK, ids["named"] + ids["undecided"], ids["named"], now)


async def _examine(journal: JetStreamJournal, hold: asyncpg.Record) -> _Finding:
    try:
        entries = await journal.read(hold["tenant"], hold["run"], hold["after"])
        if not entries and await journal.last(hold["tenant"], hold["run"]) is None:
            return "abandoned"
    except (Unavailable, Forged, KeyError, msgspec.DecodeError, RecursionError):
        return "undecided"  # The journal is away, or has events that only a newer release reads.
    events = [event for entry in entries for event in entry.events]
    if any((held := held_in(event.data)) and held.id == hold["id"] for event in events):
        return "named"  # The journal will end it with a charge.
    if any(
        event.writer != hold["writer"] or isinstance(event.data, RunReleased | Approval | RunResult)
        for event in events
    ):
        return "abandoned"  # The claim that asked for it is over, and the fence keeps it out.
    return "undecided"
