"""What one runner forges or damages fails its own run, and holds up no other."""

from datetime import UTC, datetime

import asyncpg
from msgspec.structs import replace

from tailrace import AgentRef, Waiting
from tailrace.bus.journal import JetStreamJournal
from tailrace.engine.children import child_id, delegation
from tailrace.models.scripted import call
from tailrace.recorder import Recorder
from tailrace_gateway import idle_parents
from tailrace_gateway.trees import Trees
from tailrace_schemas.conversation import Usage
from tailrace_schemas.facts import Child, RunResult
from tailrace_schemas.spending import Share
from tests.gateway.kit import Gate, echo, listed
from tests.gateway.travel import Travel, scripted


async def recorder_of(bus, run):
    journal = JetStreamJournal(bus)
    return Recorder.over(journal, await journal.read("acme", run))


async def test_a_child_that_no_honest_runner_asks_for_is_never_begun(stack, bus):
    gate = Gate()
    await stack.up(gate.agent(), echo())
    victim = await stack.submit("held")
    forgeries = [
        ({"run": victim}, None),
        ({}, f"{victim}.{victim}"),
        ({"deadline": datetime(2030, 1, 1)}, None),  # noqa: DTZ001
        ({"deadline": datetime(1, 1, 1, tzinfo=UTC)}, None),
        ({"model": "smart"}, None),
        ({"as_text": True}, None),
    ]
    runs = [await stack.submit("held") for _ in forgeries]
    await gate.reached(1 + len(runs))
    for run, (changes, share) in zip(runs, forgeries, strict=True):
        recorder = await recorder_of(bus, run)
        child = replace(Child(child_id(recorder.state, None, 0), "echo", "Hi."), **changes)
        requested, released = delegation(recorder.state, [child])
        recorder.close_loose_ends()
        recorder.record(replace(requested, share=Share(share, "1")) if share else requested)
        recorder.record(released)
        await recorder.commit()
    gate.open()
    for run in runs:
        await stack.result(run)
        [told] = (await recorder_of(bus, run)).state.child_results.values()
        assert told.error.code == "forbidden"
    assert (await stack.result(victim))["output"] == "Done."
    await listed(stack, 1 + len(runs), children="true")


async def tree_with_a_held_child(stack):
    travel, gate = Travel(), Gate()
    turns = call("book", what="inn"), call("held", input="Go.")
    await stack.up(travel.agent(*turns, tools=[gate.agent()]))
    run = await stack.submit("travel")
    await gate.reached()
    [child] = await listed(stack, 1, parent=run)
    return travel, run, child["run_id"]


async def test_a_parent_is_cancelled_and_undone_although_its_child_is_unreadable(stack, bus):
    travel, run, child = await tree_with_a_held_child(stack)
    await bus.store(JetStreamJournal(bus).locate("acme", child)[1], b"junk")
    await stack.ok("POST", f"/v1/runs/{run}/cancel")
    assert (await stack.result(run))["status"] == "cancelled"
    assert travel.log == ["book inn", "cancel INN"]


async def test_a_child_that_claims_any_cost_leaves_its_parent_a_result(stack, bus):
    _, run, child = await tree_with_a_held_child(stack)
    recorder = await recorder_of(bus, child)
    task, cost = recorder.state.accepted.task_id, "999999999.999999999"
    recorder.record(
        RunResult(child, task, "completed", "", None, (), None, Usage(), cost, parent=run)
    )
    await recorder.commit()
    assert (await stack.result(run))["error"]["code"] == "budget_exceeded"


async def test_a_parent_is_looked_at_again_after_a_read_that_lagged(stack, monkeypatch):
    reconcile, looks = Trees.reconcile, []

    async def every_other_time(trees, *run):
        looks.append(run)
        if len(looks) % 2 == 0:
            await reconcile(trees, *run)

    monkeypatch.setattr(Trees, "reconcile", every_other_time)
    monkeypatch.setattr(idle_parents, "_REST_SECONDS", 0.3)
    await stack.up(scripted("boss", call("echo", input="Hi."), tools=[AgentRef("echo")]), echo())
    assert (await stack.result(await stack.submit("boss")))["output"] == "Hi."


async def test_overdue_runs_that_cannot_be_read_keep_no_other_waiting(stack, postgres_url):
    travel, pay = Travel(), call("pay", amount=1)
    await stack.up(travel.agent(pay, waiting=Waiting(close=0.1), name="brief"), travel.agent(pay))
    db = await asyncpg.connect(postgres_url, server_settings={"search_path": "gateway"})
    await db.execute(
        """
        INSERT INTO runs (id, tenant, pool, status, stage, due_at, deadline)
        SELECT 'run_' || md5(n::text), 'globex', 'default', 'waiting', 'asking',
            CASE WHEN n % 2 = 0 THEN 'epoch'::timestamptz END,
            CASE WHEN n % 2 = 1 THEN 'epoch'::timestamptz END
        FROM generate_series(1, 1000) n
        """
    )
    await db.close()
    brief, timed = await stack.submit("brief"), await stack.submit("travel", timeout=2)
    await stack.reaches(brief, "completed")
    await stack.reaches(timed, "failed")
    assert "nobody answered" in (await stack.result(brief))["output"]
    assert (await stack.result(timed))["error"]["code"] == "deadline_exceeded"
