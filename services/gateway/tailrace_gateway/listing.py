"""Listing a tenant's runs, a page at a time."""

from datetime import UTC, datetime
from typing import Annotated, Any

import asyncpg
from msgspec import Meta, Struct

from tailrace.errors import RequestError
from tailrace.postgres import Pool, reachable
from tailrace_schemas import facts
from tailrace_schemas.api import RunList, RunSummary
from tailrace_schemas.money import to_usd
from tailrace_schemas.task import Label

Limit = Annotated[int, Meta(ge=1, le=1000)]
After = Annotated[Label | None, Meta(description="`next` of the page before.")]
RunPrefix = Annotated[str, Meta(pattern="^run_[0-9a-f]{1,32}$")]

_CURSOR_TIME = "%Y%m%dT%H%M%S.%fZ"


class RunFilter(Struct, forbid_unknown_fields=True):
    id: Annotated[RunPrefix | None, Meta(description="A run's id, or how it begins.")] = None
    status: facts.Status | None = None
    agent: Label | None = None
    user: Label | None = None
    parent: Annotated[Label | None, Meta(description="Only this run's children.")] = None
    children: Annotated[bool, Meta(description="List child runs too.")] = False
    limit: Limit = 50
    after: After = None


class Conditions:
    """A WHERE clause and its values. It starts with each column that is given a value."""

    def __init__(self, **equal: str | None) -> None:
        self.clauses: list[str] = []
        self.values: list[object] = []
        for column, value in equal.items():
            if value is not None:
                self.require(f"{column} = {{}}", value)

    def require(self, clause: str, *values: object) -> None:
        places = (f"${len(self.values) + n + 1}" for n in range(len(values)))
        self.clauses.append(clause.format(*places))
        self.values += values


async def fetch_as_planned_for(
    pool: Pool, query: str, values: list[object]
) -> list[asyncpg.Record]:
    """A plan that suits a common agent or status would read the whole table for a rare one."""
    with reachable():
        async with pool.acquire() as db, db.transaction(readonly=True):
            await db.execute("SET LOCAL plan_cache_mode = force_custom_plan")
            return await db.fetch(query, *values)


async def page_of(
    pool: Pool,
    columns: str,
    where: Conditions,
    limit: int,
    after: str | None,
    *,
    newest_first: bool = True,
) -> tuple[list[asyncpg.Record], str | None]:
    """Rows of `runs`, and where the next page starts. `columns` has `id` and `accepted_at`."""
    beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
    if after is not None:
        where.require(f"(accepted_at, id) {beyond} ({{}}, {{}})", *_page_start(after))
    rows = await fetch_as_planned_for(
        pool,
        f"SELECT {columns} FROM runs WHERE {' AND '.join(where.clauses)}"
        f" ORDER BY accepted_at {order}, id {order} LIMIT {limit + 1}",
        where.values,
    )
    if len(rows) <= limit:
        return rows, None
    last = rows[limit - 1]
    return rows[:limit], f"{last['accepted_at']:{_CURSOR_TIME}}_{last['id']}"


async def list_runs(pool: Pool, tenant: str, wanted: RunFilter) -> RunList:
    where = Conditions(
        tenant=tenant,
        status=wanted.status,
        agent=wanted.agent,
        user_id=wanted.user,
        parent=wanted.parent,
    )
    if wanted.id is not None:
        where.require("id >= {} AND id < {}", wanted.id, f"{wanted.id}g")
    # A child that needs a person is never hidden from one who looks for such runs.
    if not (wanted.children or wanted.parent or wanted.id or wanted.status == "outcome_unknown"):
        where.require("parent IS NULL")
    columns = (
        "id, task_id, agent, agent_version, nullif(user_id, ''), status, accepted_at,"
        " finished_at, cost, error_code, parent, session"
    )
    rows, more = await page_of(pool, columns, where, wanted.limit, wanted.after)
    return RunList([_summary(*row) for row in rows], more)


def _summary(*columns: Any) -> RunSummary:
    *head, cost, error_code, parent, session = columns
    usd = None if cost is None else to_usd(cost)
    return RunSummary(*head, usd, error_code, parent, session)  # type: ignore[call-arg]


def _page_start(cursor: str) -> tuple[datetime, str]:
    time, _, run = cursor.partition("_")
    try:
        return datetime.strptime(time, _CURSOR_TIME).replace(tzinfo=UTC), run
    except ValueError:
        raise RequestError("`after` is not the `next` of an earlier page.") from None
