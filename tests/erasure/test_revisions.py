"""A revision is the gateway's alone, takes no one else's words, and costs little for each run."""

import asyncio
import json

import asyncpg
import msgspec
import pytest
from msgspec.structs import replace
from pydantic import BaseModel

from tailrace import Agent, Memory, ask_person
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.records import Forged, Record
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import Fenced
from tailrace_gateway.copies import Copies
from tailrace_gateway.deliveries import Outgoing
from tailrace_gateway.exposure import Exposure
from tailrace_gateway.revising import Revising
from tailrace_gateway.shredder import Shredder
from tailrace_gateway.strays import Strays
from tests.erasure.searching import ADA
from tests.erasure.test_others_runs import (  # noqa: F401
    ASK,
    SECRET,
    Office,
    acme,
    outline,
    steps,
    traces,
)
from tests.gateway.kit import echo, listed
from tests.gateway.travel import decide, pending, scripted
from tests.identity.test_ended_runs import (  # noqa: F401
    Kept,
    ended_run,
    index_catches_up,
    is_settled,
    pool,
    spent,
    strays_are_gone,
)
from tests.support.deliveries import gateway_pool
from tests.support.waiting import eventually

# ruff: noqa: F811


async def answered(stack, agent, task, answer=SECRET, by=ADA, times=1):
    run = await stack.submit(agent, task, user="bob")
    for _ in range(times):
        [asked] = await pending(stack, run=run)
        assert (await decide(stack, asked, "answer", answer=answer, user=by)).status == 200
    await stack.result(run)
    return run


def calls_of(monkeypatch, owner, name):
    real, made = getattr(owner, name), []

    async def counted(*arguments):
        answer = await real(*arguments)
        made.append(arguments)
        return answer

    monkeypatch.setattr(owner, name, counted)
    return made


async def test_a_pool_can_neither_sign_a_revision_nor_alter_one(stack, bus, pool):
    await stack.up(echo())
    kept, journal = await ended_run(stack, bus, pool), JetStreamJournal(bus)
    head = await journal.head("acme", kept.run)
    position = await journal.revise([kept.accepted, *kept.between, kept.ended], head)
    stream, _ = journal.locate("acme", kept.run)
    true = msgspec.json.decode((await bus.stored(stream, seq=position)).data, type=Record)
    await strays_are_gone(stack, bus)
    before = await stack.result(kept.run), await spent(stack)

    ended = replace(kept.ended, data=replace(kept.ended.data, output="Forged."))
    altered = [kept.accepted, *kept.between, ended]
    for forgery in (
        replace(true, events=altered),
        replace(true, previous=position),
        replace(true, previous=position, events=altered, revision=true.signature),
        replace(true, previous=position, events=altered, revision="é"),
    ):
        body = msgspec.json.encode(forgery)
        with pytest.raises(Forged, match="not the gateway's"):
            await journal.events_in("acme", kept.run, body)
        await pool.store(kept.subject, body)
    await strays_are_gone(stack, bus)
    assert (await stack.result(kept.run), await spent(stack)) == before


@pytest.mark.parametrize("stray", ["another result", "a revision", "a tombstone", "noted too"])
async def test_what_follows_a_runs_end_is_not_signed_and_does_not_cost_the_run(
    stack, bus, pool, acme, traces, monkeypatch, stray
):
    may_judge, judge = asyncio.Event(), Strays._judge

    async def slowly(*arguments):
        await may_judge.wait()
        await judge(*arguments)

    monkeypatch.setattr(Strays, "_judge", slowly)
    await stack.up(Office().agent)
    await stack.start("memory")
    run = await answered(stack, "office", steps(ASK))
    await index_catches_up(stack, bus)
    before, kept = await outline(stack, run), await Kept.of(bus, pool, run)
    if stray == "noted too":  # As when an erased user's waiting task had the same id.
        async with gateway_pool(stack) as db:
            with pytest.raises(Fenced):
                await Shredder(bus, db)._bury("acme", run, after=0)
    if stray in ("another result", "noted too"):
        await kept.store(replace(kept.ended.data, output="Forged."))
    else:
        record = Record(kept.began, [kept.ended], revision="mine")
        await pool.store(
            kept.subject, msgspec.json.encode(Record(0) if "tomb" in stray else record)
        )

    looks = calls_of(monkeypatch, Revising, "_is_clean")
    erasing = asyncio.create_task(acme.erase_user(ADA))
    await eventually(lambda: looks)
    may_judge.set()
    await erasing

    assert (await stack.result(run))["output"] == "(erased)."
    assert await outline(stack, run) == before and await traces() == set()


async def test_a_run_is_not_taken_for_gone_when_a_stray_tombstone_goes_as_it_is_read(
    stack, bus, pool, acme, traces, monkeypatch
):
    may_judge, judge, tombstone = asyncio.Event(), Strays._judge, JetStreamJournal.tombstone

    async def slowly(*arguments):
        await may_judge.wait()
        await judge(*arguments)

    async def once_it_has_gone(journal, tenant, asked):
        if asked == run:
            may_judge.set()
            await eventually(lambda: journal.last(tenant, run))
        return await tombstone(journal, tenant, asked)

    monkeypatch.setattr(Strays, "_judge", slowly)
    await stack.up(Office().agent)
    await stack.start("memory")
    run = await answered(stack, "office", steps(ASK))
    await index_catches_up(stack, bus)
    await pool.store((await Kept.of(bus, pool, run)).subject, msgspec.json.encode(Record(0)))
    monkeypatch.setattr(JetStreamJournal, "tombstone", once_it_has_gone)

    await acme.erase_user(ADA)

    assert (await stack.result(run))["output"] == "(erased)."
    assert await traces() == set()


async def test_a_stray_tombstone_does_not_pass_for_the_erasures_own(
    stack, bus, pool, acme, monkeypatch
):
    may_judge, judge, buried = asyncio.Event(), Strays._judge, JetStreamJournal.buried
    judged = []

    async def slowly(*arguments):
        await may_judge.wait()
        await judge(*arguments)
        judged.append(arguments)

    async def once_it_is_judged(*arguments):
        may_judge.set()
        await eventually(lambda: judged)
        return await buried(*arguments)

    monkeypatch.setattr(Strays, "_judge", slowly)
    monkeypatch.setattr(JetStreamJournal, "buried", once_it_is_judged)
    await stack.up(echo())
    await stack.start("memory")
    run = await stack.submit("echo", user=ADA)
    await stack.result(run)
    await index_catches_up(stack, bus)
    await pool.store((await Kept.of(bus, pool, run)).subject, msgspec.json.encode(Record(0)))

    await acme.erase_user(ADA)

    journal = JetStreamJournal(bus)
    assert await journal.tombstone("acme", run) and await buried(journal, "acme", run) == []


@pytest.mark.parametrize("name", ["a", "the"])
async def test_a_name_that_is_a_word_takes_no_one_elses(stack, acme, name):
    offer = "Shall we hand the parcel to a carrier at dawn"
    asking = call("ask_person", question=offer)
    await stack.up(scripted("clerk", asking, f"Yes: {offer}.", tools=[ask_person()]))
    await stack.start("memory")
    run = await answered(stack, "clerk", "Ask the desk.", answer=offer, by=name)

    assert (await acme.erase_user(name)).removed.runs_revised == 1

    assert (await stack.result(run))["output"] == f"Yes: {offer}."
    *_, closed = (e["data"] for e in await stack.events(run) if "decided_by" in e["data"])
    assert (closed["decided_by"], closed["note"]) == ("(erased) (tenant:acme)", "(erased)")


class Verdict(BaseModel):
    refunded: bool


async def test_a_childs_typed_output_keeps_a_field_whose_name_she_said(stack, acme):
    clerk = scripted("clerk", '{"refunded":true}', output=Verdict)
    turns = call(ASK[0], **ASK[1]), call("clerk", input="Decide.")
    await stack.up(scripted("boss", *turns, tools=[ask_person(), clerk.as_tool()]))
    await stack.start("memory")
    await answered(stack, "boss", "Ask.", answer="Refunded")
    [child] = await listed(stack, 1, agent="clerk", children="true")
    await acme.erase_user(ADA)
    assert (await stack.result(child["run_id"]))["output"] == {"refunded": True}


async def test_no_scan_is_repeated_for_each_run_or_each_approval(stack, acme, traces, monkeypatch):
    def script(request):
        told = [each.content for each in request.messages if hasattr(each, "content")]
        return call(ASK[0], **ASK[1]) if len(told) < 3 else told[-1]

    await stack.up(
        Agent("noter", model=ScriptedModel(script), tools=[ask_person()], memory=Memory())
    )
    await stack.start("memory")
    for _ in range(4):
        await answered(stack, "noter", "Ask.", times=3)
    scans = calls_of(monkeypatch, Exposure, "add_readers")
    reads, make = [], Copies.__init__

    def watched(copies, *arguments):
        make(copies, *arguments)
        reads.append(calls_of(monkeypatch, copies._journal, "read"))

    monkeypatch.setattr(Copies, "__init__", watched)
    await acme.erase_user(ADA)

    assert await traces() == set()
    assert len(scans) == 2 and max(map(len, reads)) == 4


async def test_a_ledger_that_reads_the_journal_afresh_counts_a_revised_run_once(
    stack, bus, acme, postgres_url
):
    await stack.up(Office().agent)
    await stack.start("memory")
    await answered(stack, "office", steps(ASK))
    await acme.erase_user(ADA)
    before = await spent(stack)
    for lost in "ledger.cursors", "ledger.cursors, ledger.entries, ledger.daily, ledger.balances":
        await stack.stop("ledger")
        db = await asyncpg.connect(postgres_url)
        await db.execute(f"TRUNCATE {lost}")
        await db.close()
        await stack.start("ledger")
        await eventually(lambda: is_settled(bus))
        assert await spent(stack) == before > 0
        assert (await stack.ok("POST", "/v1/ledger/verify", who="operator"))["ok"]


async def test_an_unsent_event_keeps_a_status_that_she_said(stack, acme):
    await stack.up(Office().agent)
    await stack.start("memory")
    run = await answered(stack, "office", steps(ASK), answer="Completed")
    unsent = Outgoing("", json.dumps((await stack.events(run))[-1]).encode(), endpoint="shop")
    async with gateway_pool(stack) as db:
        await db.execute(
            "INSERT INTO deliveries (tenant, id, kind, user_id, run, lane, destination, request,"
            " status, finished_at)"
            " VALUES ('acme', 'm', 'k', 'bob', $1, '', '', $2, 'failed', now())",
            *(run, msgspec.msgpack.encode(unsent)),
        )
        await acme.erase_user(ADA)
        stored = await db.fetchval("SELECT request FROM deliveries")

    event = json.loads(msgspec.msgpack.decode(stored, type=Outgoing).body)
    assert (event["type"], event["data"]["status"]) == ("tailrace.run.completed.v1", "completed")
    assert "Completed" in unsent.body.decode()
    assert "Completed" not in json.dumps(event)
