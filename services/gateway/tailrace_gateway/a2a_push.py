"""The leader's part of A2A push: a task that has halted is handed to the queue of deliveries."""

import asyncio
import logging

import asyncpg
import msgspec

from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import AccessDenied, Unavailable
from tailrace.postgres import Pool, reachable
from tailrace_gateway.approvals import READ, ApprovalFilter
from tailrace_gateway.deliveries import Outgoing, delivery_id
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.restating import load
from tailrace_gateway.schedule_rights import Maker, Makers
from tailrace_gateway.stories import Story
from tailrace_schemas import scopes

log = logging.getLogger("tailrace.gateway")

_PAUSE_SECONDS = 0.5
_BATCH = 200

# The index only says when to look. `now` changes whenever a run in the tree ends or asks anew.
_DUE = f"""
SELECT * FROM (
    SELECT push.*, CASE
        WHEN runs.stage IN ('undelivered', 'done') THEN 'ended'
        WHEN runs.id IS NULL AND push.created_at < now() - interval '1 hour' THEN 'gone'
        WHEN runs.stage = 'asking' THEN runs.due_at::text
        ELSE coalesce(below.asking, '')
    END AS now
    FROM a2a_push AS push LEFT JOIN runs ON runs.id = push.run LEFT JOIN (
        SELECT root, string_agg(id || due_at, ' ' ORDER BY id) AS asking
        FROM runs WHERE stage = 'asking' AND root IS NOT NULL GROUP BY root
    ) AS below ON below.root = push.run
) AS each WHERE now <> seen LIMIT {_BATCH}
"""
_THIS = "WHERE run = $1 AND id = $2 AND url = $3 AND headers = $4"


async def keep_pushing(gateway: Gateway) -> None:
    while True:
        pushed = 0
        try:
            with reachable():
                for row in await gateway.pool.fetch(_DUE):
                    await _see_to(gateway, row)
                    pushed += 1
        except Unavailable as error:
            log.warning("A2A push waits: %s", error)
        if pushed < _BATCH:
            await asyncio.sleep(_PAUSE_SECONDS)


async def erase_push(pool: Pool, tenant: str, user: str | None) -> int:
    theirs = "DELETE FROM a2a_push WHERE tenant = $1 AND ($2::text IS NULL OR user_id = $2)"
    return int((await pool.execute(theirs, tenant, user)).split()[-1])


async def _see_to(gateway: Gateway, row: asyncpg.Record) -> None:
    """It queues first and notes second, so a crash repeats a delivery's id and loses nothing."""
    this = row["run"], row["id"], row["url"], row["headers"]
    try:
        is_over = await _push(gateway, row)
    except Unavailable:
        raise
    except Exception:  # A journal that cannot be read must not hold up the others.
        log.exception("The A2A task %s cannot be pushed", row["run"])
        is_over = True
    if is_over:
        await gateway.pool.execute(f"DELETE FROM a2a_push {_THIS}", *this)
    else:
        await gateway.pool.execute(f"UPDATE a2a_push SET seen = $5 {_THIS}", *this, row["now"])


async def _push(gateway: Gateway, row: asyncpg.Record) -> bool:
    """True if there will be nothing more to say."""
    tenant, run = row["tenant"], row["run"]
    maker = msgspec.msgpack.decode(row["maker"], type=Maker)
    try:
        caller = await Makers(gateway.pool, gateway.identities).acting(
            tenant, row["user_id"], maker
        )
        caller.require("runs:read")
    except AccessDenied:
        return True
    entries = await JetStreamJournal(gateway.bus).read(tenant, run)
    if not entries:
        return True
    story = Story([event for entry in entries for event in entry.events])
    if story.awaits_children and scopes.covers(caller.scopes, READ):
        found = await gateway.approvals.pending(caller, ApprovalFilter(run=run))
        story.asked_below = found.approvals
    if story.result is not None or story.asked:
        await load("tailrace_gateway.a2a_tasks")
        from tailrace_gateway.a2a_tasks import notification_of

        news = story.asked[0].id if story.asked else story.last.time.isoformat()
        await gateway.deliveries.enqueue(
            tenant,
            delivery_id("a2a", run, row["id"], row["url"], news),
            Outgoing(row["url"], notification_of(story), msgspec.msgpack.decode(row["headers"])),
            kind="a2a",
            user=row["user_id"],
            run=run,
            series=run,
        )
    return story.result is not None
