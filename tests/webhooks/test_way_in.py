"""From a signed request to a run, and back to the issue or thread."""

import asyncio
from collections import Counter
from datetime import timedelta
from urllib.parse import quote

import pytest
from aiohttp import web

from tailrace import Agent, Ask, ask_person, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.deliveries import Deliveries, Outgoing
from tailrace_gateway.webhooks.triggers import Origin, Triggers, Waiting
from tests.gateway.kit import listed as runs_listed
from tests.identity.conftest import own_postgres  # noqa: F401
from tests.identity.test_every_route import odd_ids
from tests.support.deliveries import gateway_pool, listed
from tests.support.fake_trackers import words_in
from tests.support.waiting import eventually
from tests.webhooks import kit
from tests.webhooks.kit import from_github, from_plane, from_slack, from_standard, posted, send

WRONG = "whsec_" + "d3Jvbmc="
DAYS_4 = 4 * 86_400
HOSTILE = "@everyone <!channel> <img src=x>\n```\n![](http://example.invalid/x)"
SECOND_OPINION = ["Another view."]
ECHO = Agent("echo", model=ScriptedModel(lambda _: HOSTILE))


async def decision(stack, sender, request):
    answer = await send(stack, sender, request)
    assert answer.status == 200, answer
    return answer.json["decision"]


async def audited(stack, act):
    return (await stack.ok("GET", "/v1/audit", act=act, limit=1000))["entries"]


async def test_a_wrong_signature_an_old_timestamp_and_a_redelivery_start_no_run(trackers, stack):
    await stack.up(ECHO, webhooks={"senders": kit.sender_tables(trackers.url)})
    for sender, signed, made in [
        ("github", from_github, kit.github_comment),
        ("slack", from_slack, kit.slack_message),
        ("plane", from_plane, kit.plane_comment),
        ("standard", from_standard, kit.ticket),
    ]:
        body, headers = signed(made("Hi."))
        for wrong in [signed(made("Hi."), WRONG), (body + b" ", headers), (body, {})]:
            assert (await send(stack, sender, wrong)).problem == (401, "unauthenticated")
        if sender in ("slack", "standard"):
            for age in (400, -400):
                assert (await send(stack, sender, signed(made("Hi."), age=age))).status == 401
        else:  # These sign no timestamp, but their payloads have a time.
            assert await decision(stack, sender, signed(made("Hi.", age=DAYS_4))) == "too_old"

        payload = made("Hi.")  # Each signing has a new delivery id, where the sender has one.
        at_once = await asyncio.gather(*(decision(stack, sender, signed(payload)) for _ in "123"))
        assert sorted(at_once) == ["accepted", "redelivery", "redelivery"]
        await stack.result(await started(stack, sender, signed(payload), "redelivery"))

    await runs_listed(stack, 4, status="completed")
    await runs_listed(stack, 4)
    await listed(stack, "delivered", 3)
    assert [path for path, _ in trackers.posts] == [
        "/github/repos/acme/shop/issues/12/comments",
        "/slack/chat.postMessage",
        f"/plane/api/v1/workspaces/acme/projects/{kit.PROJECT}/work-items/{kit.ITEM}/comments/",
    ]
    seen = Counter()
    for entry in await audited(stack, "/webhooks/"):
        seen[entry["details"].get("decision", entry["outcome"])] += entry["times"]
    assert seen == {"unauthenticated": 16, "too_old": 2, "accepted": 4, "redelivery": 12}

    comment, _, item = await posted(trackers, 3)
    returning = kit.plane_comment(item["comment_html"], external_source=item["external_source"])
    for sender, request, expected in [
        ("github", from_github(kit.github_comment(comment["body"])), "own_message"),
        ("slack", from_slack(kit.slack_message("Hi.", "UBOT")), "own_message"),
        ("plane", from_plane(returning), "own_message"),
        ("github", from_github(kit.github_comment("Hi.", kit.account("eve"))), "not_allowed"),
        ("github", from_github({}, event="push"), "no_rule"),
        ("github", from_github({}, event="ping"), "handshake"),
    ]:
        assert await decision(stack, sender, request) == expected
    assert (await send(stack, "nobody", (b"", {}))).problem == (404, "not_found")
    assert (await send(stack, "github", from_github([]))).problem == (400, "invalid_request")
    await runs_listed(stack, 4)


async def started(stack, sender, request, expected="accepted"):
    """The run, once intake has taken it."""
    answer = (await send(stack, sender, request)).json
    assert answer["decision"] == expected

    async def exists():
        return (await stack.http("GET", f"/v1/runs/{answer['run_id']}")).status == 200

    await eventually(exists)
    return answer["run_id"]


async def test_an_event_outlasts_an_outage_and_is_answered_by_each_tagged_model(trackers, stack):
    model = {"api": "scripted", "model": f"{__name__}:SECOND_OPINION"}
    options = {
        "models": dict.fromkeys(["opus", "kimi", "dear"], model),
        "webhooks": {"senders": kit.sender_tables(trackers.url, tags=["opus", "kimi"])},
    }
    await stack.up(ECHO, without=["guardrail"], **options)
    request = from_github(kit.github_comment("[Kimi][dear] Why?"), form=True)
    run = (await send(stack, "github", request)).json["run_id"]
    await stack.stop("gateway")
    await stack.start("gateway", **options)
    await stack.start("guardrail", **options)

    first, second = [each["body"] for each in await posted(trackers, 2)]
    assert "`echo · scripted`\n\n    @everyone <!channel>" in first
    assert second.endswith(f"`echo · kimi ({model['model']})`\n\n    Another view.")
    accepted = (await stack.events(run))[0]
    user = f"github:{kit.account()['id']}"
    assert accepted["user"] == user
    assert {
        "input": "Leak\n\nIt drips.\n\n[Kimi][dear] Why?",
        "trusted": False,
        "models": ["kimi"],
        "session": "github:acme/shop/12",
        "principal": "webhook:github",
    }.items() <= accepted["data"].items()

    await stack.start("memory", **options)
    removed = (await stack.ok("DELETE", f"/v1/users/{user}"))["removed"]
    assert (removed["webhooks"], removed["deliveries"]) == (1, 2)
    assert user not in str(await audited(stack, "POST"))
    assert await decision(stack, "github", request) == "accepted"

    async def is_refused_and_forgotten():
        async with gateway_pool(stack) as pool:
            return not await pool.fetch("SELECT FROM triggers UNION ALL SELECT FROM deliveries")

    await eventually(is_refused_and_forgotten)
    assert (await audited(stack, "/v1/tasks"))[0]["outcome"] == "conflict"
    async with gateway_pool(stack) as pool:
        late = Outgoing(f"{trackers.url}/open/late", b"{}")
        assert not await Deliveries(pool).enqueue("acme", "a", late, kind="", user=user, run=run)


async def test_a_sender_is_answered_while_postgres_is_slow_and_its_retry_adds_nothing(
    trackers, stack, monkeypatch
):
    await stack.up(ECHO, webhooks={"senders": kit.sender_tables(trackers.url)})
    request = from_slack(kit.slack_message("Hi."))
    async with gateway_pool(stack) as pool, pool.acquire() as db, db.transaction():
        await db.execute("LOCK TABLE triggers")
        with monkeypatch.context() as patch:
            patch.setattr("tailrace_gateway.webhooks.door.ANSWER_SECONDS", 0.05)
            assert (await send(stack, "slack", request)).problem == (503, "unavailable")
    await posted(trackers, 1)
    assert await decision(stack, "slack", request) == "redelivery"


async def test_a_task_that_intake_refuses_is_answered_and_may_come_again(trackers, stack):
    await stack.up(without=["runner"], webhooks={"senders": kit.sender_tables(trackers.url)})
    request = from_plane(kit.plane_comment("<p>Hi.</p>"))
    await send(stack, "plane", request)
    assert "could not be started: unknown_agent" in (await posted(trackers, 1))[0]["comment_html"]

    async def is_taken_anew():
        return await decision(stack, "plane", request) == "accepted"

    await stack.start("runner", ECHO)
    await eventually(is_taken_anew)
    assert "&lt;img src=x&gt;" in (await posted(trackers, 2))[1]["comment_html"]


async def test_only_named_people_with_the_scope_approve_from_slack(trackers, stack):
    paid = []

    @tool(effect="write", scopes=["pay"])
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "Paid."

    @pay.authorize
    def always(amount):
        return Ask("Large.", scope="approve:payments")

    script = [call("ask_person", question="How?", options=["Cash", "Card"]), call("pay", amount=9)]
    agent = Agent("echo", model=ScriptedModel([*script, "Done."]), tools=[pay, ask_person()])
    approvers = {"UBO": {"name": "bo", "scopes": ["approve:payments"]}, "UCY": {"name": "cy"}}
    slack = kit.sender_tables(trackers.url)["slack"]
    slack |= {"approvers": approvers, "approvals_channel": "COPS", "scopes": ["pay"]}
    await stack.up(agent, webhooks={"senders": {"slack": slack}})

    async def click(message, action, user, posts):
        """What is posted because of it, by method."""
        trackers.posts.clear()
        answer = await send(stack, "slack", from_slack(kit.slack_click(message, action, user)))
        assert answer.status == 200
        await posted(trackers, posts)
        return [(path.rpartition(".")[2], body) for path, body in trackers.posts]

    mention = kit.slack_message("<@UBOT> Pay.")
    run = await started(stack, "slack", from_slack(mention))
    [question] = await posted(trackers, 1)
    assert question["thread_ts"] == mention["event"]["ts"]
    posts = await click(question, "answer-1", "UANN", 4)
    asked = {body["channel"]: body for _, body in posts if "Approve" in words_in(body["blocks"])}
    assert asked.keys() == {"C1", "COPS"} and '"amount": 9' in words_in(asked["C1"]["blocks"])

    for user, why in [("UANN", "not one of the approvers"), ("UCY", "lacks the scope")]:
        [(method, told)] = await click(asked["COPS"], "approve", user, 1)
        assert (method, told["user"]) == ("postEphemeral", user) and why in words_in(told["blocks"])
    assert not paid

    posts = await click(asked["COPS"], "approve", "UBO", 4)
    updated = words_in(dict(posts)["update"]["blocks"])
    assert updated.endswith("Approved by bo (webhook:slack).") and "Deny" not in updated
    assert (await stack.result(run))["output"] == "Done." and paid == [9]
    [(_, told)] = await click(asked["C1"], "deny", "UBO", 1)
    assert "already approved" in words_in(told["blocks"])
    outcomes = [entry["outcome"] for entry in await audited(stack, "/v1/approvals/")]
    assert outcomes == ["conflict", "ok", "forbidden", "forbidden", "ok"]


async def test_only_a_senders_own_secret_opens_its_door(trackers, stack, monkeypatch):
    monkeypatch.setenv("TAILRACE_SECRET_GLOBEX__HOOK", WRONG)
    senders = kit.sender_tables(trackers.url)
    theirs = senders["standard"] | {"tenant": "globex"}
    await stack.up(ECHO, webhooks={"senders": senders | {"theirs": theirs}})
    body, headers = from_standard(kit.ticket("Hi.") | {"tenant": "globex"})
    assert (await send(stack, "theirs", (body, headers))).status == 401
    for name in senders:
        for who in ("acme", "globex", "operator"):
            assert (await stack.http("POST", f"/webhooks/{name}", body, who=who)).status == 401
    for odd in odd_ids("standard"):
        assert (await send(stack, quote(odd, safe=""), (body, headers))).status in (404, 405), odd
    posing = headers | stack.headers("operator") | {"Tailrace-Tenant": "globex"}
    run = await started(stack, "standard", (body, posing))
    assert (await stack.http("GET", f"/v1/runs/{run}", who="globex")).status == 404
    await runs_listed(stack, 1)


async def test_no_secret_waits_in_postgres_and_a_policy_still_sees_it(trackers, stack):
    secret = "AKIA" + "IOSFODNN7EXAMPL2"
    senders = kit.sender_tables(trackers.url)
    senders["slack"]["rules"][0]["agent"] = "strict"
    rule = {"name": "keys", "guard": "secrets", "action": "block", "agents": ["strict"]}
    options = {"webhooks": {"senders": senders}, "tenants": {"acme": {"policy": {"rules": [rule]}}}}
    await stack.up(ECHO, Agent("strict", model=ScriptedModel(["Hi."])), **options)
    async with gateway_pool(stack) as pool:
        await pool.execute("""
            CREATE TABLE written (task bytea);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS
            $$ BEGIN INSERT INTO written VALUES (NEW.task); RETURN NULL; END $$;
            CREATE TRIGGER note AFTER INSERT ON triggers FOR EACH ROW EXECUTE FUNCTION note()
        """)
        run = await started(stack, "standard", from_standard(kit.ticket(f"Use {secret} now.")))
        assert await decision(stack, "slack", from_slack(kit.slack_message(secret))) == "blocked"
        [(stored,)] = await pool.fetch("SELECT task FROM written")
    assert secret.encode() not in stored and b"Use [REDACTED:" in stored
    assert (await stack.events(run))[0]["data"]["input"].startswith("Use [REDACTED:")
    assert "could not be started" in words_in((await posted(trackers, 1))[0]["blocks"])
    entries = await audited(stack, "/webhooks/")
    assert secret not in str(entries) and entries[-1]["details"]["redacted"]


async def test_an_event_that_comes_without_postgres_starts_when_it_is_back(
    own_postgres,  # noqa: F811
    trackers,
    stack,
):
    options = {"postgres_url": own_postgres.url}
    await stack.up(ECHO, webhooks={"senders": kit.sender_tables(trackers.url)}, **options)
    request = from_github(kit.github_comment("Hi."))
    async with own_postgres.away():
        for _ in "12":
            assert (await send(stack, "github", request)).problem == (503, "unavailable")
    await posted(trackers, 1)
    await runs_listed(stack, 1)


@pytest.mark.parametrize("sender", ["github", "slack"])
async def test_a_reply_whose_answer_is_lost_is_posted_once(trackers, stack, sender):
    options = {"webhooks": {"senders": kit.sender_tables(trackers.url)}}
    await stack.up(ECHO, **options)

    async def ask():
        slack, github = from_slack(kit.slack_message("Hi.")), from_github(kit.github_comment("Hi."))
        await started(stack, sender, slack if sender == "slack" else github)

    trackers.lost_answers = 1
    await ask()
    await listed(stack, "delivered", 1)
    trackers.troubles.append(web.Response(status=502))  # This one was not posted.
    await ask()
    await listed(stack, "delivered", 2)
    assert [each.method for each in trackers.attempts] == ["POST", "GET", "POST", "GET", "POST"]

    trackers.gates[trackers.attempts[0].path] = gate = asyncio.Event()
    await ask()
    await eventually(lambda: len(trackers.attempts) == 6)
    await stack.stop("gateway")
    gate.set()
    await posted(trackers, 3)
    await stack.start("gateway", **options)
    await listed(stack, "delivered", 3)
    await posted(trackers, 3)

    if sender == "slack":
        trackers.lost_answers, trackers.may_read_slack = 1, False
        await ask()
        [failed] = await listed(stack, "failed", 1)
        assert "may have been posted" in failed["error"] and "missing_scope" in failed["error"]
        await posted(trackers, 4)
        await stack.ok("POST", f"/v1/deliveries/{failed['id']}/resend")
        await posted(trackers, 5)


async def test_old_events_are_swept_unless_their_run_is_kept(trackers, stack):
    options = {"webhooks": {"senders": kit.sender_tables(trackers.url)}}
    await stack.up(ECHO, **options)
    kept = await started(stack, "standard", from_standard(kit.ticket("Hi.")))
    await runs_listed(stack, 1)
    await stack.stop("gateway")
    async with gateway_pool(stack) as pool:
        for run in ("old", "new"):
            origin = Origin("standard", run, "echo", None, "")
            await Triggers(pool).add("acme", Waiting(run, None, origin, None))
        long_ago = SYSTEM_CLOCK.now() - timedelta(days=stack.settings.storage.retention_days + 1)
        await pool.execute("UPDATE triggers SET received_at = $1 WHERE run <> 'new'", long_ago)
        await stack.start("gateway", **options)

        async def is_swept():
            return {run for (run,) in await pool.fetch("SELECT run FROM triggers")} == {kept, "new"}

        await eventually(is_swept)
