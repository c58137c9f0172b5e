"""Back up, go on working, lose everything, and restore."""

import asyncio
import json
import re
from collections import Counter
from itertools import count

import asyncpg
import pytest

from tailrace import Agent, Client, Memory, ToolContext, hand_off, tool
from tailrace.bus import connect
from tailrace.driver.restored import MAY_BE_A_REPEAT
from tailrace.models.scripted import ScriptedModel, call
from tailrace_cli.backup import saving
from tailrace_cli.backup.saving import back_up
from tailrace_gateway.deliveries import Deliveries, Outgoing
from tailrace_schemas import names, subjects
from tailrace_schemas.conversation import Reply
from tests.backup.kit import ledger_agrees, restore, resume
from tests.support.servers import TOKENS
from tests.support.stack import STRUCTURED, task_event
from tests.support.waiting import eventually
from tests.webhooks.kit import from_standard, send, ticket


class World:
    """What the agents write to. It outlives the deployment, and honours no key."""

    def __init__(self):
        self.writes = Counter()
        self.keys = []
        self.gate, self.at_gate = asyncio.Event(), 0

        @tool(trusted=True, key=lambda what: what)
        async def pay(ctx: ToolContext[None], what: str) -> str:
            """Pay."""
            self.writes[what] += 1
            self.keys.append(ctx.idempotency_key)
            return "Paid."

        @pay.authorize
        def may_pay(what: str) -> bool:
            return True

        @pay.undo
        async def refund(what: str) -> None:
            self.writes[f"undo of {what}"] += 1

        @tool(effect="irreversible")
        async def sign(what: str) -> str:
            """Sign."""
            self.writes[what] += 1
            return "Signed."

        def agent(name, *turns, tools=(pay,), **options):
            """A turn is a function of what the task asks for. None holds the next one back."""

            async def script(request):
                what = re.search(r"<(.*?)>", request.messages[0].text)[1]
                step = sum(isinstance(each, Reply) for each in request.messages)
                said = [n for n, turn in enumerate(turns) if turn is not None][step]
                if said and turns[said - 1] is None:
                    self.at_gate += 1
                    await self.gate.wait()
                return turns[said](what)

            return Agent(name, model=ScriptedModel(script), tools=tools, **options)

        def paying(what):
            return call("pay", what=what)

        def done(what):
            return f"Done with {what}."

        def refusing(_):
            return Reply("refused")

        def delegating(what):
            return call("payer", input=f"<{what}>")

        def handing(what):
            return call("hand_off", agent="payer", note=f"<{what}>")

        payer = agent("payer", paying, done, description="Pays.")
        self.agents = [
            payer,
            agent("slow", None, paying, done),
            agent("parent", None, delegating, done, tools=[payer]),
            agent("regretful", paying, None, refusing),
            agent("signer", lambda what: call("sign", what=what), done, tools=[sign]),
            agent("lead", None, handing, done, tools=[hand_off()]),
            agent("diarist", paying, done, memory=Memory(scope="user", tokens=0)),
        ]

    async def have_at_gate(self, number):
        await eventually(lambda: self.at_gate == number)


@pytest.fixture
def world():
    return World()


async def approvals(stack, number):
    async def listed():
        found = (await stack.ok("GET", "/v1/approvals"))["approvals"]
        assert len(found) == number, [each["arguments"] for each in found]
        return found

    return await eventually(listed)


async def decide(stack, approval, decision):
    await stack.ok("POST", f"/v1/approvals/{approval['id']}", {"decision": decision})


async def all_runs(stack):
    return (await stack.ok("GET", "/v1/runs", limit=1000, children="true"))["runs"]


async def test_no_work_from_before_a_restore_writes_again_without_a_person(
    stack, second, world, folder
):
    await stack.up(*world.agents)
    client = Client(stack.url, TOKENS["acme"])
    await stack.submit("slow", "<running>")
    await stack.submit("parent", "<child>")
    regretted = await stack.submit("regretful", "<booking>")
    room = await client.rooms.create(["lead", "payer"], {"ann": "owner"}, lead="lead")
    await client.rooms.post(room.id, "<hand-off>", user="ann")
    await world.have_at_gate(4)
    await stack.submit("signer", "<approved>")
    await stack.submit("signer", "<pending>")
    asked = {each["arguments"]["what"]: each for each in await approvals(stack, 2)}
    for agent in ("signer", "payer"):
        await stack.ok("POST", "/v1/switches", {"agent": agent}, who="operator")
    await decide(stack, asked["approved"], "approve")
    await stack.submit("payer", "<queued>")
    await client.schedules.put("later", "payer", "<schedule>", delay=2)
    await stack.stop("guardrail")  # So that nothing passes intake.
    event = json.dumps(task_event("payer", "<intake>")).encode()
    await (await stack.nats()).jetstream().publish(subjects.TASKS, event, headers=STRUCTURED)
    assert (await send(stack, "tickets", from_standard(ticket("<webhook>")))).status < 300
    await client.aclose()

    await back_up(stack.settings, folder)
    await stack.start("guardrail")
    world.gate.set()
    for agent in ("signer", "payer"):
        await stack.ok("DELETE", "/v1/switches", who="operator", agent=agent)
    await decide(stack, asked["pending"], "approve")
    since = {"running", "child", "undo of booking", "hand-off", "approved", "pending", "queued"}
    since |= {"schedule", "intake", "webhook"}
    once = Counter({*since, "booking"})
    await eventually(lambda: world.writes == once)
    await stack.down()

    await restore(second, folder)
    await second.up(*world.agents)
    switches = (await second.ok("GET", "/v1/switches", who="operator"))["switches"]
    assert [each["agent"] for each in switches] == ["signer", "payer", None]
    fresh = await second.submit("slow", "<new>")
    assert (await second.view(fresh))["status"] == "queued"
    for agent in ("signer", "payer"):
        await second.ok("DELETE", "/v1/switches", who="operator", agent=agent)
    await resume(second)

    asked = {
        ("undo of " if each["tool"] != "pay" and each["run_id"] == regretted else "")
        + each["arguments"]["what"]: each
        for each in await approvals(second, len(since))
    }
    assert asked.keys() == since
    assert all(each["why"].startswith(MAY_BE_A_REPEAT) for each in asked.values())
    assert (await second.result(fresh))["status"] == "completed"
    assert world.writes == once + Counter(["new"])

    again = {"queued", "approved", "undo of booking"}
    for what, approval in asked.items():
        await decide(second, approval, "approve" if what in again else "deny")
    for approval in asked.values():
        await second.result(approval["root"])
    assert world.writes == once + Counter(["new", *again])
    assert [e["status"] for e in (await second.result(regretted))["effects"]] == ["undone"]
    await ledger_agrees(second)


async def test_after_a_backup_under_load_journals_ledger_and_memory_agree(
    stack, second, world, folder, monkeypatch
):
    await stack.up(*world.agents)
    await stack.start("memory")
    await stack.ok("PUT", "/v1/budgets", {"scope": "user", "name": "ann", "usd": "100"})
    await stack.ok("PUT", "/v1/consumers/shop", {})
    world.gate.set()
    accepted, finished, numbers = {}, [], count()

    async def keep_submitting():
        while True:
            what = f"order {(number := next(numbers))}"
            agent = ("diarist", "parent")[number % 2]
            accepted[run := await stack.submit(agent, f"<{what}>", user="ann")] = what
            await stack.result(run)
            finished.append(run)

    async def save_with_work_between(bus, name, *rest):
        if name.startswith(("JOURNAL", "KV_KEYS")):
            so_far = len(finished)
            await eventually(lambda: len(finished) > so_far + 1)
        return await save_stream(bus, name, *rest)

    save_stream = saving.save_stream
    monkeypatch.setattr(saving, "save_stream", save_with_work_between)
    load = [asyncio.create_task(keep_submitting()) for _ in range(8)]
    await eventually(lambda: len(finished) >= 8)
    consumer = await (await stack.nats()).jetstream().pull_subscribe_bind("shop", "RESULTS_acme")
    read = set()
    for message in await consumer.fetch(3):
        await message.ack_sync()
        read.add(json.loads(message.data)["data"]["run_id"])
    before = set(accepted)
    await back_up(stack.settings, folder)
    for each in load:
        each.cancel()
    await asyncio.wait(load)
    await stack.down()
    written = world.writes.copy()

    restored = await restore(second, folder)
    assert restored.unfinished_runs and not restored.unreadable_runs
    await second.up(*world.agents)
    await second.start("memory")
    await resume(second)

    async def all_have_ended():
        for approval in (await second.ok("GET", "/v1/approvals"))["approvals"]:
            await decide(second, approval, "deny")
        runs = await all_runs(second)
        for run in runs:
            if run["status"] == "outcome_unknown":
                await second.http("POST", f"/v1/runs/{run['run_id']}/resolve", {"outcome": "fail"})
        usage = await second.ok("GET", "/v1/usage")
        has_ended = all(run["status"] in ("completed", "failed") for run in runs)
        return has_ended and not float(usage["held_usd"]) and runs

    runs = await eventually(all_have_ended, interval=0.2)
    assert world.writes == written
    roots = {run["run_id"]: run for run in runs if not run.get("parent")}
    assert before < roots.keys()
    for run in roots:  # A parent has the answer to its own question, and no other.
        result = await second.result(run)
        assert result["status"] == "failed" or result["output"] == f"Done with {accepted[run]}."
    verdict = await ledger_agrees(second)
    assert verdict["entries"] == verdict["charges"] > 0

    db = await asyncpg.connect(second.settings.postgres_url.get_secret_value())
    episodes = Counter(run for (run,) in await db.fetch("SELECT run FROM memory.memories"))
    await db.close()
    diarists = [r for r in roots.values() if (r["agent"], r["status"]) == ("diarist", "completed")]
    assert {episodes[run["run_id"]] for run in diarists} == {1}
    async with Client(second.url, TOKENS["acme"]) as client:
        assert await client.memory(user="ann").recall("order 0")

    consumer = await (await second.nats()).jetstream().pull_subscribe_bind("shop", "RESULTS_acme")
    delivered = set()
    while delivered != roots.keys() - read:
        for message in await consumer.fetch(100, timeout=10):
            delivered.add(json.loads(message.data)["data"]["run_id"])
        assert not delivered & read


@pytest.mark.no_replay("The same ids are used before and after the restore.")
async def test_a_business_key_holds_only_if_the_backup_has_it(stack, second, world, folder):
    await stack.up(*world.agents)
    await stack.result(await stack.submit("payer", "<early>"))
    await back_up(stack.settings, folder)
    await stack.result(await stack.submit("payer", "<late>"))
    await stack.down()

    await restore(second, folder)
    await second.up(*world.agents)
    await resume(second)
    for what in ("<early>", "<late>"):
        await second.result(await second.submit("payer", what))
    assert world.writes == {"early": 1, "late": 2}
    assert world.keys[1] == world.keys[2]  # So the receiver can still tell.


@pytest.mark.no_replay("The same ids are used before and after the restore.")
@pytest.mark.parametrize("copied_first", ["parent", "child"])
async def test_a_tree_whose_partitions_are_of_different_moments(
    stack, second, world, folder, monkeypatch, copied_first
):
    """The parent has yet to ask for its child, or has heard from one that has yet to end."""
    await stack.up(*world.agents)
    await stack.ok("POST", "/v1/switches", {"agent": "payer"}, who="operator")
    run = await _parent_apart_from_its_child(stack, world, holds=copied_first == "parent")
    own = f"JOURNAL_{subjects.partition_of(run, 4)}"
    save_stream, early = saving.save_stream, {}

    async def save_in_two_goes(bus, name, *rest):
        if name == "JOURNAL_0":
            for each in (f"JOURNAL_{n}" for n in range(4)):
                if (each == own) == (copied_first == "parent"):
                    early[each] = await save_stream(bus, each, *rest)
            world.gate.set()
            await stack.ok("DELETE", "/v1/switches", who="operator", agent="payer")
            await stack.result(run)
        return early.get(name) or await save_stream(bus, name, *rest)

    monkeypatch.setattr(saving, "save_stream", save_in_two_goes)
    await back_up(stack.settings, folder)
    await stack.down()

    await restore(second, folder)
    await second.up(*world.agents)
    child = _child_of(run)
    if copied_first == "parent":
        assert (await second.http("GET", f"/v1/runs/{child}")).status == 404
        await resume(second)
        [asked] = await approvals(second, 1)
        assert asked["run_id"] == child
    else:
        assert (await second.result(child))["output"] == "Done with tree."
    assert world.writes == {"tree": 1}


def _child_of(run):
    return names.run_id("child", run, "1", "0", "0")


async def _parent_apart_from_its_child(stack, world, holds):
    def is_apart(task):
        run = names.run_id("acme", "/tests", task)
        return subjects.partition_of(run, 4) != subjects.partition_of(_child_of(run), 4)

    run = await stack.submit("parent", "<tree>", id=next(filter(is_apart, map(str, count()))))
    await world.have_at_gate(1)
    if not holds:
        world.gate.set()

        async def child_is_there():
            return len(await all_runs(stack)) == 2

        await eventually(child_is_there)
    return run


async def test_new_streams_and_tables_are_found_and_outgoing_webhooks_are_held(
    stack, second, folder
):
    await stack.up(without=["runner"])
    await stack.down()
    async with connect(stack.settings, "test") as bus:
        await bus.api("STREAM.CREATE.NOVEL", {"name": "NOVEL", "subjects": ["novel"]})
        await bus.store("novel", b"kept")
        # Cursors name sequences, so one whose last messages are gone must not use theirs again.
        await bus.api("STREAM.CREATE.REAPED", {"name": "REAPED", "subjects": ["reaped.*"]})
        await bus.api("STREAM.CREATE.EMPTIED", {"name": "EMPTIED", "subjects": ["emptied"]})
        for subject in ("reaped.a", "reaped.b", "reaped.b", "emptied", "emptied"):
            await bus.store(subject, b"old")
        await bus.api("STREAM.PURGE.REAPED", {"filter": "reaped.b"})
        await bus.api("STREAM.PURGE.EMPTIED")
    url, session = stack.settings.postgres_url.get_secret_value(), {"search_path": "gateway"}
    async with asyncpg.create_pool(url, min_size=0, server_settings=session) as pool:
        owed = Outgoing(stack.url, b"")
        await Deliveries(pool).enqueue("acme", "msg_1", owed, kind="result", user=None, run=None)
        tables = await pool.fetch(
            "SELECT schemaname, tablename FROM pg_tables"
            " WHERE schemaname NOT IN ('pg_catalog', 'information_schema')"
        )

    made = await back_up(stack.settings, folder)
    assert {(s.name, t.name) for s in made.schemas for t in s.tables} == set(map(tuple, tables))
    streams = {stream.name for stream in made.streams}
    assert {"KV_SEAL", "KV_KEYS", "OBJ_PAYLOADS"} < streams and "OBJ_TRANSIT" not in streams
    assert (await restore(second, folder)).held_deliveries == 1
    async with connect(second.settings, "test") as bus:
        assert (await bus.stored("NOVEL", seq=1)).data == b"kept"
        assert [await bus.store(each, b"new") for each in ("reaped.b", "emptied")] == [4, 3]
