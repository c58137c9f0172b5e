"""From a signed request to a run, and back to the issue or thread."""

import asyncio
from collections import Counter

from tailrace import Agent, Ask, ask_person, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace_gateway.deliveries import Deliveries, Outgoing
from tests.gateway.kit import listed as runs_listed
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
