"""A marker reaches every table and stream that can hold a user's words, and then leaves them all.

The servers list the stores. So a new one fails this test until `Ada` has a path to it, or
`WORDLESS` says why it needs none.
"""

import re

import pytest

from tailrace import Ask, Client, ask_person, tool
from tailrace.models.scripted import call
from tests.erasure import searching
from tests.erasure.searching import MARK, in_files, in_nats, in_postgres, overwritten
from tests.gateway.kit import Gate, echo, listed, publish
from tests.gateway.travel import decide, pending, scripted
from tests.proxy.clients import lending
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.servers import TOKENS
from tests.support.stack import task_event
from tests.support.waiting import eventually
from tests.webhooks import kit as hooks
from tests.webhooks.conftest import trackers  # noqa: F401

ADA = f"standard:{MARK}"  # As a webhook names its user.

WORDLESS = {
    "ids, digests, times and amounts": """
        gateway.cursors gateway.rates gateway.tombstones gateway.firings ledger.cursors
        gateway.erasure_runs gateway.erasure_marks gateway.strays gateway.removed_runs
        ledger.shares memory.endings memory.receipts memory.tombstones KV_SEAL
    """,
    "the deployment's own": "memory.deployment memory.models KV_CONTROL",
    "the names of rules, and the kinds of finding": "gateway.verdicts",
    "the tenant's own": "guardrail.policies guardrail.policy_versions memory.vocabulary",
    "sealed under a key that only a browser has": "gateway.console_passes",
    "names its user only while it runs": "gateway.erasures",
    "in memory, for a minute at most": "OBJ_TRANSIT",
    "another tenant's": "INTAKE_globex RESULTS_globex",
}


def agents(gate):
    @tool(key=lambda to: "once")
    async def send(to: str) -> str:
        return f"Sent to {to}."

    @tool(trusted=True)
    async def note(text: str) -> str:
        return text

    send.authorize(lambda to: Ask(f"It is for {to}.", by_user=True))
    note.authorize(lambda: True)
    asker = scripted("asker", call("ask_person", question=f"Is it {MARK}?"), tools=[ask_person()])
    return (
        scripted("sender", call("send", to=MARK), tools=[send]),
        scripted("boss", call("asker", input=MARK), tools=[asker.as_tool()]),
        scripted("clerk", call("note", text=MARK), tools=[note]),
        lending(lambda client, _: client.say(MARK)),
        gate.agent(),
        echo(),
    )


class Ada:
    """She goes down every path, with a credential of her own."""

    def __init__(self, stack, token):
        self.stack, self.signed = stack, {"headers": {"Authorization": f"Bearer {token}"}}

    async def ok(self, method, path, body=None, **query):
        return await self.stack.ok(method, path, body, **self.signed, **query)

    async def completes(self, run):
        assert (await self.stack.result(run))["status"] == "completed"
        return run

    async def decides_and_answers(self):
        stack = self.stack
        runs = [await stack.submit(agent, user=ADA) for agent in ("sender", "boss")]
        asked = {each["kind"]: each for each in await pending(stack, 2)}
        edited = {"arguments": {"to": f"{MARK} 2"}, "reason": MARK}
        assert (await decide(stack, asked["approval"], **edited, **self.signed)).status == 200
        assert (
            await decide(stack, asked["question"], "answer", answer=MARK, user=ADA)
        ).status == 200
        for run in runs:
            await self.completes(run)

    async def forks_and_is_guarded(self):
        said = f"{MARK} password=hunter2hunter2"
        run = await self.completes(await self.stack.submit("echo", said, user=ADA, session=MARK))
        changes = {"message": MARK, "instructions": MARK, "id": MARK}
        fork = await self.stack.ok("POST", f"/v1/runs/{run}/fork", changes)
        await self.completes(fork["run_id"])
        assert (await self.stack.ok("GET", "/v1/verdicts"))["verdicts"]

    async def uses_the_model_proxy(self):
        await self.completes(await self.stack.submit("foreign", user=ADA))

    async def schedules(self):
        task = {"agent": "echo", "input": MARK, "session": MARK}
        await self.ok("PUT", f"/v1/schedules/{MARK}", {"task": task, "cron": "@yearly"})
        await self.ok("PUT", f"/v1/schedules/{MARK}-now", {"task": task, "delay": 0})
        await self.ok("POST", f"/v1/schedules/{MARK}/pause")

    async def talks_in_rooms(self):
        seats = {ADA: "owner", "bob": "participant"}
        wanted = {"agents": ["clerk", "held"], "lead": "clerk", "seats": seats, "title": MARK}
        room = f"/v1/rooms/{(await self.ok('POST', '/v1/rooms', wanted | {'id': MARK}))['id']}"
        await self.stack.ok("POST", f"{room}/seats", {"person": ADA, "seat": "owner"})
        for user in (ADA, "bob"):  # His turn is told what she said.
            said = {"text": MARK if user == ADA else "What?", "user": user, "steer": False}
            await self.stack.ok("POST", f"{room}/messages", said)
            await listed(self.stack, 1, user=user, agent="clerk", status="completed")
        await self.ok("POST", f"{room}/fork", {"message": MARK, "id": MARK})
        await self.ok("POST", f"{room}/messages", {"text": MARK, "to": ["held"], "id": MARK})

    async def sends_a_webhook(self):
        ticket = hooks.ticket(MARK)
        ticket["data"]["by"] = MARK
        answer = await hooks.send(self.stack, "standard", hooks.from_standard(ticket))
        assert answer.json["decision"] == "accepted"

    async def asks_for_pushes(self, url):
        run = await self.stack.submit("held", MARK, user=ADA)
        config = {"taskId": run, "id": MARK, "url": f"{url}/open/{MARK}", "token": MARK}
        asked = {"jsonrpc": "2.0", "id": 1, "method": "CreateTaskPushNotificationConfig"}
        headers = {"A2A-Version": "1.0", "Content-Type": "application/json"}
        headers |= self.signed["headers"]
        answer = await self.stack.ok(
            "POST", "/a2a/held", asked | {"params": config}, headers=headers
        )
        assert "result" in answer, answer

    async def is_remembered(self):
        fact = {"kind": "fact", "text": MARK, "subject": MARK, "predicate": MARK, "object": MARK}
        await self.ok("POST", "/v1/memory", {"memories": [fact]})
        await self.ok("PATCH", "/v1/memory/profile", {"fields": {MARK: MARK}})
        await self.ok("PUT", f"/v1/memory/working/{MARK}", {"value": MARK})
        await self.ok("POST", "/v1/console/links")

    async def leaves_work_waiting(self):
        """With no runner wakes stay in their queue, and with no guardrail tasks stay in intake."""
        stack = self.stack
        await stack.stop("runner")
        await stack.submit("echo", MARK, user=ADA)
        await stack.submit("echo", user=ADA, context=f"{MARK} " * 95_000)
        await stack.stop("guardrail")
        await publish(await stack.nats(), task_event("echo", MARK, user=ADA))
        await self.sends_a_webhook()


def is_wordless(store):
    return store.endswith(".migrations") or store in " ".join(WORDLESS.values()).split()


def as_one(stores):
    return {re.sub(r"^JOURNAL_\d+$", "JOURNAL", store) for store in stores}


@pytest.mark.settings(guards={"max_context_bytes": 1 << 20}, egress={"allow": ["127.0.0.1"]})
@pytest.mark.settings(tenants={"acme": {"user_budget": {"usd": "50", "per": "month"}}})
async def test_a_marker_reaches_every_store_and_leaves_none(
    stack,
    nats_server,
    postgres_url,
    trackers,  # noqa: F811
    monkeypatch,
):
    monkeypatch.setattr("tailrace_ledger.alerts._TENANTS", "SELECT '' WHERE false")  # They wait.
    gate, sender = Gate(), hooks.sender_tables(trackers.url, allow=[MARK])["standard"]
    endpoint = {"tenant": "acme", "url": f"{trackers.url}/absent", "secrets": ["hook"]}
    webhooks = {"senders": {"standard": sender}, "endpoints": {"ours": endpoint}}
    async with FakeAnthropic(lambda _: MARK) as model:
        options = {"webhooks": webhooks | {"retry_delays": []}, "models": {"smart": model.config()}}
        await stack.up(*agents(gate), **options)
        await stack.start("memory", **options)
        key = await stack.ok("POST", "/v1/keys", {"name": MARK, "user": ADA, "scopes": ["*"]})
        ada = Ada(stack, key["token"])
        await ada.decides_and_answers()
        await ada.forks_and_is_guarded()
        await ada.uses_the_model_proxy()
        await ada.schedules()
        await ada.talks_in_rooms()
        await ada.sends_a_webhook()
        await ada.asks_for_pushes(trackers.url)
        await ada.is_remembered()
        await gate.reached(2)
        await ada.leaves_work_waiting()
    await stack.ok("PUT", "/v1/budgets", {"scope": "user", "name": ADA, "usd": "0.000000001"})

    async def is_everywhere():
        stores = await searching.streams(nats_server) | await searching.tables(postgres_url)
        reached = await in_nats(nats_server) | await in_postgres(postgres_url)
        assert not as_one(reached) ^ as_one(each for each in stores if not is_wordless(each))
        return True

    await eventually(is_everywhere)
    await searching.analyze(postgres_url)
    quotable = await searching.quotable_columns(postgres_url)

    async with Client(stack.url, TOKENS["acme"], retry_for=0) as acme:
        receipt = await acme.erase_user(ADA)

    assert await in_nats(nats_server) | await in_postgres(postgres_url) == set()
    assert overwritten(in_files(nats_server)) == set()
    # Whether statistics quote a value depends on how often it occurs, so none that could may stay.
    sampled_again = await searching.analyzed_since(postgres_url, receipt.began_at)
    assert {each for each in quotable if each.rpartition(".")[0] not in sampled_again} == set()
    assert await searching.in_statistics(postgres_url) == set()
    [push] = (await stack.ok("GET", "/v1/audit", act="/a2a/push"))["entries"]
    assert push["details"] == {"host": "(erased)"}  # It may be a domain of her own.
