"""Listing a tenant's runs, a page at a time."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, get_args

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
RUN_PREFIX = "^run_[0-9a-f]{4,32}$"
"""Fewer digits would match much of the table."""
RunPrefix = Annotated[str, Meta(pattern=RUN_PREFIX)]

_CURSOR_TIME = "%Y%m%dT%H%M%S.%fZ"


class RunFilter(Struct, forbid_unknown_fields=True):
    id: Annotated[RunPrefix | None, Meta(description="A run's id, or its first digits.")] = None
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

    def require_key(self, tenant: str, agent: str | None, user: str | None = None) -> None:
        """As the lists' indexes spell it, so that the one made for these filters is used."""
        given = {"tenant": tenant, "agent": agent, "user_id": user}
        key = {column: value for column, value in given.items() if value is not None}
        if len(key) == 1:
            self.require("tenant = {}", tenant)
        else:
            self.require(f"ARRAY[{', '.join(key)}] = {{}}", list(key.values()))
        if user is not None:
            self.require("user_id <> ''")


def shelves_of(status: facts.Status | None, *, children: bool) -> list[str]:
    """The parts of an index of runs that a list draws on. Each is in order of time."""
    return [
        f"status = '{each}' AND num_nonnulls(parent) = {parents}"
        for each in get_args(facts.Status.__value__)
        for parents in range(1 + children)
        if status in (None, each)
    ]


async def first_rows(
    pool: Pool, select: str, where: Conditions, shelves: Sequence[str], order: str, limit: int
) -> list[asyncpg.Record]:
    """Postgres merges the shelves as it reads them, so it takes one row more from each at most,
    however rare or unevenly spread the values are."""
    chosen, first = " AND ".join(where.clauses), f"ORDER BY {order} LIMIT {limit}"
    merged = " UNION ALL ".join(f"({select} WHERE {chosen} AND {s} {first})" for s in shelves)
    with reachable():
        async with pool.acquire() as db, db.transaction(readonly=True):
            # A plan that suits a common value, or a guess that a value is rare, can read it all.
            await db.execute(
                "SET LOCAL plan_cache_mode = force_custom_plan;"
                "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off"
            )
            return await db.fetch(f"SELECT * FROM ({merged}) AS merged {first}", *where.values)


async def page_of(
    pool: Pool,
    columns: str,
    where: Conditions,
    limit: int,
    after: str | None,
    *,
    newest_first: bool = True,
    shelves: Sequence[str] = ("true",),
    among: str = "runs",
) -> tuple[list[asyncpg.Record], str | None]:
    """Rows of `runs`, and where the next page starts. `columns` has `id` and `accepted_at`."""
    beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
    if after is not None:
        where.require(f"(accepted_at, id) {beyond} ({{}}, {{}})", *_page_start(after))
    select, by_time = f"SELECT {columns} FROM {among}", f"accepted_at {order}, id {order}"
    rows = await first_rows(pool, select, where, shelves, by_time, limit + 1)
    if len(rows) <= limit:
        return rows, None
    last = rows[limit - 1]
    return rows[:limit], f"{last['accepted_at']:{_CURSOR_TIME}}_{last['id']}"


async def list_runs(pool: Pool, tenant: str, wanted: RunFilter) -> RunList:
    where = Conditions(parent=wanted.parent)
    if wanted.id is not None:
        where.require("id >= {} AND id < {}", wanted.id, f"{wanted.id}g")
    among, shelves = "runs", ["true"]
    if where.clauses:  # Few runs match. OFFSET has them found first, by their own index.
        among = f"(SELECT * FROM runs WHERE {' AND '.join(where.clauses)} OFFSET 0) AS few"
        if wanted.status:
            where.require("status = {}", wanted.status)
    else:
        # A child that needs a person is never hidden from one who looks for such runs.
        with_children = wanted.children or wanted.status == "outcome_unknown"
        shelves = shelves_of(wanted.status, children=with_children)
    where.require_key(tenant, wanted.agent, wanted.user)
    columns = (
        "id, task_id, agent, agent_version, nullif(user_id, ''), status, accepted_at,"
        " finished_at, cost, error_code, parent, session"
    )
    rows, more = await page_of(
        pool, columns, where, wanted.limit, wanted.after, shelves=shelves, among=among
    )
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
