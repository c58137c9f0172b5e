"""A seal never lapses, but what is appended with it after a run's end sets nothing going."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from msgspec.structs import replace

from tailrace.bus.calls import Caller
from tailrace.bus.cursors import has_read
from tailrace.bus.feed import journal_ends
from tailrace.bus.journal import JetStreamJournal, Record
from tailrace.bus.remote import SETTLED
from tailrace.engine.children import child_id, delegation
from tailrace.engine.fold import replay, stamp
from tailrace.engine.learning import extraction_id
from tailrace.postgres import load_cursors
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.reaper import Reaper
from tailrace_schemas import subjects
from tailrace_schemas.facts import Child, RunReleased
from tests.gateway.kit import echo, listed, stored
from tests.memory.conftest import provider, settings_overrides  # noqa: F401
from tests.support.deliveries import gateway_pool
from tests.support.waiting import eventually

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


class Kept:
    """What a runner can keep of a run, and store on its subject with no fence."""

    @classmethod
    async def of(cls, bus, run):
        kept, journal = cls(), JetStreamJournal(bus)
        entries = await journal.read("acme", run)
        stream, kept.subject = journal.locate("acme", run)
        kept.bus, kept.run = bus, run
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
            first = (await JetStreamJournal(self.bus).read("acme", self.run))[0]
            record = Record(first.position, record.events[1:])
        await self.bus.store(self.subject, msgspec.json.encode(record))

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


async def ended_run(stack, bus):
    run = await stack.submit("echo", user="ann")
    await stack.result(run)
    await index_catches_up(stack, bus)
    return await Kept.of(bus, run)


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
async def test_an_ended_run_stays_ended_under_any_leader(stack, bus, again, monkeypatch):
    await stack.up(echo())
    kept = await ended_run(stack, bus)
    await sets_nothing_going(stack, bus, kept, again=again)
    await stack.stop("gateway")
    await stack.start("gateway")
    await sets_nothing_going(stack, bus, kept, again=again)
    monkeypatch.setattr("tailrace_gateway.lifetimes._REMEMBERED", 0)
    await sets_nothing_going(stack, bus, await ended_run(stack, bus), again=again)


async def test_another_runs_result_cannot_have_an_ended_run_begin_a_child(stack, bus):
    await stack.up(echo())
    kept = await ended_run(stack, bus)
    await sets_nothing_going(stack, bus, kept, again=False)
    await stack.stop("runner")
    live, journal = await stack.submit("echo", user="ann"), JetStreamJournal(bus)
    [entry] = await journal.read("acme", live)
    state = replay(entry.events)
    result = replace(kept.ended.data, run_id=live, task_id=state.accepted.task_id, parent=kept.run)
    await journal.append([stamp(state, result, "runner", SYSTEM_CLOCK.now())], entry.position)
    await stack.start("runner")
    await ended_run(stack, bus)
    assert await journal.last("acme", child_id(kept.state, None, 0)) is None


async def test_an_erased_run_is_not_brought_back(stack, bus):
    await stack.up(echo())
    await stack.start("memory")
    kept = await ended_run(stack, bus)
    await stack.ok("DELETE", "/v1/users/ann")
    await sets_nothing_going(stack, bus, kept, again=True)
    await stack.stop("gateway")
    await stack.start("gateway")
    await sets_nothing_going(stack, bus, kept, again=True)


async def test_a_run_is_reaped_only_once_its_acceptance_is_too_old_to_repeat(
    stack, bus, monkeypatch
):
    await stack.up(echo())
    kept = await ended_run(stack, bus)
    async with gateway_pool(stack) as pool:
        await pool.execute("UPDATE runs SET finished_at = $1", LONG_AGO)  # Its runner's word.
        await eventually(lambda: is_settled(bus))
        assert await Reaper(bus, pool)._reap_batch() == 0

    brief = timedelta(seconds=1)
    monkeypatch.setattr("tailrace_gateway.lifetimes._SHORTEST_TRACE", brief)
    await stack.stop("gateway")
    await stack.start("gateway", storage={"retention_days": brief / timedelta(days=1)})
    await listed(stack, 0)
    await sets_nothing_going(stack, bus, kept, again=True)


async def is_settled(bus):
    return await has_read(bus, await Caller(bus, SETTLED)(0), await journal_ends(bus))
