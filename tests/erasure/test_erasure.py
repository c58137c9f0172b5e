"""A marker goes in by every path, and after an erasure is found by none."""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from urllib.parse import quote

import asyncpg
import pytest

from tailrace import Agent, Client, ToolContext, tool
from tailrace.bus.calls import Caller
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.remote import RESERVE
from tailrace.config import Price
from tailrace.engine.state import RunState
from tailrace.errors import AccessDenied, Conflict, RequestError
from tailrace.memory.memory_remote import RemoteMemories
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import Fenced
from tailrace.recorder import Recorder
from tailrace_gateway.shredder import Shredder
from tailrace_memory.store_embedded import EmbeddedQdrant
from tailrace_schemas import facts
from tailrace_schemas.erasure import Removed
from tailrace_schemas.remembering_calls import SetProfile, Write
from tailrace_schemas.retrieval_calls import Scope
from tailrace_schemas.spending import Hold
from tests.erasure.searching import (
    ADA,
    MARK,
    analyze,
    in_files,
    in_nats,
    in_postgres,
    in_statistics,
    journals,
    overwritten,
)
from tests.gateway.kit import Gate, echo, intake_drains, listed, publish, stored
from tests.gateway.test_children import delegating  # noqa: F401
from tests.support.servers import OPERATOR_TOKEN, TOKENS
from tests.support.stack import task_event
from tests.support.waiting import eventually

KEPT = "zqkept"
PRICE = Price(input="3", output="15")
ERASE_ADA = f"/v1/users/{quote(ADA)}"
LARGE = 800 << 10


@dataclass
class Shop:
    refunded: list = field(default_factory=list)

    def agent(self):
        @tool(key=lambda order: order)
        async def refund(ctx: ToolContext[None], order: str) -> str:
            """Refund an order."""
            self.refunded.append(order)
            return f"Refunded to {ctx.user}."

        def script(request):
            last = request.messages[-1]
            return call("refund", order=last.text) if len(request.messages) == 1 else last.content

        return Agent("shop", model=ScriptedModel(script, price=PRICE), tools=[refund])


@pytest.fixture
async def acme(stack):
    async with Client(stack.url, TOKENS["acme"], retry_for=0) as client:
        yield client


@pytest.fixture
def vectors(monkeypatch):
    """Counts the points in the embedded vector store, with Qdrant's own client."""
    stores, begin = [], EmbeddedQdrant.__init__

    def noted(store):
        begin(store)
        stores.append(store)

    monkeypatch.setattr(EmbeddedQdrant, "__init__", noted)
    return lambda: sum(shard.info().points_count for s in stores for shard, _ in s._shards.values())


async def remember(stack, user, word):
    kinds = [{"kind": kind, "text": f"A {kind} about {word}."} for kind in ("fact", "episode")]
    await stack.ok("POST", "/v1/memory", {"memories": kinds}, user=user)
    await stack.ok("PATCH", "/v1/memory/profile", {"fields": {"motto": word}}, user=user)
    await stack.ok("PUT", "/v1/memory/working/draft", {"value": word}, user=user)

    async def is_found():
        return word in str(await stack.ok("POST", "/v1/memory/recall", {"query": word}, user=user))

    await eventually(is_found)


async def shown(stack, user, runs, who="acme"):
    """All that the API has of a user."""
    asked = [
        *((f"/v1/runs/{run}", {}) for run in runs),
        *((f"/v1/runs/{run}/events", {"follow": "false"}) for run in runs),
        *((f"/v1/{path}", {"user": user}) for path in ("runs", "sessions", "memory", "usage")),
        *((f"/v1/memory/{kind}", {"user": user}) for kind in ("profile", "working")),
    ]
    return [(await stack.http("GET", path, who=who, **query)).body for path, query in asked]


async def is_verified(stack):
    found = await stack.ok("POST", "/v1/ledger/verify", who="operator")
    assert found["mismatches"] == []
    return True


@pytest.mark.usefixtures("delegating")
@pytest.mark.settings(guards={"max_context_bytes": 1 << 20})
@pytest.mark.settings(tenants={"acme": {"user_budget": {"usd": "50", "per": "month"}}})
async def test_a_marker_is_found_nowhere_and_others_lose_nothing(
    stack, bus, acme, nats_server, postgres_url, vectors
):
    shop, gate = Shop(), Gate()
    await stack.up(shop.agent(), echo(), echo("stopped"), gate.agent())
    await stack.start("memory")
    product = await stack.nats()

    async def ended(agent, text, user, **task):
        run = await stack.submit(agent, text, user=user, **task)
        assert (await stack.result(run, task.get("who", "acme")))["status"] == "completed"
        return run

    bobs = [await ended("shop", "B-1", "bob"), await ended("echo", KEPT, "bob", session="chat")]
    namesake = await ended("echo", KEPT, "bob", who="globex")
    await remember(stack, "bob", KEPT)
    await eventually(lambda: vectors() == 2)

    adas = [
        await ended("shop", "A-1", ADA, context={"note": MARK}),
        await ended("echo", MARK, ADA, session=MARK, id=f"task-{MARK}"),
        await ended("echo", "And then?", ADA, session=MARK),
        await ended("echo", "Large.", ADA, context=f"{MARK} " * (LARGE // 9)),
        await ended("echo", f"echo/{MARK} for a child", ADA),
        await stack.submit("held", f"held/{MARK} for a live child", user=ADA),
    ]
    await gate.reached()
    await remember(stack, ADA, MARK)
    await eventually(lambda: vectors() == 4)
    await publish(product, task_event("nobody", user=ADA, context=MARK))
    await intake_drains(bus)
    budget = {"scope": "user", "name": ADA, "usd": "0.000000001", "alerts": [50]}
    await stack.ok("PUT", "/v1/budgets", budget)
    key = await stack.ok("POST", "/v1/keys", {"name": MARK, "user": ADA, "roles": ["user"]})
    as_ada = {"Authorization": f"Bearer {key['token']}"}
    await stack.ok("POST", f"/v1/runs/{adas[0]}/cancel", headers=as_ada)
    await stack.ok("POST", "/v1/switches", {"tenant": "acme", "agent": "stopped"}, who="operator")
    adas.append(await stack.submit("stopped", MARK, user=ADA))

    # With no runner wakes stay in the work queue, and with no guardrail tasks stay in intake.
    await stack.stop("runner")
    adas.append(await stack.submit("echo", MARK, user=ADA))
    bob_queued = await stack.submit("echo", KEPT, user="bob")
    await stack.stop("guardrail")
    waiting = task_event("echo", MARK, user=ADA)
    await publish(product, waiting)
    await publish(product, task_event("echo", KEPT, user="bob", id="waits"))

    async def is_everywhere():
        assert await in_nats(nats_server) >= {
            *("WORK_default", "INTAKE_acme", "RESULTS_acme", "KV_KEYS", "OBJ_PAYLOADS")
        }
        assert await in_postgres(postgres_url) >= {
            *(f"gateway.{table}" for table in ("runs", "keys", "audit")),
            *(f"ledger.{table}" for table in ("entries", "daily", "balances", "budgets")),
            *(f"memory.{table}" for table in ("documents", "working", "metered_calls")),
        }
        assert "KV_KEYS" in in_files(nats_server)
        return len(journals(in_files(nats_server))) > 1

    await eventually(is_everywhere)
    await analyze(postgres_url)
    assert await in_statistics(postgres_url)
    before, spent = await shown(stack, "bob", bobs), (await stack.ok("GET", "/v1/usage"))

    receipt = await acme.erase_user(ADA)

    assert await in_nats(nats_server) == set()
    assert await in_postgres(postgres_url) | await in_statistics(postgres_url) == set()
    assert overwritten(in_files(nats_server)) == set()
    assert vectors() == 2
    everyones = ("runs", "sessions", "audit", "budgets", "keys?revoked=true", "usage?by=user")
    bodies = [(await stack.http("GET", f"/v1/{path}")).body for path in everyones]
    assert MARK.encode() not in b"".join([*bodies, *await shown(stack, ADA, adas)])
    assert (await stack.http("GET", "/v1/whoami", headers=as_ada)).status == 401
    assert receipt.id in str(await stack.ok("GET", "/v1/audit", act="/v1/users"))
    removed = receipt.removed
    assert (removed.runs, removed.runs_cancelled, removed.operation_results) == (11, 4, 1)
    assert (removed.memories, removed.profile_fields, removed.working_keys) == (2, 1, 1)

    assert await shown(stack, "bob", bobs) == before
    usage = await stack.ok("GET", "/v1/usage")
    # The call that was cancelled in flight is charged at its hold.
    assert Decimal(usage["spent_usd"]) == Decimal(spent["spent_usd"]) + Decimal(spent["held_usd"])
    assert Decimal(usage["held_usd"]) == 0 < Decimal(spent["spent_usd"])
    assert await is_verified(stack)
    assert (await stack.view(namesake, "globex"))["output"] == KEPT
    assert (await acme.erase_user(ADA)).removed == Removed()

    # A server that reads its overwritten files afresh must find the same.
    await asyncio.to_thread(nats_server.process.kill)
    await asyncio.to_thread(nats_server.start)

    async def is_the_same():
        return bus.nc.is_connected and await shown(stack, "bob", bobs) == before

    await eventually(is_the_same)

    # What was sent before cannot bring it back, and the others' work goes on.
    await stack.start("guardrail")
    await stack.start("runner")
    again = task_event("echo", MARK, user=ADA, id=f"task-{MARK}", context=f"{MARK} " * (LARGE // 9))
    assert (await stack.offer(again)).problem == (409, "conflict")
    product = await stack.nats()
    for event in (waiting, again, again | {"type": "wrong"}):
        await publish(product, event)
    await intake_drains(bus)
    late = Write(Scope("acme", ADA), "late", receipt.began_at)
    with pytest.raises(Conflict):
        await RemoteMemories(bus).set_profile(SetProfile(late, {"motto": MARK}))
    assert (await stack.result(bob_queued))["output"] == KEPT
    await listed(stack, 4, user="bob", status="completed")
    repeat = await stack.result(await stack.submit("shop", "A-1", user="bob"))
    assert "erased" in repeat["output"] and shop.refunded == ["B-1", "A-1"]
    assert await in_nats(nats_server) | await in_postgres(postgres_url) == set()
    assert overwritten(in_files(nats_server)) == set()

    await ended("shop", "A-2", ADA, session=MARK)


async def test_tasks_are_refused_meanwhile_and_a_frozen_runner_writes_nothing(
    stack, bus, acme, nats_server, postgres_url, monkeypatch
):
    gate = Gate()

    @tool(key=lambda: "once")
    async def pay() -> str:
        """Pay."""
        await gate.pass_through("pay")
        return MARK

    async def hear_nothing(*_):
        pass

    monkeypatch.setattr("tailrace_runner.runner.Runner._evict", hear_nothing)
    payer = Agent("payer", model=ScriptedModel(lambda _: call("pay"), price=PRICE), tools=[pay])
    budget = {"acme": {"token": TOKENS["acme"], "user_budget": {"usd": "5", "per": "day"}}}
    await stack.up(payer, echo(), tenants=budget)
    run = await stack.submit("payer", MARK, user=ADA)
    await gate.reached()
    journal = JetStreamJournal(bus)
    frozen = Recorder.over(journal, await journal.read("acme", run))
    accepted = frozen.state.accepted

    # With no memory service it cannot finish.
    monkeypatch.setattr("tailrace_gateway.routes_erasure._WAIT_SECONDS", 0)
    assert (await stack.http("DELETE", ERASE_ADA)).problem == (503, "unavailable")
    monkeypatch.setattr("tailrace_gateway.routes_erasure._WAIT_SECONDS", 50)
    await eventually(lambda: journal.tombstone("acme", run))
    await stack.stop("gateway")
    await stack.start("gateway")
    assert (await stack.offer(task_event("echo", MARK, user=ADA))).problem == (409, "conflict")
    product = await stack.nats()
    for agent in ("echo", "nobody"):
        await publish(product, task_event(agent, MARK, user=ADA))
    await intake_drains(bus)
    assert (await stack.result(await stack.submit("echo", KEPT, user="bob")))["output"] == KEPT
    await stack.start("memory")
    await acme.erase_user(ADA)

    gate.open()

    async def is_done():
        return b'"done"' in (await bus.stored("KV_KEYS", last_by_subj="$KV.KEYS.>")).data

    await eventually(is_done)
    frozen.record(facts.RunReleased("stalled", None, MARK * (LARGE // 8)))
    anew = Recorder(journal, RunState("acme", ADA, run, "payer", frozen.state.traceparent))
    anew.record(accepted)
    for late in (frozen, anew):
        with pytest.raises(Fenced):
            await late.commit()
    assert await in_nats(nats_server) | overwritten(in_files(nats_server)) == set()

    # It can still ask for a hold, and the sweeper leaves nothing of that.
    monkeypatch.setattr("tailrace_ledger.sweeping.FIRST_LOOK", timedelta(0))
    await Caller(bus, RESERVE)(Hold("late", "acme", ADA, "payer", run, 9, 0, 99, "frozen", 1))

    async def is_swept():
        return not await in_postgres(postgres_url)

    await eventually(is_swept)
    assert await is_verified(stack)


async def test_a_tenant_is_erased_by_the_operator_alone(
    stack, bus, acme, nats_server, postgres_url
):
    shop = Shop()
    await stack.up(shop.agent())
    await stack.start("memory")
    for user in (ADA, None):
        await stack.result(await stack.submit("shop", f"{MARK} {user}", user=user))
    await remember(stack, ADA, MARK)
    documents = {"documents": [{"id": f"memo{n}", "text": MARK} for n in (1, 2)]}
    await stack.ok("POST", "/v1/collections/notes/documents", documents)
    await stack.ok("PUT", "/v1/budgets", {"scope": "user", "name": ADA, "usd": "7"})
    other = await stack.submit("shop", KEPT, user="bob", who="globex")
    kept, spent = await stack.result(other, "globex"), await stack.ok("GET", "/v1/usage")
    await analyze(postgres_url)

    with pytest.raises(AccessDenied):
        await acme.erase_tenant()
    async with Client(stack.url, OPERATOR_TOKEN, tenant="acme") as operator:
        assert (await operator.erase_tenant()).removed.runs == 2

    assert await in_nats(nats_server) | await in_postgres(postgres_url) == set()
    assert overwritten(in_files(nats_server)) == set()
    assert not any(table.startswith("memory.") for table in await in_statistics(postgres_url))
    assert await stack.view(other, "globex") == kept and await stored(bus, "RESULTS_globex") == 1
    assert (await stack.ok("GET", "/v1/usage"))["spent_usd"] == spent["spent_usd"]
    assert await is_verified(stack)

    # Tombstones go in their turn, and only an erasure may change the audit log.
    pool = await asyncpg.create_pool(
        postgres_url, min_size=1, server_settings={"search_path": "gateway"}
    )
    async with pool:
        await pool.execute("UPDATE tombstones SET laid_at = now() - interval '10 years'")
        await Shredder(bus, pool).drop_old_tombstones()
        with pytest.raises(asyncpg.RaiseError, match="append-only"):
            await pool.execute("UPDATE audit SET person = 'somebody'")
    assert journals(await in_nats(nats_server, ".acme.")) == set()


async def test_an_id_is_never_a_path_or_a_pattern(stack, acme):
    await stack.up(echo())
    await stack.start("memory")
    users = ["..", ".", "a/../b", "/", "%", "*", "a%2Fb", "é ?#"]
    for user in [*users, "b", "a/b"]:
        await stack.result(await stack.submit("echo", user=user))
    receipts = await asyncio.gather(*map(acme.erase_user, users))
    assert [receipt.removed.runs for receipt in receipts] == [1] * len(users)
    assert {run["user"] for run in await listed(stack, 2)} == {"b", "a/b"}
    with pytest.raises(RequestError):
        await acme.erase_user("")
    for wrong in ("", "x" * 257, "%00"):
        assert (await stack.http("DELETE", f"/v1/users/{wrong}")).status == 400
