"""Listing a tenant's runs, newest first."""

from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec

from tailrace.errors import RequestError
from tailrace.postgres import Pool
from tailrace_schemas import facts
from tailrace_schemas.api import RunList, RunSummary
from tailrace_schemas.money import to_usd
from tailrace_schemas.task import Label

_CURSOR_TIME = "%Y%m%dT%H%M%S.%fZ"


class RunFilter(msgspec.Struct, forbid_unknown_fields=True):
    status: facts.Status | None = None
    agent: Label | None = None
    user: Label | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 50
    after: Annotated[Label | None, msgspec.Meta(description="`next` of the page before.")] = None


async def list_runs(pool: Pool, tenant: str, wanted: RunFilter) -> RunList:
    given = {
        "tenant": tenant,
        "status": wanted.status,
        "agent": wanted.agent,
        "user_id": wanted.user,
    }
    filters = {column: value for column, value in given.items() if value is not None}
    conditions = [f"{column} = ${n}" for n, column in enumerate(filters, 1)]
    values: list[object] = [*filters.values()]
    if wanted.status in ("queued", "running", "waiting", "outcome_unknown"):
        conditions.append("stage <> 'done'")  # Lets the small index of open runs serve.
    if wanted.after is not None:
        values += _page_start(wanted.after)
        conditions.append(f"(accepted_at, id) < (${len(values) - 1}, ${len(values)})")
    rows = await pool.fetch(
        "SELECT id, task_id, agent, agent_version, nullif(user_id, ''), status, accepted_at,"
        f" finished_at, cost, error_code FROM runs WHERE {' AND '.join(conditions)}"
        f" ORDER BY accepted_at DESC, id DESC LIMIT {wanted.limit + 1}",
        *values,
    )
    runs = [_summary(*row) for row in rows[: wanted.limit]]
    more = len(rows) > wanted.limit
    return RunList(
        runs, f"{runs[-1].accepted_at:{_CURSOR_TIME}}_{runs[-1].run_id}" if more else None
    )


def _summary(*columns: Any) -> RunSummary:
    *head, cost, error_code = columns
    return RunSummary(*head, None if cost is None else to_usd(cost), error_code)  # type: ignore[call-arg]


def _page_start(cursor: str) -> tuple[datetime, str]:
    time, _, run = cursor.partition("_")
    try:
        return datetime.strptime(time, _CURSOR_TIME).replace(tzinfo=UTC), run
    except ValueError:
        raise RequestError("`after` is not the `next` of an earlier page.") from None
