"""A seal never lapses, but what is appended with it after a run's end comes to nothing."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count

import asyncpg
import msgspec
import pytest
from msgspec.structs import replace

from tailrace.bus import connect_pool
from tailrace.bus.calls import Caller
from tailrace.bus.cursors import has_read
from tailrace.bus.feed import Appended, journal_ends
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.pool import permit_in_hand
from tailrace.bus.pull import Puller
from tailrace.bus.records import Record
from tailrace.bus.remote import RESERVE, SETTLED
from tailrace.bus.work import Wake
from tailrace.config import runner_of
from tailrace.engine.children import child_id, delegation
from tailrace.engine.endings import result_of
from tailrace.engine.fold import replay, stamp
from tailrace.engine.learning import extraction_id
from tailrace.ports import Fenced
from tailrace.postgres import load_cursors
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace_gateway.reaper import Reaper
from tailrace_gateway.shredder import Shredder
from tailrace_gateway.strays import Strays, note_suspects
from tailrace_schemas import subjects
from tailrace_schemas.conversation import Reply
from tailrace_schemas.facts import Child, ModelReplied, RunReleased
from tailrace_schemas.spending import Charge, Hold
from tests.gateway.kit import echo, listed, stored
from tests.memory.conftest import provider, settings_overrides  # noqa: F401
from tests.support.deliveries import gateway_pool
from tests.support.waiting import eventually

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
AT_ONCE = {"retention_days": 1e-9}


@pytest.fixture
async def pool(stack, bus):
    """The bus as a runner has it."""
    async with connect_pool(await stack.settings_of(runner_of("default")), "default") as pool:
        yield pool


class Kept:
    """What a runner can keep of a run, and store on its subject with no fence."""

    @classmethod
    async def of(cls, bus, pool, run):
        kept, journal = cls(), JetStreamJournal(bus)
        entries = await journal.read("acme", run)
        stream, kept.subject = journal.locate("acme", run)
        kept.pool, kept.run, kept.began = pool, run, entries[0].position
        kept.acceptance = (await bus.stored(stream, seq=entries[0].position)).data
        kept.accepted, *kept.between, kept.ended = (e for each in entries for e in each.events)
        kept.state = replay([kept.accepted, *kept.between])
        return kept

    async def store(self, *facts, again=False):
        """These in place of the result, so that the journal reads as if that had never been."""
        events = [stamp(self.state, fact, "runner", SYSTEM_CLOCK.now()) for fact in facts]
        for later, event in enumerate(events):
            ordinal = event.ordinal + later
            events[later] = replace(event, ordinal=ordinal, id=f"{self.run}.{ordinal}")
        record = msgspec.json.decode(self.acceptance, type=Record)
        record.events = [self.accepted, *self.between, *events]
        if not again:
            record = Record(self.began, record.events[1:])
        await self.pool.store(self.subject, msgspec.json.encode(record))

    async def try_everything(self, again):
        child = Child(child_id(self.state, None, 0), "echo", "Hi.")
        await self.store(RunReleased("handover", LONG_AGO), again=again)
        yield
        await self.store(
            replace(self.ended.data, extraction=extraction_id(self.state)), again=again
        )
        yield
        await self.store(*delegation(self.state, [child]), again=again)
        yield


async def index_catches_up(stack, bus):
    ends = await journal_ends(bus)
    async with gateway_pool(stack) as pool:

        async def has():
            return await has_read(bus, await load_cursors(pool), ends)

        await eventually(has)


async def ended_run(stack, bus, pool):
    run = await stack.submit("echo", user="ann")
    await stack.result(run)
    await index_catches_up(stack, bus)
    return await Kept.of(bus, pool, run)


async def wakes_ever(bus):
    return (await bus.stream_state(subjects.work_stream("default")))["last_seq"]


async def sets_nothing_going(stack, bus, kept, *, again):
    before = await wakes_ever(bus), await stored(bus, "RESULTS_acme")
    runs = await stack.ok("GET", "/v1/runs", children="true")
    async for _ in kept.try_everything(again):
        await index_catches_up(stack, bus)
    assert await stack.ok("GET", "/v1/runs", children="true") == runs
    assert (await wakes_ever(bus), await stored(bus, "RESULTS_acme")) == before


@pytest.mark.parametrize("again", [False, True], ids=["appended", "accepted again"])
async def test_an_ended_run_stays_ended_under_any_leader(stack, bus, pool, again, monkeypatch):
    await stack.up(echo())
    kept = await ended_run(stack, bus, pool)
    await sets_nothing_going(stack, bus, kept, again=again)
    await stack.stop("gateway")
    await stack.start("gateway")
    await sets_nothing_going(stack, bus, kept, again=again)
    monkeypatch.setattr("tailrace_gateway.lifetimes._REMEMBERED", 0)
    await sets_nothing_going(stack, bus, await ended_run(stack, bus, pool), again=again)


async def test_another_runs_result_cannot_have_an_ended_run_begin_a_child(stack, bus, pool):
    await stack.up(echo())
    kept = await ended_run(stack, bus, pool)
    await sets_nothing_going(stack, bus, kept, again=False)
    await stack.stop("runner")
    live, journal = await stack.submit("echo", user="ann"), JetStreamJournal(bus)
    [entry] = await journal.read("acme", live)
    state = replay(entry.events)
    result = replace(kept.ended.data, run_id=live, task_id=state.accepted.task_id, parent=kept.run)
    await journal.append([stamp(state, result, "runner", SYSTEM_CLOCK.now())], entry.position)
    await stack.start("runner")
    await ended_run(stack, bus, pool)
    assert await journal.last("acme", child_id(kept.state, None, 0)) is None


async def test_an_erased_run_is_not_brought_back(stack, bus, pool):
    await stack.up(echo())
    await stack.start("memory")
    kept = await ended_run(stack, bus, pool)
    await stack.ok("DELETE", "/v1/users/ann")
    await sets_nothing_going(stack, bus, kept, again=True)
    await stack.stop("gateway")
    await stack.start("gateway")
    await sets_nothing_going(stack, bus, kept, again=True)
    await kept.store(charge_of(kept.run))
    await strays_are_gone(stack, bus)
    journal = JetStreamJournal(bus)
    assert await journal.tombstone("acme", kept.run)
    stream, _ = journal.locate("acme", kept.run)
    for position in await journal.buried("acme", kept.run):
        assert b"events" not in (await bus.stored(stream, seq=position)).data
    assert await spent(stack) < 1


async def test_a_runner_cannot_hurry_its_runs_removal(stack, bus, pool):
    await stack.up(echo())
    await ended_run(stack, bus, pool)
    async with gateway_pool(stack) as db:
        await db.execute("UPDATE runs SET finished_at = $1", LONG_AGO)  # Its runner's word.
        await eventually(lambda: is_settled(bus))
        assert await Reaper(bus, db)._reap_batch() == 0


@pytest.mark.parametrize("is_noted", [True, False], ids=["at once", "days later"])
async def test_a_reaped_run_is_not_brought_back_under_any_retention(
    stack, bus, pool, monkeypatch, is_noted
):
    await stack.up(echo())
    kept = await ended_run(stack, bus, pool)
    before = await spent(stack)
    for service in "ledger", "gateway":
        await stack.stop(service)
        await stack.start(service, storage=AT_ONCE)
    await listed(stack, 0)
    await sets_nothing_going(stack, bus, kept, again=True)
    await strays_are_gone(stack, bus)
    await stack.stop("gateway")
    if not is_noted:
        for module in "tailrace_gateway.lifetimes", "tailrace.bus.extent":
            monkeypatch.setattr(f"{module}.STORED_WITHIN", timedelta(milliseconds=100))
        async with gateway_pool(stack) as db:
            await db.execute("DELETE FROM removed_runs")
    await stack.start("gateway")
    await sets_nothing_going(stack, bus, kept, again=True)
    for again in True, False:
        await kept.store(charge_of(kept.run), again=again)
        await strays_are_gone(stack, bus)
        assert (await stack.http("GET", f"/v1/runs/{kept.run}")).status == 404
    assert await spent(stack) == before

    monkeypatch.setattr("tailrace_gateway.lifetimes.STORED_WITHIN", timedelta(days=1))
    same_task = {"id": kept.accepted.data.task_id, "user": "ann"}
    assert await stack.submit("echo", "Again.", **same_task) == kept.run
    assert (await stack.result(kept.run))["output"] == "Again."


async def test_what_follows_a_result_is_not_charged_published_or_kept(stack, bus, pool):
    await stack.up(echo())
    kept = await ended_run(stack, bus, pool)

    async def shown():
        return await stack.result(kept.run), await stack.events(kept.run), await spent(stack)

    before = await shown()
    progress = await bus.nc.subscribe(subjects.progress("acme", kept.run))
    await bus.flush()
    for _ in "this leader", "the next":
        await kept.store(charge_of(kept.run))
        await kept.store(charge_of(kept.run), again=True)
        await kept.store(replace(kept.ended.data, output="Forged."))
        for body in b"\xff", msgspec.json.encode(Record(0)):  # Damage, and a tombstone.
            await pool.store(kept.subject, body)
        await strays_are_gone(stack, bus)
        assert await shown() == before
        await stack.stop("gateway")
        await stack.start("gateway")
    for _ in range(progress.pending_msgs):  # A new leader may repeat the true ending.
        assert msgspec.json.decode((await progress.next_msg()).data) in before[1]
    assert (await stack.ok("POST", "/v1/ledger/verify", who="operator"))["ok"]

    await strays_are_gone(stack, bus)
    await stack.stop("gateway")
    await stack.start("gateway", storage=AT_ONCE)
    await listed(stack, 0)
    await strays_are_gone(stack, bus)
    assert await JetStreamJournal(bus).last("acme", kept.run) is None


async def test_a_charge_counts_if_its_hold_is_open_or_its_run_is(stack, bus, pool, postgres_url):
    await stack.up(echo(), without=["runner"])
    run = await stack.submit("echo", user="ann")
    async with Puller(pool, subjects.work_stream("default"), "default").listening() as puller:
        while not (messages := await puller.fetch(1)):
            pass
    permit_in_hand.set(msgspec.json.decode(messages[0].data, type=Wake).permit)
    journal = JetStreamJournal(pool)
    recorder = Recorder.over(journal, await journal.read("acme", run))
    for name in "lost", "late":
        hold = Hold(f"{run}.{name}", "acme", "ann", "echo", run, 9, 0, 99, "w", 2**40)
        assert (await Caller(pool, RESERVE)(hold)).decision == "granted"
    await stack.stop("ledger")
    db = await asyncpg.connect(postgres_url)
    await db.execute("DELETE FROM ledger.holds WHERE id = $1", f"{run}.lost")  # As a restore may.
    await db.close()

    result = result_of(recorder.state, "Done.")
    ordinals = count(recorder.state.ordinal + 1)

    async def store(*facts):
        stamped = [stamp(recorder.state, fact, "w", SYSTEM_CLOCK.now()) for fact in facts]
        events = [replace(e, ordinal=n, id=f"{run}.{n}") for e, n in zip(stamped, ordinals)]  # noqa: B905
        record = msgspec.json.encode(Record(recorder.position, events))
        recorder.position = await pool.store(journal.locate("acme", run)[1], record)

    await store(charge_of(run, "lost", "1"))
    await store(result, charge_of(run, "beside", "20"))
    await store(charge_of(run, "late", "300"), charge_of(run, "never held", "4000"))
    await store(charge_of(run, "late", "50000"))
    await index_catches_up(stack, bus)
    await stack.start("ledger")
    await strays_are_gone(stack, bus)
    usage = await stack.ok("GET", "/v1/usage")
    assert (usage["spent_usd"], usage["held_usd"]) == ("301.00", "0.00")
    assert (await stack.result(run))["output"] == "Done."


async def test_an_erasures_revision_stays_and_an_older_one_does_not_come_back(stack, bus, pool):
    await stack.up(echo())
    kept, journal = await ended_run(stack, bus, pool), JetStreamJournal(bus)
    stream, revisions = journal.locate("acme", kept.run)[0], []
    for output in "Scrubbed.", "Scrubbed again.":
        ended = replace(kept.ended, data=replace(kept.ended.data, output=output))
        head = await journal.head("acme", kept.run)
        position = await journal.revise([kept.accepted, *kept.between, ended], head)
        revisions.append((await bus.stored(stream, seq=position)).data)
    await pool.store(kept.subject, revisions[0])
    await strays_are_gone(stack, bus)
    assert (await stack.result(kept.run))["output"] == "Scrubbed again."


async def test_no_journal_is_removed_for_want_of_an_index(stack, bus):
    await stack.up(echo(), without=["runner"])
    run = await stack.submit("echo")
    await listed(stack, 1)
    await stack.stop("gateway")
    async with gateway_pool(stack) as db:
        await db.execute("DELETE FROM runs")
    await stack.start("gateway")
    result = await stack.ok("POST", f"/v1/runs/{run}/cancel")
    await strays_are_gone(stack, bus)
    assert await stack.result(run) == result


async def test_a_stray_is_not_judged_before_the_index_has_its_runs_end(stack, bus, pool):
    await stack.up(echo(), without=["runner"])
    run, journal = await stack.submit("echo", user="ann"), JetStreamJournal(bus)
    await index_catches_up(stack, bus)
    await stack.stop("gateway")
    recorder = Recorder.over(journal, await journal.read("acme", run))
    recorder.end(output="Done.")
    await recorder.commit()
    stream, subject = journal.locate("acme", run)
    stray = await pool.store(subject, b"\xff")
    await eventually(lambda: is_settled(bus))
    async with gateway_pool(stack) as db:
        # As a leader leaves it that dies between noting a suspect and saving its batch.
        partition = subjects.partition_of(run, bus.settings.storage.partitions)
        await note_suspects(db, [Appended(partition, stray, [], [])])
        assert await Strays(bus, db)._remove_batch() == 0
    await stack.start("gateway")
    await strays_are_gone(stack, bus)
    assert await bus.stored(stream, seq=stray) is None
    assert (await stack.result(run))["output"] == "Done."


async def test_a_tombstone_that_was_never_laid_costs_the_run_nothing(stack, bus, pool):
    await stack.up(echo())
    kept, journal = await ended_run(stack, bus, pool), JetStreamJournal(bus)
    before = await stack.result(kept.run)
    async with gateway_pool(stack) as db:
        with pytest.raises(Fenced):  # As when an erased user's waiting task has the same id.
            await Shredder(bus, db)._bury("acme", kept.run, after=0)
    await kept.store(replace(kept.ended.data, output="Forged."))
    await strays_are_gone(stack, bus)
    assert not await journal.tombstone("acme", kept.run)
    assert await stack.result(kept.run) == before

    ended = replace(kept.ended, data=replace(kept.ended.data, output="Scrubbed."))
    await journal.revise(
        [kept.accepted, *kept.between, ended], await journal.head("acme", kept.run)
    )
    await strays_are_gone(stack, bus)
    assert (await stack.result(kept.run))["output"] == "Scrubbed."


async def test_a_stray_does_not_undo_a_tombstone_that_has_just_been_laid(stack, bus, pool):
    await stack.up(echo())
    kept, journal = await ended_run(stack, bus, pool), JetStreamJournal(bus)
    async with gateway_pool(stack) as db:
        await Shredder(bus, db)._bury("acme", kept.run, await journal.head("acme", kept.run))
    await kept.store(replace(kept.ended.data, output="Forged."))
    await strays_are_gone(stack, bus)
    assert await journal.tombstone("acme", kept.run)


async def test_a_result_that_leaves_no_room_for_a_fence_holds_up_no_removal(stack, bus, pool):
    await stack.up(echo(), without=["runner"])
    run, journal = await stack.submit("echo", user="ann"), JetStreamJournal(bus)
    [entry] = await journal.read("acme", run)
    state = replay(entry.events)
    result = stamp(state, result_of(state, "Done."), "runner", SYSTEM_CLOCK.now())
    stream, subject = journal.locate("acme", run)
    body = msgspec.json.encode(Record(entry.position, [result]))
    await pool.store(subject, body.ljust(pool.nc.max_payload))
    stray = await pool.store(subject, b"\xff")
    await strays_are_gone(stack, bus)
    assert await bus.stored(stream, seq=stray) is None
    assert (await stack.result(run))["output"] == "Done."


def charge_of(run, hold="made-up", usd="5"):
    return ModelReplied(Reply("end", "Forged."), 1, Charge(f"{run}.{hold}", usd, "model", "m"))


async def spent(stack):
    return Decimal((await stack.ok("GET", "/v1/usage"))["spent_usd"])


async def strays_are_gone(stack, bus):
    await index_catches_up(stack, bus)
    async with gateway_pool(stack) as db:
        await eventually(lambda: db.fetchval("SELECT NOT EXISTS (SELECT FROM strays)"))


async def is_settled(bus):
    return await has_read(bus, await Caller(bus, SETTLED)(0), await journal_ends(bus))
