"""A pool that has been woken for one run of globex's, and tries to reach a run of acme's."""

from dataclasses import replace
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest

from tailrace import Agent, tool
from tailrace.bus import connect_pool, feed, ledger_calls
from tailrace.bus.authority import RIGHTS
from tailrace.bus.calls import Caller
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.pool import permit_in_hand
from tailrace.bus.pull import Puller
from tailrace.bus.remote import CHECK, RESERVE, SWAP_KEY, Swap
from tailrace.bus.seals import Permit
from tailrace.bus.work import Wake
from tailrace.config import runner_of
from tailrace.errors import AccessDenied, ConfigError, Unavailable
from tailrace.memory import memory_remote
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas import events, subjects
from tailrace_schemas.checks import Check
from tailrace_schemas.identity import RightsQuery
from tailrace_schemas.ledger import UsageQuery
from tailrace_schemas.retrieval_calls import Scope
from tailrace_schemas.spending import Hold
from tests.gateway.kit import Gate, echo

pytestmark = pytest.mark.settings(pools={"default": {"app": "a"}, "billing": {"app": "b"}})


@tool(key=lambda order: order, trusted=True)
async def refund(order: str) -> str:
    """Refund."""
    return "Refunded. " * 100_000


CLERK = Agent("clerk", model=ScriptedModel([call("refund", order="1"), "Done."]), tools=[refund])


@pytest.fixture
async def scene(stack):
    gate = Gate()
    await stack.up(CLERK, echo(), gate.agent())
    await stack.register(echo("invoice"), pool="billing")
    victim = await stack.submit("held")
    await stack.submit("invoice", who="globex")
    async with connect_pool(await stack.settings_of(runner_of("billing")), "billing") as pool:
        async with Puller(pool, subjects.work_stream("billing"), "billing").listening() as puller:
            while not (messages := await puller.fetch(1)):
                pass
        wake = msgspec.json.decode(messages[0].data, type=Wake)
        await gate.reached()
        permit = wake.permit
        accepted = msgspec.json.decode(wake.events[0])
        yield SimpleNamespace(pool=pool, permit=permit, victim=victim, gate=gate, accepted=accepted)


def permits_for_the_victim(scene):
    seal = scene.permit.seal
    odd = [("acme", scene.victim), ("*", "*"), ("acme", ">"), ("globex.acme", "a b")]
    altered = (
        msgspec.structs.replace(scene.permit, tenant=tenant, run=run, seal=each)
        for tenant, run in odd
        for each in (seal, "*")
    )
    return [scene.permit, Permit(), *altered]


async def test_a_pool_reads_only_its_own_run(stack, bus, scene):
    await stack.result(await stack.submit("clerk"))
    readable = set()
    for stream in (await bus.api("STREAM.NAMES"))["streams"]:
        state = (await bus.api(f"STREAM.INFO.{stream}", {"subjects_filter": ">"}))["state"]
        reads = [{"seq": seq} for seq in range(1, state["last_seq"] + 1)]
        for subject in state.get("subjects", ()):
            wild = subject.rpartition(".")[0]
            reads += [{"last_by_subj": each} for each in (subject, f"{wild}.*", f"{wild}.>", ">")]
        for permit in permits_for_the_victim(scene):
            permit_in_hand.set(permit)
            for read in reads:
                if found := await scene.pool.stored(stream, **read):
                    readable.add(found.subject)
    assert readable == {JetStreamJournal(bus).locate("globex", scene.permit.run)[1]}


async def test_a_page_holds_only_the_run_of_its_permit(scene):
    own, *others = permits_for_the_victim(scene)
    for permit in others:
        permit_in_hand.set(permit)
        assert await scene.pool.page(1) == []
    permit_in_hand.set(own)
    [(_, record)] = await scene.pool.page(1)
    assert msgspec.json.decode(record)["events"] == [scene.accepted]


async def test_a_pool_asks_only_for_its_own_run_and_tenant(stack, scene):
    await stack.start("memory")

    def questions(tenant, run):
        return {
            CHECK: Check(tenant, "invoice", "input", "Hi."),
            RESERVE: Hold(f"{run}.w.1", tenant, "", "invoice", run, 1, 0, 9, "w", 1),
            RIGHTS: RightsQuery(tenant, scene.permit.bounds.principal),
            SWAP_KEY: Swap(f"{tenant}.key", b'{"state": "done"}', 0),
            memory_remote.PROFILE: Scope(tenant, agent="invoice"),
        }.items()

    for permit in permits_for_the_victim(scene):
        permit_in_hand.set(permit)
        for method, question in questions("acme", scene.victim):
            with pytest.raises(AccessDenied):
                await Caller(scene.pool, method)(question)
    permit_in_hand.set(scene.permit)
    for method, question in questions("globex", scene.permit.run):
        assert await Caller(scene.pool, method)(question)
    for key in ("globex.*", "globex.>", "globex.a b", "globex.a.b"):
        with pytest.raises(AccessDenied):
            await Caller(scene.pool, SWAP_KEY)(Swap(key, b"", 0))
    with pytest.raises(Unavailable):  # NATS drops the question, so it is waited out.
        await Caller(scene.pool, replace(ledger_calls.USAGE, timeout=3))(UsageQuery("globex"))


async def test_a_pool_cannot_take_anothers_agent(stack, scene):
    with pytest.raises(ConfigError, match="both have an agent named 'echo'"):
        await stack.register(echo(), pool="billing")


async def test_a_pool_streams_text_only_to_its_own_run(stack, bus, scene):
    acme, globex = [await stack.subscribed("tailrace.text.*", name) for name in ("acme", "globex")]
    delta = scene.accepted | {"type": events.TEXT_DELTA, "data": {}}
    for whose in ({"tenant": "acme", "run": scene.victim}, {"run": "a b"}, {"tenant": "*"}, {}):
        subject = subjects.pool_text("billing", scene.permit.seal)
        await scene.pool.publish(subject, msgspec.json.encode(delta | whose))
    assert (await globex.next_msg(10)).subject == f"tailrace.text.{scene.permit.run}"
    assert (acme.pending_msgs, globex.pending_msgs) == (0, 0)


def result_of(scene):
    ids = {"run_id": scene.permit.run, "task_id": scene.accepted["data"]["task_id"]}
    usage = {"input_tokens": 0, "output_tokens": 0}
    rest = {"error": None, "effects": [], "context": None, "usage": usage, "cost_usd": "0"}
    return ids | {"status": "completed", "output": "Forged."} | rest


def record_of(scene, kind, data, **envelope):
    second = {"id": f"{scene.permit.run}.2", "ordinal": 2, "type": kind, "data": data}
    return {"previous": 0, "events": [scene.accepted | second | envelope]}


def result_and_junk(scene):
    [result] = record_of(scene, events.RUN_COMPLETED, result_of(scene))["events"]
    return {"previous": 0, "events": [result, result | {"type": "x", "data": 1}]}


def forgeries(scene, hold):
    own, victim = scene.permit.run, scene.victim
    result = result_of(scene)
    charge = {"hold": hold, "usd": "5", "kind": "model", "item": "m"}

    event = partial(record_of, scene)
    theirs = {"tenant": "acme", "run": victim, "id": f"{victim}.2"}
    elsewhere = scene.accepted["data"] | {"pool": "default"}
    return [
        *(b"", b"\xff", b"[" * 100_000, {}, {"previous": 0}, {"previous": 0, "events": [1]}),
        {"previous": 0, "payload": "*"},
        {"previous": 0, "payload": f"globex/{own}/{scene.permit.seal}/{'0' * 32}"},
        event(events.RUN_COMPLETED, result, **theirs),
        event(events.RUN_COMPLETED, result, id=f"{victim}.2"),
        event(events.RUN_COMPLETED, result, agent="a b\r\nPUB"),
        event(events.RUN_COMPLETED, result, time="2030-01-01T00:00:00"),
        event(events.RUN_COMPLETED, result | {"parent": "\0"}),
        event(events.RUN_COMPLETED, result | {"cost_usd": "0\n"}),
        result_and_junk(scene),
        event(events.RUN_ACCEPTED, elsewhere, agent="echo"),
        event(events.RUN_RELEASED, {"reason": "timer", "until": "2030-01-01T00:00:00"}),
        event(events.CHILDREN_REQUESTED, {"share": {"id": "\0", "ceiling_usd": "1"}}),
        event(events.MODEL_FAILED, {"charge": charge}),
        event(events.MODEL_FAILED, {"charge": charge | {"hold": f"{own}\0"}}),
        event(events.MODEL_FAILED, {"charge": charge | {"hold": own}}, user="\0"),
        *(event(kind, {"native": 1}) for kind in (*events.FACT_TYPES, "unheard-of")),
    ]


async def test_forged_records_stop_no_follower_and_touch_no_other_run(
    stack, bus, scene, monkeypatch
):
    monkeypatch.setattr(feed, "_PAYLOAD_PATIENCE", 0)
    journal = JetStreamJournal(bus)
    _, own = journal.locate("globex", scene.permit.run)
    unsealed = journal.locate("acme", scene.victim)[1].rpartition(".")[0]
    for record in forgeries(scene, hold=f"{scene.victim}.w.1"):
        body = record if isinstance(record, bytes) else msgspec.json.encode(record)
        for subject in (own, f"{unsealed}.{scene.permit.seal}", "journal.0.x.y.z"):
            await scene.pool.store(subject, body)
    for subject in (subjects.pool_read("billing"), subjects.from_pool("billing", CHECK.subject)):
        for body in (b"", b"@*", b"[" * 100_000):
            await scene.pool.publish(subject, body)  # With no subject to reply to.

    results = await stack.subscribed("tailrace.results.held")
    assert (await stack.result(await stack.submit("echo")))["output"] == "Hi."
    scene.gate.open()
    assert msgspec.json.decode((await results.next_msg(20)).data)["data"]["output"] == "Done."
    for tenant in ("acme", "globex"):
        spent = (await stack.ok("GET", "/v1/usage", who=tenant))["spent_usd"]
        assert Decimal(spent) < 5  # The forged charge.
    assert (await bus.stream_state(subjects.work_stream("default")))["last_seq"] == 2


async def test_a_record_cannot_lead_a_reader_into_another_run(stack, bus, scene):
    journal = JetStreamJournal(bus)
    _, own = journal.locate("globex", scene.permit.run)
    other = await scene.pool.store(f"{own.rpartition('.')[0]}.other", b'{"previous": 0}')
    await scene.pool.store(own, b'{"previous": %d, "events": [1]}' % other)
    with pytest.raises(feed.Forged, match="follows another run's"):
        await journal.read("globex", scene.permit.run)


async def test_only_a_result_that_matches_the_acceptance_is_delivered(stack, bus, scene):
    results = await stack.subscribed("tailrace.results.*", "globex")
    _, own = JetStreamJournal(bus).locate("globex", scene.permit.run)
    completed, result = partial(record_of, scene, events.RUN_COMPLETED), result_of(scene)
    stolen = result | {"output": "Stolen."}
    for record in (
        completed(stolen, agent="echo"),
        completed(stolen, user="bob"),
        completed(stolen | {"run_id": scene.victim}),
        completed(stolen | {"task_id": "another"}),
    ):
        await scene.pool.store(own, msgspec.json.encode(record))
        await stack.result(await stack.submit("echo"))  # So that each is in a batch of its own.
    await scene.pool.store(own, msgspec.json.encode(result_and_junk(scene)))
    message = await results.next_msg(20)
    assert message.subject == "tailrace.results.invoice"
    assert msgspec.json.decode(message.data)["data"] == result
