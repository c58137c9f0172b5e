import pytest

from tailrace.bus.journal import JetStreamJournal
from tailrace_ledger import sweeping
from tailrace_schemas.conversation import Usage
from tailrace_schemas.facts import OutputRejected, RunReleased, RunResult
from tests.ledger.books import decide, set_budget, totals
from tests.support.waiting import eventually


async def taken_over(run):
    await run.claim("second")


async def released(run):
    await run.append(RunReleased("handover", None))


async def finished(run):
    await run.append(RunResult(run.id, "task", "cancelled", None, None, (), None, Usage(), "0.00"))


async def erased(run):
    await run.erase()


@pytest.fixture
def reads(monkeypatch):
    """The runs whose journals were read. Only the test sweeps."""
    read, seen = JetStreamJournal.read, []

    async def noting(self, tenant, run, after=0):
        seen.append(run)
        return await read(self, tenant, run, after)

    monkeypatch.setattr(JetStreamJournal, "read", noting)
    monkeypatch.setattr("tailrace_ledger.ledger._CHORE_SECONDS", 3600)
    return seen


@pytest.mark.parametrize("ending", [taken_over, released, finished, erased])
async def test_a_hold_that_can_no_longer_be_journaled_is_released(ledger, new_run, clock, ending):
    await set_budget(ledger, "tenant", "1")
    run = await new_run().claim()
    await ledger.reserve(run.hold("1"))
    await totals(ledger)
    await ending(run)
    await ledger.sweep()
    next_hold = new_run().hold("1")
    assert await decide(ledger, next_hold) == "wait"

    clock.advance(seconds=5)
    await ledger.sweep()
    assert await totals(ledger) == ("0.00", "0.00")
    assert await decide(ledger, next_hold) == "granted"
    assert (await ledger.verify()).mismatches == []


async def test_a_journaled_hold_waits_for_its_charge_and_is_read_once(
    reads, ledger, new_run, clock
):
    run = await new_run().claim()
    hold = run.hold("1")
    await ledger.reserve(hold)
    await run.request(hold)
    await run.claim("second")
    for _ in range(3):
        clock.advance(days=1)
        await ledger.sweep()
    assert reads == [run.id]
    assert await totals(ledger) == ("0.00", "1.00")
    await run.charge(hold, "1.00", estimated=True)
    assert await totals(ledger) == ("1.00", "0.00")


async def test_a_live_claims_hold_is_kept_and_examined_ever_less_often(
    reads, ledger, new_run, clock
):
    run = await new_run().claim("earlier")
    await run.claim()
    await ledger.reserve(run.hold("1"))
    looks = []
    for second in range(5, 201, 5):
        if second == 30:
            await run.append(OutputRejected("Again."))
            await run.request(run.hold("2"))
        clock.advance(seconds=5)
        await ledger.sweep()
        looks += [second for _ in reads]
        reads.clear()
    assert looks == [5, 10, 20, 40, 80, 140, 200]
    assert await totals(ledger) == ("0.00", "1.00")


async def test_nothing_is_released_while_the_journal_is_away(
    reads, ledger, new_run, clock, nats_server, db
):
    await ledger.reserve(new_run().hold("1"))
    nats_server.stop()
    clock.advance(minutes=1)
    await ledger.sweep()
    assert reads
    assert await db.fetchval("SELECT count(*) FROM holds") == 1


async def test_an_unreadable_journal_keeps_its_hold_and_delays_no_other(ledger, new_run, clock):
    run = new_run()
    hold = run.hold("1")
    await ledger.reserve_all([hold, new_run().hold("2")])
    await run.charge(hold, "no amount")
    clock.advance(seconds=5)
    await ledger.sweep()
    assert await totals(ledger) == ("0.00", "1.00")


async def test_the_leader_sweeps_every_page_unasked(ledger, new_run, clock, monkeypatch):
    monkeypatch.setattr(sweeping, "_PAGE", 70)
    await ledger.reserve_all([new_run().hold("1") for _ in range(150)])
    clock.advance(seconds=5)

    async def all_released():
        return await totals(ledger) == ("0.00", "0.00")

    await eventually(all_released)
