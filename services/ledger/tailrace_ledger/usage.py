"""Reports of what was spent."""

from typing import Any

import asyncpg

from tailrace.errors import RequestError
from tailrace.postgres import Pool, reachable
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.ledger import MAX_USAGE_ROWS, Dimension, UsageQuery, UsageReport, UsageRow
from tailrace_schemas.money import to_usd

_COLUMNS: dict[Dimension, str] = {
    "tenant": "tenant",
    "user": "user_id",
    "agent": "agent",
    "version": "version",
    "model": "item",
    "kind": "kind",
    "day": "day",
}
_COUNTS = ("calls", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_SUMS = ", ".join(f"coalesce(sum({c}), 0) AS {c}" for c in ("cost", "estimated", *_COUNTS))
_SELECTED = """
    (tenant = $1 OR $1 IS NULL)
    AND day BETWEEN coalesce($2::date, '-infinity') AND coalesce($3::date, 'infinity')
    AND (user_id = $4 OR $4 IS NULL)
"""


async def report_usage(pool: Pool, query: UsageQuery) -> UsageReport:
    if query.first_day and query.last_day and query.first_day > query.last_day:
        raise RequestError(f"The range starts on {query.first_day}, after its end.")
    by = list(dict.fromkeys(query.by))
    named = [dimension for dimension in by if dimension != "day"]
    if query.top and len(named) != 1:
        raise RequestError("`top` needs rows by one thing, or by one thing and the day.")
    columns = {dimension: _COLUMNS[dimension] for dimension in by}
    places = ", ".join(str(place) for place, _ in enumerate(by, 1))
    selection = (query.tenant, query.first_day, query.last_day, query.user)
    rows, top, unlisted = [], [], 0
    with reachable():
        # One snapshot, so that money on its way from held to spent is counted once.
        async with pool.acquire() as db, db.transaction(isolation="repeatable_read", readonly=True):
            await db.execute("SET LOCAL plan_cache_mode = force_custom_plan")
            [total] = await db.fetch(
                f"SELECT {_SUMS}, (SELECT sum(amount) FROM holds WHERE {_SELECTED}) AS held"
                f" FROM daily WHERE {_SELECTED}",
                *selection,
            )
            if query.top:
                name = columns[named[0]]
                largest = await db.fetch(
                    f"SELECT {name}, count(*) OVER () FROM daily WHERE {_SELECTED}"
                    f" GROUP BY 1 ORDER BY sum(cost) DESC, 1 LIMIT $5",
                    *selection,
                    query.top,
                )
                top = [[row[0] for row in largest]]
                unlisted = largest[0]["count"] - len(largest) if largest else 0
                columns[named[0]] = f"CASE WHEN {name} = ANY ($5) THEN {name} END"
            if by:
                rows = await db.fetch(
                    f"SELECT {', '.join(columns.values())}, {_SUMS} FROM daily WHERE {_SELECTED}"
                    f" GROUP BY {places} ORDER BY {places} LIMIT {MAX_USAGE_ROWS + 1}",
                    *selection,
                    *top,
                )
    if len(rows) > MAX_USAGE_ROWS:
        raise RequestError(
            f"The report has more than {MAX_USAGE_ROWS:,} rows. Ask for fewer days or groups.",
            code=ErrorCode.TOO_LARGE,
        )
    return UsageReport(
        **_spend(total),
        held_usd=to_usd(int(total["held"] or 0)),
        rows=[UsageRow(**_spend(row), **dict(zip(by, row, strict=False))) for row in rows],
        unlisted=unlisted,
    )


def _spend(sums: asyncpg.Record) -> dict[str, Any]:
    return {
        "spent_usd": to_usd(int(sums["cost"])),
        "estimated_usd": to_usd(int(sums["estimated"])),
        **{count: int(sums[count]) for count in _COUNTS},
    }
