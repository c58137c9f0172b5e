"""Taking a person out of the ledger. Their amounts stay, as those of runs that named no user."""

from tailrace.postgres import Pool, reachable

_SCAN_SECONDS = 3600

_MERGE_DAILY = """
    WITH gone AS (DELETE FROM daily WHERE {theirs} AND day = ANY ($3) RETURNING *)
    INSERT INTO daily AS d
    SELECT tenant, day, '', agent, version, kind, item, sum(calls), sum(cost), sum(estimated),
        sum(input_tokens), sum(output_tokens), sum(cache_read_tokens), sum(cache_write_tokens)
    FROM gone GROUP BY tenant, day, agent, version, kind, item
    ON CONFLICT (tenant, day, user_id, agent, version, kind, item) DO UPDATE SET
        calls = d.calls + excluded.calls,
        cost = d.cost + excluded.cost,
        estimated = d.estimated + excluded.estimated,
        input_tokens = d.input_tokens + excluded.input_tokens,
        output_tokens = d.output_tokens + excluded.output_tokens,
        cache_read_tokens = d.cache_read_tokens + excluded.cache_read_tokens,
        cache_write_tokens = d.cache_write_tokens + excluded.cache_write_tokens
"""


async def erase(pool: Pool, tenant: str, user: str | None) -> int:
    """Return how many entries named the user, or with None any user."""
    whose, is_them = (tenant, user or ""), "<> $2" if user is None else "= $2"
    theirs = f"tenant = $1 AND user_id {is_them}"
    with reachable():
        async with pool.acquire() as db, db.transaction():
            # What reads much comes before the lock, which every reservation of the tenant needs.
            [(entries, days)] = await db.fetch(
                f"WITH kept AS (UPDATE entries SET user_id = '' WHERE {theirs} RETURNING day)"
                " SELECT count(*), array_agg(DISTINCT day) FROM kept",
                *whose,
                timeout=_SCAN_SECONDS,
            )
            await db.execute("SELECT lock_tenants($1)", [tenant])
            await db.execute(_MERGE_DAILY.format(theirs=theirs), *whose, days)
            # A hold is not released here: only the sweeper can tell that no call will use it.
            await db.execute(f"UPDATE holds SET user_id = '' WHERE {theirs}", *whose)
            for table in ("balances", "budgets"):
                await db.execute(
                    f"DELETE FROM {table} WHERE tenant = $1 AND scope = 'user' AND name {is_them}",
                    *whose,
                )
            await db.execute(
                "DELETE FROM alerts WHERE tenant = $1 AND data IS NOT NULL"
                f" AND data ->> 'scope' = 'user' AND data ->> 'name' {is_them}",
                *whose,
            )
        # The planner's statistics quote common values.
        await pool.execute("ANALYZE (SKIP_LOCKED) entries, daily, holds, balances, budgets, alerts")
    return int(entries)
