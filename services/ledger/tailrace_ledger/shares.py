"""Forgetting shares, the budgets of a parent's children, once that parent has ended."""

import asyncio
from collections.abc import Iterable
from datetime import datetime, timedelta

import msgspec

from tailrace.bus.feed import Appended
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.records import Forged
from tailrace.errors import Unavailable
from tailrace.postgres import Connection, Pool, reachable
from tailrace_schemas.events import CHILDREN_REQUESTED
from tailrace_schemas.facts import RunResult
from tailrace_schemas.spending import Share

FIRST_LOOK = timedelta(minutes=1)
LONGEST_PAUSE = timedelta(hours=1)

_AT_ONCE = 64

_NAME_PARENT = """
    INSERT INTO shares (tenant, id, parent, made_at, examined_at) VALUES ($1, $2, $3, $4, $4)
    ON CONFLICT (tenant, id) DO UPDATE SET parent = excluded.parent
"""
# The pauses double, as for holds. Taking a share is what marks it as examined.
_TAKE_DUE = """
    UPDATE shares SET examined_at = $1 WHERE (tenant, id) IN (
        SELECT tenant, id FROM shares
        WHERE examined_at + least(greatest(examined_at - made_at, $2), $3) <= $1
        LIMIT $4 FOR UPDATE SKIP LOCKED
    ) RETURNING tenant, id, parent
"""
# A share with no parent is one that the journal has yet to name, or that a deposed claim revived.
_FORGET = """
    DELETE FROM shares
    WHERE tenant = $1 AND id = $2 AND held = 0 AND (parent = $3 OR parent IS NULL AND spent = 0)
"""


class _Sharing(msgspec.Struct):
    share: Share


_decode = msgspec.json.Decoder(_Sharing).decode


async def name_parents(db: Connection, batch: Iterable[Appended]) -> None:
    for appended in batch:
        for event in appended.events:
            if event.type != CHILDREN_REQUESTED:
                continue
            try:
                share = _decode(event.data).share
            except (ValueError, RecursionError):
                continue  # A runner wrote it, and it must not stop every tenant's settlement.
            # A copied past names its origin's shares, and a hostile runner could name any.
            is_own = share.id.startswith(f"{event.run}.")
            if is_own and len(share.id) <= 256 and "\0" not in share.id:
                await db.execute(_NAME_PARENT, event.tenant, share.id, event.run, event.time)


async def forget_shares(pool: Pool, journal: JetStreamJournal, now: datetime) -> None:
    async def examine(tenant: str, share: str, parent: str | None) -> None:
        try:
            last = await journal.last(tenant, parent) if parent else None
        except (Unavailable, Forged, KeyError, msgspec.DecodeError, RecursionError):
            return  # It is looked at again.
        if last is None or isinstance(last.events[-1].data, RunResult):
            await pool.execute(_FORGET, tenant, share, parent)

    with reachable():
        while due := await pool.fetch(_TAKE_DUE, now, FIRST_LOOK, LONGEST_PAUSE, _AT_ONCE):
            await asyncio.gather(*(examine(*row) for row in due))
