import asyncio

import pytest

from tests.ledger.books import set_budget, totals

COPY_AN_ENTRY = """
    CREATE TEMPORARY TABLE forged AS SELECT * FROM entries LIMIT 1;
    UPDATE forged SET hold = 'forged', position = position + {shift};
    INSERT INTO entries SELECT * FROM forged
"""


@pytest.fixture
async def runs(ledger, new_run):
    await set_budget(ledger, "tenant", "100")
    runs = [new_run() for _ in range(3)]
    for run in runs:
        await run.spend(ledger, "1")
    await ledger.reserve(runs[0].hold("1"))
    return runs


@pytest.mark.parametrize(
    ("tampering", "found"),
    [
        ("SELECT", set()),
        ("UPDATE daily SET output_tokens = 0", {"total"}),
        ("DELETE FROM daily", {"total", "balance"}),
        ("UPDATE balances SET spent = spent - 1", {"balance"}),
        ("DELETE FROM balances", {"balance"}),
        ("DELETE FROM holds", {"balance"}),
        ("DELETE FROM entries WHERE hold = (SELECT min(hold) FROM entries)", {"total", "missing"}),
        ("DELETE FROM entries; DELETE FROM daily; UPDATE balances SET spent = 0", {"missing"}),
        (COPY_AN_ENTRY.format(shift=0), {"total", "extra"}),
        (COPY_AN_ENTRY.format(shift=1000), {"total", "extra"}),
        ("UPDATE entries SET cost = cost + 1", {"total", "wrong"}),
        ("UPDATE entries SET user_id = 'bob'; UPDATE daily SET user_id = 'bob'", {"wrong"}),
    ],
    ids=lambda value: " ".join(value.split())[:60] if isinstance(value, str) else "",
)
async def test_tampering_is_found(ledger, runs, db, tampering, found):
    await db.execute(tampering)
    verification = await ledger.verify()
    assert {each.kind.removesuffix("_entry") for each in verification.mismatches} == found
    assert all(each.tenant == "acme" for each in verification.mismatches)
    assert verification.ok == (not found)


async def test_entries_outlive_their_journals(ledger, runs):
    for run in runs[1:]:
        await run.erase()
    verification = await ledger.verify()
    assert (verification.ok, verification.entries, verification.charges) == (True, 3, 1)


async def test_a_busy_ledger_verifies(ledger, new_run):
    await set_budget(ledger, "user", "1000", per="day")
    verifications = []

    async def spend(run):
        while len(verifications) < 4:
            hold = run.hold("0.02")
            await ledger.reserve(hold)
            await run.charge(hold, "0.01")

    async def verify():
        for _ in range(4):
            await totals(ledger)
            verifications.append(await ledger.verify())

    await asyncio.gather(verify(), *(spend(new_run(user=f"user{n}")) for n in range(4)))
    assert [each.mismatches for each in verifications] == [[]] * 4
    assert verifications[-1].charges > verifications[0].charges
