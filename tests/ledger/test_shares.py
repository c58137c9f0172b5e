"""What a waiting parent had left is one more budget, for all the runs below it."""

import asyncio

import pytest
from msgspec.structs import replace

from tailrace.budget import RunCeiling
from tailrace.bus.remote import RemoteBudget
from tailrace.errors import InvalidInput
from tailrace_schemas.conversation import Usage
from tailrace_schemas.facts import Child, ChildrenRequested, RunResult
from tailrace_schemas.spending import Charge, Share
from tests.ledger.books import decide, set_budget, totals

OUTER, INNER = Share("outer", "1.00"), Share("inner", "0.50")


def under(run, usd, *shares):
    return replace(run.hold(usd), shares=shares)


@pytest.mark.parametrize("kind", ["in process", "remote"])
async def test_every_policy_keeps_children_within_each_share(kind, ledger, bus, new_run):
    policy = RunCeiling() if kind == "in process" else RemoteBudget(bus)
    child, grandchild = new_run(), new_run()
    first, second = under(child, "0.70", OUTER), under(grandchild, "0.40", OUTER, INNER)
    assert await decide(policy, first) == await decide(policy, first) == "granted"
    assert await decide(policy, second) == "wait"
    assert await decide(policy, under(grandchild, "0.51", OUTER, INNER)) == "refused"
    assert await decide(policy, new_run().hold("5")) == "granted"

    await child.charge(first, "0.60")
    policy.settle(Charge(first.id, "0.60", "model", "small"))
    await totals(ledger)
    assert await decide(policy, under(child, "0.41", OUTER)) == "refused"
    assert await decide(policy, second) == "granted"
    assert await decide(policy, under(child, "0.01", OUTER)) == "wait"
    assert (await ledger.verify()).ok


async def test_holds_that_come_together_share_one_room(ledger, new_run):
    await set_budget(ledger, "tenant", "100")
    holds = [under(new_run(), "0.30", OUTER) for _ in range(10)]
    holds.append(under(new_run(tenant="globex"), "1.00", OUTER))
    decisions = await asyncio.gather(*(decide(ledger, hold) for hold in holds))
    assert decisions == ["granted"] * 3 + ["wait"] * 7 + ["granted"]
    assert await totals(ledger) == ("0.00", "0.90")
    assert "of the $1.00 that it had left" in (await ledger.reserve(holds[3])).reason
    with pytest.raises(InvalidInput):
        await ledger.reserve(under(new_run(), "0", Share("\0", "1")))
    assert (await ledger.verify()).ok


async def test_a_share_is_kept_as_long_as_its_parent_and_its_holds(ledger, new_run, clock, db):
    async def shares_later():
        await totals(ledger)
        clock.advance(hours=2)
        await ledger.sweep()
        return [tuple(row) for row in await db.fetch("SELECT id, spent, held FROM shares")]

    parent, child = new_run(), await new_run().claim()
    share, stranger = Share(f"{parent.id}.{child.id}", "1.00"), new_run()
    for run in (parent, stranger):  # Naming another's share does not end it with one's own run.
        await run.append(ChildrenRequested((Child(child.id, "support", "Hi."),), share))
        await totals(ledger)
    await stranger.append(RunResult(stranger.id, "", "completed", "", None, (), None, Usage(), "0"))
    paid, slow = under(child, "0.20", share), under(child, "0.30", share)
    assert await shares_later() == [(share.id, 0, 0)]
    for hold in (paid, slow, under(new_run(), "0.10", share, INNER)):  # The last is abandoned.
        assert await decide(ledger, hold) == "granted"
    await child.request(slow)
    await child.charge(paid, "0.000000007")
    assert await shares_later() == [(share.id, 7, 300_000_000)]

    await parent.append(RunResult(parent.id, "", "completed", "", None, (), None, Usage(), "0"))
    assert await shares_later() == [(share.id, 7, 300_000_000)]
    await child.charge(slow, "0.30")
    assert await shares_later() == []
    assert (await ledger.verify()).ok


async def test_verifying_finds_a_share_that_is_wrong(ledger, new_run, db):
    await decide(ledger, under(new_run(), "0.30", OUTER))
    await db.execute("UPDATE shares SET held = 1")
    [mismatch] = (await ledger.verify()).mismatches
    assert "share outer counts 1 nanodollars held" in mismatch.detail
