"""Checking the totals against the entries, and the entries against the journal.

Each comparison is one statement, so it sees one moment of a live ledger, and Postgres does the
joining, so this process never holds more than one batch of the journal.
"""

from datetime import date

from tailrace.bus import Bus
from tailrace.bus.cursors import has_read
from tailrace.bus.feed import JournalFeed
from tailrace.bus.ledger_calls import VERIFY
from tailrace.postgres import Connection, Pool, load_cursors, reachable
from tailrace_ledger.charges import entries_in
from tailrace_schemas.ledger import MAX_MISMATCHES, Mismatch, Verification

_TOTALS = """
    WITH counted AS (
        SELECT tenant, day, user_id, agent, version, kind, item, ARRAY[
            count(*), sum(cost), coalesce(sum(cost) FILTER (WHERE estimated), 0),
            sum(input_tokens), sum(output_tokens), sum(cache_read_tokens), sum(cache_write_tokens)
        ] AS sums
        FROM entries GROUP BY tenant, day, user_id, agent, version, kind, item
    ), kept AS (
        SELECT tenant, day, user_id, agent, version, kind, item, ARRAY[
            calls, cost, estimated,
            input_tokens, output_tokens, cache_read_tokens, cache_write_tokens
        ] AS sums
        FROM daily
    )
    SELECT 'total', tenant, format(
        'On %s, for user %L, agent %s and %s, the calls, nanodollars, estimated nanodollars and '
        'tokens are kept as %s, but the entries add up to %s.', day, user_id, agent, item,
        coalesce(kept.sums::text, 'nothing'), coalesce(counted.sums::text, 'nothing'))
    FROM kept FULL JOIN counted USING (tenant, day, user_id, agent, version, kind, item)
    WHERE kept.sums IS DISTINCT FROM counted.sums
"""

_BALANCES = """
    WITH counted AS (
        SELECT r.* FROM (SELECT DISTINCT tenant, scope FROM budgets WHERE scope <> 'run') b,
            recount(b.tenant, b.scope, '', $1) r
    ), compared AS (
        SELECT tenant, scope, name, starts,
            coalesce(kept.spent, 0) AS spent, coalesce(counted.spent, 0) AS true_spent,
            coalesce(kept.held, 0) AS held, coalesce(counted.held, 0) AS true_held
        FROM balances kept FULL JOIN counted USING (tenant, scope, name, starts)
        WHERE starts >= horizon($1)
    )
    SELECT 'balance', tenant, format(
        'From %s, the budget of %s %L counts %s nanodollars spent and %s held, but there are %s '
        'and %s.', starts, scope, coalesce(nullif(name, ''), tenant),
        spent, held, true_spent, true_held)
    FROM compared WHERE (spent, held) <> (true_spent, true_held)
"""

_SHARES = """
    WITH counted AS (
        SELECT tenant, share AS id, sum(amount) AS held FROM holds, unnest(shares) share
        GROUP BY tenant, share
    )
    SELECT 'balance', tenant, format(
        'The share %s counts %s nanodollars held, but there are %s.',
        id, coalesce(kept.held, 0), coalesce(counted.held, 0))
    FROM shares kept FULL JOIN counted USING (tenant, id)
    WHERE coalesce(kept.held, 0) <> coalesce(counted.held, 0)
"""

# A charge that a later run copied is entered once, where it was first journaled.
_CHARGES = """
    SELECT CASE WHEN e.hold IS NULL THEN 'missing_entry' ELSE 'wrong_entry' END, c.tenant,
        format('Run %s was charged %s nanodollars for hold %s, %s.', c.run, c.cost, c.hold,
            CASE WHEN e.hold IS NULL THEN 'which has no entry' ELSE 'whose entry differs' END)
    FROM charges c LEFT JOIN entries e USING (hold)
    WHERE (c.tenant, c.kind, c.item, c.estimated, c.cost, c.input_tokens, c.output_tokens,
            c.cache_read_tokens, c.cache_write_tokens)
        IS DISTINCT FROM (e.tenant, e.kind, e.item, e.estimated, e.cost, e.input_tokens,
            e.output_tokens, e.cache_read_tokens, e.cache_write_tokens)
        OR (c.partition, c.position) = (e.partition, e.position)
        AND (c.user_id, c.agent, c.version, c.run) <> (e.user_id, e.agent, e.version, e.run)
"""

# An entry whose record is no longer retained can be neither confirmed nor refuted.
_ENTRIES = """
    SELECT 'extra_entry', tenant, format(
        'Hold %s of run %s has an entry of %s nanodollars, but the journal has no such charge.',
        hold, run, cost)
    FROM entries e LEFT JOIN cursors USING (partition)
        LEFT JOIN records r ON (r.partition, r.position) = (e.partition, e.position)
    WHERE NOT EXISTS (SELECT FROM charges c WHERE c.hold = e.hold)
        AND (r.position IS NOT NULL OR e.position NOT BETWEEN 1 AND coalesce(cursors.position, 0))
"""


async def verify(pool: Pool, bus: Bus, today: date) -> Verification:
    with reachable():
        async with pool.acquire() as db:
            try:
                return await _verify(db, bus, today)  # type: ignore[arg-type]
            finally:
                db.terminate()  # Its temporary tables go with it.


async def _verify(db: Connection, bus: Bus, today: date) -> Verification:
    async def mismatches(comparison: str, *arguments: object) -> list[Mismatch]:
        query = f"{comparison} LIMIT {MAX_MISMATCHES}"
        return [Mismatch(*row) for row in await db.fetch(query, *arguments, timeout=VERIFY.timeout)]

    charges = await _copy_journal(db, bus)
    found = [
        *await mismatches(_TOTALS),
        *await mismatches(_BALANCES, today),
        *await mismatches(_SHARES),
        *await mismatches(_CHARGES),
        *await mismatches(_ENTRIES),
    ]
    entries = await db.fetchval("SELECT count(*) FROM entries", timeout=VERIFY.timeout)
    return Verification(ok=not found, entries=entries, charges=charges, mismatches=found)


async def _copy_journal(db: Connection, bus: Bus) -> int:
    """Note each retained record that has been settled, and its charges; return their number."""
    await db.execute(
        "CREATE TEMPORARY TABLE charges (LIKE charge);"
        "CREATE TEMPORARY TABLE records (partition int, position bigint)"
    )
    settled = await load_cursors(db)
    count = 0
    async with JournalFeed(bus, {}).following() as feed:
        while not await has_read(bus, feed.cursors, settled):
            batch = [a for a in await feed.take(1) if a.position <= settled.get(a.partition, 0)]
            charges = list(entries_in(batch))
            count += len(charges)
            await db.copy_records_to_table("charges", records=charges)
            await db.copy_records_to_table(
                "records", records=[(a.partition, a.position) for a in batch]
            )
    await db.execute("ANALYZE charges, records", timeout=VERIFY.timeout)
    return count
