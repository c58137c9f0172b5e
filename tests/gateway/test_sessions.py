"""Sessions: one conversation, one run at a time, in the order of acceptance."""

import asyncio
from urllib.parse import quote

import pytest

from tailrace import Agent, tool
from tailrace.bus.feed import JournalFeed
from tailrace.errors import Unavailable
from tailrace.models.scripted import ScriptedModel, call
from tailrace_cli.dev.ports import free_port
from tailrace_gateway.intake import Intake
from tailrace_gateway.turns import Turns
from tailrace_schemas import names, subjects
from tailrace_schemas.conversation import UserMessage
from tests.gateway.kit import Gate, Inbox, binary, listed, publish
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import call as fake_call
from tests.support.stack import task_event


def heard(request):
    return [message.text for message in request.messages if isinstance(message, UserMessage)]


def chat(gate=None):
    """Answers with all that the user has said. `hold` waits at the gate, and `pay` gets lost."""

    @tool(timeout=1)
    async def pay() -> str:
        """Pay."""
        raise ConnectionError("The line went dead.")

    async def script(request):
        last = getattr(request.messages[-1], "text", None)
        if last == "hold":
            await gate.pass_through(last)
        return call("pay") if last == "pay" else "|".join(heard(request))

    return Agent("chat", model=ScriptedModel(script), tools=[pay])


async def say(stack, text, session="s", who="acme", **task):
    run = await stack.submit("chat", text, session=session, who=who, **task)
    return (await stack.result(run, who))["output"]


async def test_a_session_belongs_to_one_tenant_and_one_user(stack):
    await stack.up(chat())
    speakers = [("acme", "ann"), ("globex", "ann"), ("acme", "bob"), ("acme", None)]
    for turn in range(3):
        for who, user in speakers:
            said = await say(stack, f"{who} {user} {turn}", who=who, user=user)
            assert said.split("|") == [f"{who} {user} {n}" for n in range(turn + 1)]
    assert await say(stack, "new", session="other", user="ann") == "new"


async def test_runs_wait_their_turn_and_a_cancelled_one_is_passed_over(stack):
    gate = Gate()
    await stack.up(chat(gate))
    runs = [await stack.submit("chat", text, session="s") for text in ("hold", "a", "b", "c")]
    await gate.reached()
    assert await say(stack, "elsewhere", session="t") == "elsewhere"
    assert (await stack.view(runs[1]))["reason"] == "Waiting for its turn in the session."
    assert (await stack.http("POST", f"/v1/runs/{runs[1]}/move")).problem == (409, "conflict")
    await stack.ok("POST", f"/v1/runs/{runs[2]}/cancel")
    assert (await stack.http("POST", f"/v1/runs/{runs[2]}/continue")).problem == (409, "conflict")
    late = await stack.submit("chat", "late", session="s", timeout=0.1)
    assert (await stack.result(late))["error"]["code"] == "deadline_exceeded"
    gate.open()
    assert (await stack.result(runs[3]))["output"] == "hold|a|c"
    assert (await stack.events(runs[3]))[1]["data"]["previous"] == runs[1]


async def test_an_earlier_run_goes_first_though_its_partition_is_read_late(stack, monkeypatch):
    def id_in(partition):
        ids = (f"t{n}" for n in range(1000))
        runs = ((each, names.run_id("acme", "/tests", each)) for each in ids)
        return next(each for each, run in runs if subjects.partition_of(run, 4) == partition)

    offer, gate = JournalFeed._offer, Gate()

    async def lagging(self, partition, *record):
        if partition == 0:
            await gate.pass_through(partition)
        await offer(self, partition, *record)

    monkeypatch.setattr(JournalFeed, "_offer", lagging)
    await stack.up(chat())
    await stack.submit("chat", "first", session="s", id=id_in(0))
    second = await stack.submit("chat", "second", session="s", id=id_in(1))
    await listed(stack, 1)
    await stack.result(await stack.submit("chat", id=id_in(2)))
    gate.open()
    assert (await stack.result(second))["output"] == "first|second"


@pytest.mark.parametrize("step", ["advance", "_join"])
async def test_a_new_leader_gives_the_turn_that_the_last_one_owed(stack, monkeypatch, step):
    never = Gate()
    with monkeypatch.context() as patch:
        patch.setattr(Turns, step, lambda *_: never.pass_through(step))
        await stack.up(chat())
        runs = [await stack.submit("chat", text, session="s") for text in "ab"]
        await never.reached()
        await listed(stack, 2)
        await stack.stop("gateway")
    await stack.start("gateway")
    assert (await stack.result(runs[1]))["output"] == "a|b"


@pytest.mark.parametrize("gateways", [1, 2])
async def test_tasks_on_nats_keep_their_order_through_retries(stack, monkeypatch, gateways):
    accept, put_back = Intake.accept, set()

    async def stumbling(self, caller, event, size, **options):
        if event.data["input"] in ("0", "5") and event.id not in put_back:
            put_back.add(event.id)
            away = Unavailable("Not now.")
            away.retry_after = 0.1
            raise away
        return await accept(self, caller, event, size, **options)

    monkeypatch.setattr(Intake, "accept", stumbling)
    await stack.up(chat())
    if gateways == 2:
        await stack.start("gateway 2", gateway={"port": free_port()})
    client = await stack.nats()
    inbox = await Inbox.on(client)
    for n in range(12):
        await publish(client, task_event("chat", str(n), session="x", id=f"x{n}"))
        headers, body = binary(task_event("chat", str(n), session="y", id=f"y{n}"))
        await publish(client, body, headers)
        await publish(client, task_event("chat", "plain"))
    results = await inbox.by_task(36)
    assert results["x11"]["output"] == results["y11"]["output"] == "|".join(map(str, range(12)))
    assert len(put_back) == 4


async def test_one_tenants_sessions_delay_no_others(stack, monkeypatch):
    advance, stuck = Turns.advance, Gate()

    async def slow_for_acme(self, session):
        await (stuck.pass_through(session) if session[0] == "acme" else advance(self, session))

    monkeypatch.setattr(Turns, "advance", slow_for_acme)
    await stack.up(chat())
    await asyncio.gather(*(stack.submit("chat", session=f"s{n}") for n in range(100)))
    await listed(stack, 100)
    assert await say(stack, "hello", who="globex") == "hello"


async def test_a_batch_keeps_its_order(stack):
    await stack.up(chat())
    texts = ["word " * 20_000, *"abcdef"]  # The first takes longest to accept.
    batch = [task_event("chat", text, session="s") for text in texts]
    headers = {"Content-Type": "application/cloudevents-batch+json"}
    runs = (await stack.ok("POST", "/v1/tasks", batch, headers=headers))["run_ids"]
    assert (await stack.result(runs[-1]))["output"].split("|") == texts


async def test_a_parked_run_holds_up_no_message_and_its_end_is_told_once(stack):
    await stack.up(chat())
    parked = await stack.submit("chat", "pay", session="s")
    await stack.reaches(parked, "outcome_unknown")
    assert await say(stack, "and?") == "pay|and?"
    await stack.ok("POST", f"/v1/runs/{parked}/resolve", {"outcome": "happened", "result": "Paid."})
    await stack.result(parked)

    *before, note, _ = (await say(stack, "now?")).split("|")
    assert before == ["pay", "and?"] and "ended as completed" in note and "pay: done" in note
    assert (await say(stack, "bye")).split("|") == [*before, note, "now?", "bye"]


async def test_a_continuation_is_told_to_later_turns(stack):
    await stack.up(chat())
    await say(stack, "a")
    broke = await stack.submit("chat", "b", session="s", budget="0")
    assert (await stack.result(broke))["status"] == "failed"
    await say(stack, "c")
    again = await stack.ok("POST", f"/v1/runs/{broke}/continue", {"budget": {"usd": "1"}})
    said = await say(stack, "d")
    assert (await stack.view(again["run_id"]))["output"] == "a|b"
    assert said.startswith("a|b|c|An earlier request (b) has since ended as completed: a|b")


@pytest.mark.parametrize("provider", [FakeOpenAI, FakeAnthropic])
async def test_a_strict_provider_takes_the_history_after_a_cancel_during_a_tool(stack, provider):
    gate = Gate()

    @tool
    async def ship(order: str) -> str:
        """Ship an order."""
        await gate.pass_through(order)
        return "Shipped."

    turns = [[fake_call("ship", order="A"), fake_call("ship", order="B")], "Stopped."]
    async with provider(turns) as fake:
        await stack.up(Agent("chat", tools=[ship]), models={"smart": fake.config()})
        first = await stack.submit("chat", "Ship both.", session="s")
        await gate.reached()
        await stack.ok("POST", f"/v1/runs/{first}/cancel")
        assert await say(stack, "Stop.") == "Stopped."
    begun, unmade = fake.requests[-1].conversation.results
    assert "is not known" in begun and "was not made" in unmade
    assert fake.rejections == []


MASKING = {
    "rules": [
        {
            "name": "pii",
            "guard": "personal_data",
            "action": "redact",
            "reversible": True,
            "stages": ["input"],
        }
    ]
}


@pytest.mark.parametrize("policy", [None, MASKING], ids=["as it is", "masked"])
async def test_an_address_from_turn_one_reaches_a_tool_in_turn_three(stack, policy):
    sent, seen = [], []

    @tool
    async def mail(to: str) -> str:
        """Send the receipt."""
        sent.append(to)
        return "Sent."

    def script(request):
        seen.extend(heard(request))
        wanted = getattr(request.messages[-1], "text", "") == "Send it."
        return call("mail", to=heard(request)[0].split()[-1]) if wanted else "Noted."

    tenants = {"acme": {"policy": policy}}
    await stack.up(Agent("chat", model=ScriptedModel(script), tools=[mail]), tenants=tenants)
    for text in ("I am ann@example.com", "Not bob@example.com", "Send it."):
        await say(stack, text, user="ann")
    assert sent == ["ann@example.com"]
    assert ("ann@example.com" in " ".join(seen)) == (policy is None)


async def test_sessions_and_their_messages_are_listed_in_pages(stack):
    await stack.up(chat())
    odd = "a/b ?%é"
    for text, session in [("1", odd), ("x", "other"), ("2", odd), ("3", odd)]:
        await say(stack, text, session, user="ann")
    await say(stack, "theirs", odd, who="globex", user="ann")
    await stack.result(await stack.submit("chat"))
    await listed(stack, 5, status="completed")

    async def pages(path, key, **query):
        page = await stack.ok("GET", path, **query)
        rest = await pages(path, key, **query | {"after": page["next"]}) if page["next"] else []
        return [page[key], *rest]

    found = await pages("/v1/sessions", "sessions", limit=1)
    assert [[(s["session"], s["user"]) for s in page] for page in found] == [
        [(odd, "ann")],
        [("other", "ann")],
    ]
    path = f"/v1/sessions/{quote(odd, safe='')}/messages"
    said = await pages(path, "messages", user="ann", limit=2)
    assert [[m["content"] for m in page] for page in said] == [
        ["1", "1", "2", "1|2"],
        ["3", "1|2|3"],
    ]
    assert [m["role"] for m in said[1]] == ["user", "assistant"]
    for wrong, query in [(path, {}), (path, {"user": "bob"}), ("/v1/sessions/%00/messages", {})]:
        assert (await stack.http("GET", wrong, **query)).problem == (404, "not_found")
    assert (await stack.ok("GET", "/v1/sessions", user="bob"))["sessions"] == []
