"""Listing a tenant's sessions, and what was said in one."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Annotated

from msgspec import Meta, Struct

from tailrace.errors import NotFound
from tailrace.ports import Entry, Journal
from tailrace.postgres import Pool
from tailrace_gateway.listing import After, Conditions, Limit, page_of
from tailrace_schemas.api import MessageList, SessionList, SessionMessage, SessionSummary
from tailrace_schemas.facts import RunAccepted, RunResult
from tailrace_schemas.task import Label, is_label

_JOURNALS_AT_ONCE = 10

_IS_LATEST = """session IS NOT NULL AND NOT EXISTS (
    SELECT FROM runs later
    WHERE (later.tenant, later.user_id, later.session) = (runs.tenant, runs.user_id, runs.session)
        AND (later.accepted_at, later.id) > (runs.accepted_at, runs.id)
)"""


class SessionFilter(Struct, forbid_unknown_fields=True):
    user: Label | None = None
    limit: Limit = 50
    after: After = None


class MessageFilter(Struct, forbid_unknown_fields=True):
    user: Annotated[Label | None, Meta(description="Whose session, if its tasks named one.")] = None
    limit: Annotated[int, Meta(ge=1, le=100, description="Runs, of two messages each.")] = 50
    after: After = None


async def list_sessions(pool: Pool, tenant: str, wanted: SessionFilter) -> SessionList:
    where = Conditions(tenant=tenant, user_id=wanted.user)
    where.require(_IS_LATEST)
    columns = "session, nullif(user_id, ''), agent, id, status, accepted_at"
    rows, more = await page_of(pool, columns, where, wanted.limit, wanted.after)
    return SessionList([SessionSummary(*row) for row in rows], more)


async def list_messages(
    pool: Pool, journal: Journal, tenant: str, session: str, wanted: MessageFilter
) -> MessageList:
    missing = NotFound(
        f"There is no session {session[:64]!r} "
        + (f"of user {wanted.user!r}." if wanted.user else "without a user. Name its user.")
    )
    if not is_label(session):
        raise missing
    where = Conditions(tenant=tenant, user_id=wanted.user or "", session=session)
    rows, more = await page_of(
        pool, "id, accepted_at", where, wanted.limit, wanted.after, newest_first=False
    )
    if not rows and wanted.after is None:
        raise missing

    async def said_in(run: str) -> list[SessionMessage]:
        return list(_messages(await journal.read(tenant, run)))

    messages: list[SessionMessage] = []
    for some in batched(rows, _JOURNALS_AT_ONCE):
        for said in await asyncio.gather(*(said_in(row["id"]) for row in some)):
            messages += said
    return MessageList(messages, more)


def _messages(entries: Sequence[Entry]) -> Iterator[SessionMessage]:
    for event in (event for entry in entries for event in entry.events):
        match event.data:
            case RunAccepted(origin=None, input=given):
                yield SessionMessage("user", given, event.run, event.time)
            case RunResult(output=output, error=error):
                yield SessionMessage("assistant", output, event.run, event.time, error)
