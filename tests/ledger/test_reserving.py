import asyncio
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from tailrace.budget import RunCeiling
from tailrace.bus.remote import RemoteBudget
from tailrace.errors import InvalidInput
from tailrace_ledger.server import running
from tailrace_schemas.ledger import BudgetKey, UsageQuery
from tailrace_schemas.spending import Charge, Grant
from tests.ledger.books import budgets, decide, set_budget, totals
from tests.support.waiting import eventually

SCOPES = [("tenant", ""), ("agent", "support"), ("user", "ann"), ("user", "")]


@pytest.mark.parametrize("kind", ["in process", "embedded", "remote"])
async def test_every_policy_keeps_a_run_under_its_ceiling(kind, ledger, bus, new_run):
    policy = {"in process": RunCeiling(), "embedded": ledger, "remote": RemoteBudget(bus)}[kind]
    run = new_run()
    exact = run.hold("0.40", spent="0.60", ceiling="1")
    assert await policy.reserve(exact) == await policy.reserve(exact) == Grant("granted")
    policy.settle(Charge(exact.id, "0.10", "model", "small"))
    assert await decide(policy, run.hold("0.30", spent="0.70", ceiling="1")) == "granted"
    assert await decide(policy, run.hold("0", ceiling="0")) == "granted"
    assert await decide(policy, run.hold("0.000000001", spent="1", ceiling="1")) == "refused"
    assert await decide(policy, replace(run.hold("1"), amount=10**30)) == "refused"
    assert await policy.reserve(run.hold("0.31", spent="0.70", ceiling="1")) == Grant(
        "refused",
        "The next call could cost $0.31, and the run has spent $0.70 of its $1.00 ceiling.",
    )


@pytest.mark.parametrize(("scope", "name"), SCOPES)
async def test_holds_make_a_call_wait_and_only_spend_refuses_it(ledger, new_run, scope, name):
    await set_budget(ledger, scope, "1.00", name)
    run = new_run()
    first, second = run.hold("0.70"), new_run().hold("0.70")
    assert await decide(ledger, first) == "granted"
    assert await decide(ledger, second) == "wait"
    assert await totals(ledger) == ("0.00", "0.70")

    await run.charge(first, "0.30")
    assert await totals(ledger) == ("0.30", "0.00")
    assert await decide(ledger, second) == "granted"
    payer = {"tenant": "tenant 'acme'", "agent": "agent 'support'", "user": "user 'ann'"}[scope]
    assert await ledger.reserve(run.hold("0.71")) == Grant(
        "refused",
        f"The next call could cost $0.71, and {payer} has spent $0.30 of its $1.00 budget "
        "for the month 2030-03.",
    )


async def test_a_budget_binds_nobody_else(ledger, new_run):
    await set_budget(ledger, "agent", "0", "billing")
    await set_budget(ledger, "tenant", "0", tenant="globex")
    await set_budget(ledger, "user", "1")
    await set_budget(ledger, "user", "3", "vip")
    asked = [("ann", "1"), ("bob", "1"), ("cy", "2"), ("vip", "3"), ("", "9")]
    assert [await decide(ledger, new_run(user=user).hold(usd)) for user, usd in asked] == [
        "granted",
        "granted",
        "refused",
        "granted",
        "granted",
    ]


async def test_a_refusal_outranks_a_wait_and_takes_nothing(ledger, new_run):
    await set_budget(ledger, "tenant", "1")
    await set_budget(ledger, "user", "0.10", "bob")
    assert await decide(ledger, new_run().hold("0.80")) == "granted"
    grant = await ledger.reserve(new_run(user="bob").hold("0.50"))
    assert grant.decision == "refused"
    assert "user 'bob'" in grant.reason
    assert [each.held_usd for each in await budgets(ledger)] == ["0.80", "0.00"]


async def test_an_operators_budget_replaces_a_runs_ceiling(ledger, new_run):
    run = new_run()
    await set_budget(ledger, "run", "3", run.id)
    assert await decide(ledger, run.hold("2", spent="1", ceiling="1")) == "granted"
    assert "$3.00 ceiling" in (await ledger.reserve(run.hold("4", ceiling="9"))).reason
    assert await decide(ledger, new_run().hold("2", ceiling="1")) == "refused"
    await ledger.remove_budget(BudgetKey("acme", "run", run.id))
    assert await decide(ledger, run.hold("4", ceiling="9")) == "granted"


async def test_a_hold_is_taken_once_however_often_and_late_it_is_asked(ledger, new_run):
    await set_budget(ledger, "tenant", "1")
    run = new_run()
    hold = run.hold("1")
    assert await ledger.reserve_all([hold, hold]) == [Grant("granted")] * 2
    assert await decide(ledger, hold) == "granted"
    assert await totals(ledger) == ("0.00", "1.00")
    await run.charge(hold, "0.90")
    assert await totals(ledger) == ("0.90", "0.00")
    assert await decide(ledger, hold) == "granted"
    assert await totals(ledger) == ("0.90", "0.00")


@pytest.mark.parametrize("fault", [{"amount": -1}, {"user": "a\0b"}, {"after": 2**70}])
async def test_a_malformed_hold_fails_alone(ledger, new_run, fault):
    run = new_run()
    bad, good = await ledger.reserve_all([replace(run.hold("1"), **fault), run.hold("1")])
    assert isinstance(bad, InvalidInput)
    assert good == Grant("granted")


async def test_holds_that_arrive_together_share_a_transaction(ledger, new_run, db):
    await asyncio.gather(*(ledger.reserve(new_run().hold("1")) for _ in range(200)))
    assert tuple(await db.fetchrow("SELECT count(*), count(DISTINCT xmin::text) FROM holds")) == (
        200,
        1,
    )


@pytest.mark.parametrize(("scope", "name"), SCOPES)
async def test_a_new_budget_counts_what_its_period_has_used(ledger, new_run, clock, scope, name):
    run = new_run()
    clock.advance(days=-20)
    await run.spend(ledger, "50")
    clock.advance(days=19)
    await run.spend(ledger, "4")
    clock.advance(days=1)
    await run.spend(ledger, "2")
    open_hold = run.hold("1")
    await ledger.reserve(open_hold)

    await set_budget(ledger, scope, "7", name, per="day")
    assert [await decide(ledger, run.hold(usd)) for usd in ("5.01", "4.01")] == ["refused", "wait"]
    await set_budget(ledger, scope, "7", name, per="month")
    assert [await decide(ledger, run.hold(usd)) for usd in ("1.01", "0.01")] == ["refused", "wait"]
    await run.charge(open_hold, "0.00")
    await totals(ledger)
    assert await decide(ledger, run.hold("1")) == "granted"
    assert (await ledger.verify()).mismatches == []


@pytest.mark.parametrize("per", ["day", "month"])
async def test_spend_belongs_to_the_period_in_which_it_was_held(ledger, new_run, clock, per):
    clock.time = datetime(2030, 12, 31, 23, 59, 59, 999999, tzinfo=UTC)
    await set_budget(ledger, "tenant", "1", per=per)
    run = new_run()
    late = run.hold("1")
    assert await decide(ledger, late) == "granted"
    clock.advance(microseconds=1)
    assert await decide(ledger, run.hold("1")) == "granted"
    await run.charge(late, "0.80")

    [budget] = await budgets(ledger)
    assert (budget.spent_usd, budget.held_usd) == ("0.00", "1.00")
    [row] = (await ledger.usage(UsageQuery("acme", ("day",)))).rows
    assert (str(row.day), row.spent_usd) == ("2030-12-31", "0.80")
    assert (await ledger.verify()).mismatches == []


async def test_a_hold_is_judged_after_another_replicas_unfinished_batch(ledger, new_run, db, clock):
    await set_budget(ledger, "tenant", "1")
    async with db.transaction():
        await db.execute(
            "SELECT reserve("
            "ARRAY[('h', 'acme', '', 'a', 'r', 'w', 0, 1, 1, 1, '{1}', null)::request],"
            " ARRAY[('acme', 'tenant', '', null)::payer], false, $1)",
            clock.now(),
        )
        deciding = asyncio.create_task(decide(ledger, new_run().hold("1")))
        await eventually(
            lambda: db.fetchval(
                "SELECT count(*) FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
            )
        )
    assert await deciding == "wait"


async def test_replicas_never_grant_too_much_and_leave_little_unused(
    ledger, settings, bus, clock, new_run
):
    for tenant in ("acme", "globex"):
        await set_budget(ledger, "tenant", "5", tenant=tenant)
        await set_budget(ledger, "user", "2", tenant=tenant)

    async def call(replica, run):
        hold = run.hold("0.10")
        while (decision := await decide(replica, hold)) == "wait":
            await totals(replica)
        if decision == "granted":
            await run.charge(hold, "0.07")

    async def change_budgets(replica):
        for per in ("day", "month") * 5:
            await set_budget(replica, "tenant", "5", per=per)

    async with running(settings, bus, clock) as other:
        runs = [new_run(("acme", "globex")[n % 2], f"user{n % 7}") for n in range(300)]
        calls = (call(ledger if n % 3 else other, run) for n, run in enumerate(runs))
        await asyncio.gather(*calls, change_budgets(other))
    assert await totals(ledger, "acme") == await totals(ledger, "globex") == ("4.97", "0.00")
    assert (await ledger.verify()).mismatches == []
