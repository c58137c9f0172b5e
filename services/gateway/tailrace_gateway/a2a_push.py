"""The leader's part of A2A push: a task that has halted is handed to the queue of deliveries."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import asyncpg
import msgspec

from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import AccessDenied, Unavailable
from tailrace.postgres import Connection, Pool, reachable, rows_in
from tailrace_gateway.approvals import READ, ApprovalFilter
from tailrace_gateway.chores import Chore, Chores, Subject
from tailrace_gateway.deliveries import Outgoing, delivery_id
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.restating import load
from tailrace_gateway.schedule_rights import Maker, Makers
from tailrace_gateway.stories import Story
from tailrace_schemas import scopes

log = logging.getLogger("tailrace.gateway")

_CHANNEL = "tailrace_a2a_push"
_THIS = "run = $1 AND id = $2 AND url = $3 AND headers = $4"


@asynccontextmanager
async def pushing(gateway: Gateway, db: Connection) -> AsyncIterator[None]:
    """One term as leader. The index only says when to look, and the journal what to tell."""

    def looking(tenant: str, run: str) -> tuple[Subject, Chore]:
        return (tenant, run), partial(_look_at, gateway, tenant, run)

    chores = Chores()
    async with chores.announced(db, _CHANNEL, looking):
        watched = await gateway.pool.fetch("SELECT DISTINCT tenant, run FROM a2a_push")
        chores.inherit([looking(*row) for row in watched])
        yield


async def erase_push(pool: Pool, tenant: str, user: str | None) -> int:
    theirs = "DELETE FROM a2a_push WHERE tenant = $1 AND ($2::text IS NULL OR user_id = $2)"
    return rows_in(await pool.execute(theirs, tenant, user))


async def _look_at(gateway: Gateway, tenant: str, run: str) -> None:
    """It queues first and deletes second, so a crash repeats a delivery's id and loses nothing."""
    wanted = "SELECT * FROM a2a_push WHERE tenant = $1 AND run = $2"
    with reachable():
        rows = await gateway.pool.fetch(wanted, tenant, run)
    for row in rows:
        try:
            with reachable():
                is_over = await _push(gateway, row)
        except Unavailable:
            raise
        except Exception:  # Its journal cannot be read, and never will be.
            log.exception("The A2A task %s cannot be pushed", run)
            is_over = True
        if is_over:
            this = run, row["id"], row["url"], row["headers"]
            with reachable():
                await gateway.pool.execute(f"DELETE FROM a2a_push WHERE {_THIS}", *this)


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
    # The task as it is now, so a question that was answered at once may never be pushed.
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
