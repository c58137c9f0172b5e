import asyncio
from datetime import UTC, date, datetime

import pytest

from tailrace.bus.calls import Caller
from tailrace.bus.feed import journal_ends
from tailrace.bus.remote import SETTLED
from tailrace.errors import RequestError, Unavailable
from tailrace_ledger import settling, usage
from tailrace_ledger.charges import CHARGING_TYPES
from tailrace_ledger.server import running
from tailrace_schemas.conversation import Usage
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.events import FACT_TYPES
from tailrace_schemas.facts import ModelFailed, ToolFinished
from tailrace_schemas.ledger import UsageQuery
from tailrace_schemas.spending import Charge
from tests.ledger.books import decide, set_budget, totals


def test_every_event_that_can_carry_a_charge_is_read():
    carriers = {name for name, fact in FACT_TYPES.items() if "charge" in fact.__struct_fields__}
    assert carriers == CHARGING_TYPES


async def test_each_kind_of_charge_ends_its_hold(ledger, new_run):
    run = new_run()
    free, lost, tool, dear = holds = [run.hold("1") for _ in range(4)]
    await ledger.reserve_all(holds)
    error = ErrorInfo(ErrorCode.MODEL_UNAVAILABLE, "Overloaded.")
    await run.append(
        ModelFailed(error, Charge(free.id, "0.00", "model", "small")),
        ModelFailed(error, Charge(lost.id, "1.00", "model", "small", estimated=True)),
        ToolFinished(0, "search", "ok", "", True, charge=Charge(tool.id, "0.25", "tool", "search")),
        ToolFinished(1, "clock", "ok", "x" * 900_000, True),
    )
    await run.charge(dear, "2.50")

    report = await ledger.usage(UsageQuery("acme", ("kind", "model")))
    assert (report.spent_usd, report.estimated_usd, report.held_usd) == ("3.75", "1.00", "0.00")
    assert (report.input_tokens, report.output_tokens) == (100, 20)
    assert (report.cache_read_tokens, report.cache_write_tokens) == (30, 5)
    assert [(row.kind, row.model, row.calls, row.spent_usd) for row in report.rows] == [
        ("model", "small", 3, "3.50"),
        ("tool", "search", 1, "0.25"),
    ]


async def test_a_charge_counts_once_even_if_it_is_copied_or_was_never_held(ledger, new_run):
    await set_budget(ledger, "tenant", "10")
    run = new_run()
    hold = run.hold("1")
    await run.charge(hold, "0.50")
    assert await totals(ledger) == ("0.50", "0.00")
    await new_run().charge(hold, "0.50")
    assert await totals(ledger) == ("0.50", "0.00")
    assert (await ledger.verify()).mismatches == []


async def test_no_charge_can_stop_settlement(ledger, new_run):
    await set_budget(ledger, "tenant", "0.000000001")
    noise = "".join(chr(0x10000 + n * 7919 % 50_000) for n in range(3000))
    run = new_run(user=noise[:256], version=noise[::-1])
    await run.charge(run.hold("1"), "1.00", item=f"\0{noise}", usage=Usage(2**63 - 1, -5))
    await run.charge(run.hold("1"), "free")
    run = new_run("globex")
    for _ in range(10):  # More than a bigint holds.
        await run.charge(run.hold("1"), "999999999")
    assert await totals(ledger) == ("1.00", "0.00")
    assert await totals(ledger, "globex") == ("9999999990.00", "0.00")


async def test_settlement_resumes_where_it_stopped_and_passes_between_replicas(
    settings, bus, clock, new_run
):
    async def charge_some():
        for run in (new_run() for _ in range(10)):
            await run.charge(run.hold("1"), "0.10")

    leave = asyncio.Event()
    leading = asyncio.Event()

    async def first_replica():
        async with running(settings, bus, clock) as first:
            assert await totals(first) == ("1.00", "0.00")
            leading.set()
            await leave.wait()

    await charge_some()
    async with asyncio.TaskGroup() as group:
        group.create_task(first_replica())
        await leading.wait()
        async with running(settings, bus, clock) as second:
            await charge_some()
            assert await totals(second) == ("2.00", "0.00")
            leave.set()
            await charge_some()
            assert await totals(second) == ("3.00", "0.00")
            assert await Caller(bus, SETTLED)(0) == await journal_ends(bus)
            verification = await second.verify()
    assert (verification.ok, verification.entries, verification.charges) == (True, 30, 30)


async def test_usage_is_refused_rather_than_stale(settings, bus, db, new_run, monkeypatch):
    monkeypatch.setattr(settling, "CATCH_UP_SECONDS", 0)
    await db.execute("SELECT pg_advisory_lock(hashtext('lead ledger'))")
    run = new_run()
    await run.charge(run.hold("1"), "1.00")
    async with running(settings, bus) as ledger:
        with pytest.raises(Unavailable, match="catching up"):
            await totals(ledger)


async def test_usage_is_selected_and_grouped(ledger, new_run, clock, monkeypatch):
    clock.time = datetime(2030, 3, 1, tzinfo=UTC)
    await new_run().spend(ledger, "1")
    await new_run("globex").spend(ledger, "2")
    clock.advance(days=1)
    await new_run(user="", agent="billing", version="v2").spend(ledger, "4", item="large")
    assert await decide(ledger, new_run().hold("8")) == "granted"

    async def rows(tenant, *by, **days):
        report = await ledger.usage(UsageQuery(tenant, by, **days))
        return [(*(str(getattr(row, name)) for name in by), row.spent_usd) for row in report.rows]

    assert await rows("acme") == []
    assert await rows(None, "tenant") == [("acme", "5.00"), ("globex", "2.00")]
    assert await rows(None, "day") == [("2030-03-01", "3.00"), ("2030-03-02", "4.00")]
    assert await rows("acme", "user", "agent", "version", "model", "user") == [
        ("", "billing", "v2", "large", "", "4.00"),
        ("ann", "support", "v1", "small", "ann", "1.00"),
    ]
    first, second = date(2030, 3, 1), date(2030, 3, 2)
    before = await ledger.usage(UsageQuery("acme", last_day=first))
    after = await ledger.usage(UsageQuery("acme", first_day=second))
    assert (before.spent_usd, before.held_usd) == ("1.00", "0.00")
    assert (after.spent_usd, after.held_usd) == ("4.00", "8.00")
    with pytest.raises(RequestError, match="after its end"):
        await rows("acme", first_day=second, last_day=first)
    monkeypatch.setattr(usage, "MAX_USAGE_ROWS", 1)
    with pytest.raises(RequestError, match="fewer days or groups"):
        await rows("acme", "day")


async def test_plans_made_on_empty_tables_still_go_by_key(ledger, new_run, db):
    async def rows_read():
        await db.execute("SELECT pg_stat_force_next_flush()")
        await db.execute("SELECT")
        return await db.fetchval(
            "SELECT sum(pg_stat_get_tuples_returned(oid)) FROM pg_class"
            " WHERE relnamespace = 'ledger'::regnamespace"
        )

    async def reserve_and_settle(id):
        await db.execute(
            "SELECT reserve("
            "ARRAY[($1, 'acme', 'ann', 'a', 'r', 'w', 0, 1, 1, 1, '{1}', null)::request],"
            " ARRAY[('acme', 'user', 'ann', null)::payer], false, now())",
            id,
        )
        await db.execute(
            "SELECT settle('{acme}', ARRAY[$1], ARRAY[($1, 'acme', 'ann', 'a', 'v', 'r', 'model',"
            " 'm', false, 1, 0, 0, 0, 0, now(), 1, 0, null)::charge])",
            id,
        )

    await set_budget(ledger, "user", "1")
    await db.execute("VACUUM ANALYZE")
    await reserve_and_settle("first")
    await db.execute(
        """
        CREATE TEMPORARY TABLE n AS SELECT generate_series(1, 2000)::text AS n;
        INSERT INTO holds SELECT n, 'acme', n, 'a', n, 'w', 0, 1, now(), now(), 'infinity' FROM n;
        INSERT INTO entries SELECT n, 'acme', n, 'a', 'v', n, 'model', 'm', false, 1, 0, 0, 0, 0,
            now(), 1, 0 FROM n;
        INSERT INTO budgets SELECT 'acme', 'user', n, 'api', 1, 'day', '{}' FROM n;
        INSERT INTO balances SELECT 'acme', 'user', n, now(), 0, 0 FROM n;
        """
    )
    before = await rows_read()
    await reserve_and_settle("second")
    assert 0 < await rows_read() - before < 100
