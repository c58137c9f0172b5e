"""Ada's name and words in other users' runs: they go, and the runs stay and go on."""

import asyncio
import json

import msgspec
import pytest

from tailrace import Agent, Ask, Client, Memory, ask_person, tool
from tailrace.bus.journal import JetStreamJournal
from tailrace.config import Price
from tailrace.engine.state import RunState
from tailrace.errors import Unavailable
from tailrace.models.scripted import ScriptedModel, call
from tailrace.recorder import Recorder
from tailrace_cli.commands.trace import Trace
from tailrace_gateway.copies import Copies
from tailrace_gateway.deliveries import Outgoing
from tailrace_gateway.shredder import Shredder
from tailrace_gateway.voices import voice_of
from tailrace_schemas import names
from tailrace_schemas.conversation import Reply, UserMessage
from tailrace_schemas.facts import RunAccepted
from tailrace_schemas.rooms import RoomTurn
from tests.console.test_pages import visitor
from tests.erasure.searching import ADA, MARK, in_files, in_nats, in_postgres, overwritten
from tests.gateway.kit import Gate, listed, payer
from tests.gateway.travel import decide, pending, scripted
from tests.memory.test_agents import Profile, agent, obedient, order, texts
from tests.rooms.kit import parrot
from tests.support.deliveries import gateway_pool
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

SECRET = f"The code word is {MARK} today."


@pytest.fixture
async def acme(stack):
    async with Client(stack.url, TOKENS["acme"]) as client:
        yield client


@pytest.fixture
def traces(nats_server, postgres_url):
    async def traces():
        stores = await in_nats(nats_server) | await in_postgres(postgres_url)
        return stores | overwritten(in_files(nats_server))

    return traces


async def outline(stack, run):
    """All of a run that is not prose."""
    view = await stack.view(run)
    effects = [(e["tool"], e["status"], e["idempotency_key"]) for e in view.get("effects", ())]
    events = [(e["id"], e["type"], e["time"], e["user"]) for e in await stack.events(run)]
    return view["status"], view.get("cost_usd"), view.get("usage"), effects, events


class Office:
    """An agent that makes the calls which its task lists, and then repeats all that it was told."""

    def __init__(self):
        self.sent, self.gate = [], Gate()

        @tool(trusted=True, key=lambda to: to)
        async def send(to: str) -> str:
            self.sent.append(to)
            return f"Sent to {to}."

        @tool(trusted=True)
        async def slow() -> str:
            await self.gate.pass_through("slow")
            self.sent.append("slow")
            return "Done slowly."

        def script(request):
            messages = request.messages
            task = max(n for n, each in enumerate(messages) if type(each).__name__ == "UserMessage")
            done = sum(isinstance(each, Reply) for each in messages[task:])
            if done < len(calls := json.loads(messages[task].text)):
                return call(calls[done][0], **calls[done][1])
            return " | ".join(getattr(each, "content", "") for each in messages).strip(" |")

        send.authorize(lambda: Ask("It goes out.", by_user=True))
        slow.authorize(lambda: True)
        model = ScriptedModel(script, price=Price(input="3", output="15"))
        self.agent = Agent("office", model=model, tools=[send, slow, ask_person()])


def steps(*calls):
    return json.dumps(calls)


ASK, SLOW = ("ask_person", {"question": "Which word?"}), ("slow", {})


def send(to):
    return "send", {"to": to}


async def test_what_she_decided_goes_from_a_run_its_session_and_its_forks(stack, acme, traces):
    office = Office()
    await stack.up(office.agent)
    await stack.start("memory")
    bob = {"user": "bob", "session": "chat"}
    task = steps(ASK, ASK, send("eve"), send("cy"))
    run = await stack.submit("office", task, context="x" * 10_000, **bob)
    for decision, said in [
        ("answer", {"answer": SECRET}),
        ("answer", {"answer": "Oslo"}),
        ("deny", {"reason": f"Eve knows {MARK} already."}),
        ("approve", {"arguments": {"to": MARK}, "reason": "Better."}),
    ]:
        [asked] = await pending(stack)
        assert (await decide(stack, asked, decision, user=ADA, **said)).status == 200
    await stack.result(run)
    later = await stack.submit("office", steps(), **bob)
    assert MARK in (await stack.result(later))["output"]
    fork = (await stack.ok("POST", f"/v1/runs/{later}/fork", {"message": "[]"}))["run_id"]
    apart = await stack.submit("office", steps(), user="bob")
    runs = run, later, fork, apart
    for each in runs:
        await stack.result(each)
    await listed(stack, 4, status="completed")
    before = [await outline(stack, each) for each in runs]

    receipt = await acme.erase_user(ADA)

    assert await traces() == set() and receipt.removed.runs_revised == 3
    assert [await outline(stack, each) for each in runs] == before
    output = (await stack.result(run))["output"]
    assert output.startswith("(erased). | ") and "Denied by a person. (erased)" in output
    closed = await stack.ok("GET", f"/v1/approvals/{asked['id']}")
    assert closed["decided_by"] == "(erased) (tenant:acme)" and closed["note"] == "(erased)"
    assert (closed["arguments"], closed["edited"]) == ({"to": "cy"}, {"to": "(erased)"})
    assert (await stack.events(run))[0]["data"]["input"] == task
    told = (await stack.ok("GET", f"/v1/runs/{later}/prompt", step=1))["messages"]
    assert [m["content"] for m in told if m.get("tool") == "ask_person"] == ["(erased)"] * 2

    trace = Trace()
    assert [trace.add(event) async for event in acme.events(run)] and trace.model_calls == 5
    await (await visitor(stack)).shows(f"/runs/{run}", "(erased)")

    next_turn = await stack.result(await stack.submit("office", steps(), **bob))
    assert "Sent to (erased)." in next_turn["output"] and office.sent == [MARK]
    await listed(stack, 5, status="completed")
    verified = await stack.ok("POST", "/v1/ledger/verify", who="operator")
    assert verified["ok"], verified
    spend = await stack.ok("GET", "/v1/usage", user="bob")
    results = [await stack.result(each) for each in (*runs, next_turn["run_id"])]
    assert float(spend["spent_usd"]) == pytest.approx(sum(float(r["cost_usd"]) for r in results))


async def test_live_and_waiting_runs_finish_with_no_write_repeated_or_garbled(
    stack, acme, bus, traces
):
    office = Office()
    await stack.up(office.agent)
    await stack.start("memory")

    async def answered(*calls):
        run = await stack.submit("office", steps(*calls), user="bob")
        [asked] = await pending(stack, run=run)
        await decide(stack, asked, "answer", answer=SECRET, user=ADA)
        return run

    writing, waiting = await answered(ASK, SLOW), await answered(ASK, send("cy"))
    await office.gate.reached()
    [asked] = await pending(stack, run=waiting)
    edited = await stack.submit("office", steps(send("dan")), user="bob")
    [to_edit] = await pending(stack, run=edited)
    await stack.ok("POST", "/v1/switches", {"agent": "office"}, who="operator")
    await decide(stack, to_edit, arguments={"to": MARK}, user=ADA)

    erasing = asyncio.create_task(acme.erase_user(ADA))

    async def is_revised():
        journal = JetStreamJournal(bus)
        first, *_ = await journal.read("acme", edited)
        return await journal.revision_at("acme", edited, first.position)

    await eventually(is_revised)
    assert not erasing.done()  # It waits for the write in hand.
    await stack.ok("DELETE", "/v1/switches", who="operator", agent="office")
    office.gate.open()
    await erasing

    assert (await stack.result(writing))["output"].endswith("Done slowly.")
    assert "arguments have been erased" in (await stack.result(edited))["output"]
    assert await pending(stack) == [asked]
    await decide(stack, asked)
    assert (await stack.result(waiting))["output"].endswith("Sent to cy.")
    assert office.sent == ["slow", "cy"] and await traces() == set()


async def test_so_goes_whoever_resolves_or_cancels(stack, acme, traces, monkeypatch):
    async def vanishes():
        raise ConnectionError

    gate = Gate()
    boss = scripted("boss", call("payer", input="Pay."), tools=[payer(vanishes).as_tool()])
    await stack.up(boss, gate.agent())
    await stack.start("memory")
    run, held = [await stack.submit(each, user="bob") for each in ("boss", "held")]
    [child] = await listed(stack, 1, status="outcome_unknown", children="true")
    with monkeypatch.context() as signed_in:  # As an issuer vouches for one of the staff.
        signed_in.setattr("tailrace_gateway.identity.Caller.person", ADA)
        answer = {"outcome": "happened", "result": SECRET}
        await stack.ok("POST", f"/v1/runs/{child['run_id']}/resolve", answer)
        await stack.ok("POST", f"/v1/runs/{held}/cancel")
    assert MARK in (await stack.result(run))["output"]
    before = await outline(stack, run), await outline(stack, held)

    await acme.erase_user(ADA)

    assert await traces() == set()
    assert (await outline(stack, run), await outline(stack, held)) == before
    assert (await stack.view(held))["error"]["message"] == "Cancelled by (erased) (tenant:acme)."


async def test_what_was_shared_across_users_goes_from_their_runs_and_memories(stack, acme, traces):
    await stack.up(agent("team", scope="agent", profile=Profile, across_users=True))
    await stack.start("memory")
    common = acme.memory(agent="team")
    await acme.run("team", order("remember", text="Bob packs the boxes."), user="bob")
    await acme.run("team", order("remember", text=f"We ship on {MARK}."), user=ADA)
    await acme.run("team", order("update_profile", fields={"city": MARK}), user=ADA)
    await acme.run("team", order("pin", note=f"{MARK} two"), user=ADA)
    told = [
        await acme.run("team", task, user=user)
        for user in ("bob", None)
        for task in ("When do we ship?", order("recall", query="ship"))
    ]
    assert all(MARK in each.output for each in told)
    await acme.run("team", order("pin", note="Replaced."), user="cy")  # The journals still have it.
    before = [await outline(stack, each.run_id) for each in told]
    authors = [each.author async for each in common.all()]
    hers = authors.count(voice_of("acme", ADA))

    await acme.erase_user(ADA)

    assert await traces() == set() and hers
    assert [await outline(stack, each.run_id) for each in told] == before
    for each in told:
        output = (await acme.result(each.run_id)).output
        assert "Bob packs the boxes." in output and "(erased)" in output
    kept = await texts(common)
    assert "Bob packs the boxes." in kept and len(kept) == len(authors) - hers
    assert "Bob packs" in (await acme.run("team", "Who packs?", user="bob")).output


async def test_her_words_are_followed_through_his_memory_and_into_a_delivery(stack, acme, traces):
    def asking(request):
        return (
            call(ASK[0], **ASK[1])
            if request.messages[-1:] == [UserMessage("Ask.")]
            else obedient(request)
        )

    noter = Agent("noter", model=ScriptedModel(asking), tools=[ask_person()], memory=Memory())
    await stack.up(noter)
    await stack.start("memory")
    noted = await stack.submit("noter", "Ask.", user="bob")
    [asked] = await pending(stack)
    await decide(stack, asked, "answer", answer=SECRET, user=ADA)
    await stack.result(noted)
    recalled = await acme.run("noter", "What was the word?", user="bob")
    assert MARK in recalled.output
    unsent = Outgoing("http://127.0.0.1/", json.dumps({"output": recalled.output}).encode())
    async with gateway_pool(stack) as pool:
        await pool.execute(
            "INSERT INTO deliveries (tenant, id, kind, user_id, run, lane, destination, request,"
            " status, finished_at)"
            " VALUES ('acme', 'm', 'k', 'bob', $1, '', '', $2, 'failed', now())",
            *(recalled.run_id, msgspec.msgpack.encode(unsent)),
        )

    await acme.erase_user(ADA)

    assert await traces() == set()
    assert "(erased)" in (await acme.result(recalled.run_id)).output
    assert len(await texts(acme.memory(user="bob"))) == 2
    assert len((await stack.ok("GET", "/v1/deliveries"))["deliveries"]) == 1


async def test_a_wake_that_carries_her_words_is_replaced_and_its_run_begins(
    stack, acme, bus, traces, nats_server
):
    await stack.up(parrot(), without=["runner"])
    await stack.register(parrot())
    await stack.start("memory")
    room = await acme.rooms.create(["parrot"], {ADA: "participant", "bob": "owner"})
    await acme.rooms.post(room.id, SECRET, user=ADA, to=[])
    state = RunState("acme", "bob", names.run_id("handed on"), "parrot", "")
    recorder = Recorder(JetStreamJournal(bus), state)
    turn = RoomTurn(room.id, handed_by="writer")
    recorder.record(
        RunAccepted(task_id="t", task_source="/t", pool="default", input=SECRET, room=turn)
    )
    await recorder.commit()

    async def is_woken():
        return "WORK_default" in await in_nats(nats_server)

    await eventually(is_woken)
    await acme.erase_user(ADA)

    assert await traces() == set()
    await stack.start("runner", parrot())
    assert (await stack.result(state.run))["output"] == "writer: (erased)."


@pytest.mark.settings(guards={"max_context_bytes": 1 << 20})
async def test_a_crash_at_any_step_loses_nothing_and_leaves_nothing(
    stack, acme, traces, monkeypatch
):
    """The gateway forgets all that it knew before, and after, each kind of change."""
    office = Office()
    await stack.up(office.agent)
    await stack.start("memory")
    bob = {"user": "bob", "session": "chat"}
    run = await stack.submit("office", steps(ASK), context="word " * 180_000, **bob)
    [asked] = await pending(stack)
    await decide(stack, asked, "answer", answer=SECRET, user=ADA)
    await stack.result(run)
    later = await stack.submit("office", steps(), **bob)
    await stack.result(later)
    before = await outline(stack, run), await outline(stack, later)
    crashes = []

    def crash_after(owner, name, times):
        real = getattr(owner, name)

        async def crashing(*arguments):
            answer = await real(*arguments)
            if crashes.count(name) < times:
                crashes.append(name)
                raise Unavailable("The gateway has died.")
            return answer

        monkeypatch.setattr(owner, name, crashing)

    monkeypatch.setattr("tailrace_gateway.eraser.backoff", lambda *_, **__: 0.01)
    crash_after(JetStreamJournal, "revise", 2)
    crash_after(Copies, "_is_owed", 1)
    crash_after(Shredder, "shred", 6)
    await acme.erase_user(ADA)

    assert len(crashes) == 9 and await traces() == set()
    assert (await outline(stack, run), await outline(stack, later)) == before
    consumer = await stack.ok("PUT", "/v1/consumers/late", {})
    assert consumer["pending"] == 2  # Each result is still there to be read, once.
