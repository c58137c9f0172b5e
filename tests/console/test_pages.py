"""Sessions, rights and each act, as plain HTTP."""

import html
import json
import re
from datetime import UTC, datetime, timedelta

import aiohttp
import asyncpg
import pytest
from yarl import URL

from tailrace.replay.recording import Recording
from tailrace_cli.commands.console import console
from tailrace_cli.dev.ports import free_port
from tailrace_gateway.console import pages_spend, passes
from tailrace_gateway.console.door import PAGES
from tailrace_gateway.console.signing_in import COOKIE, SECURE_COOKIE
from tailrace_gateway.web import ROUTES
from tests.console.shop import MARKUP, TICKET, approval_of, approved, refunded
from tests.support.deliveries import gateway_pool
from tests.support.servers import OPERATOR_TOKEN, TOKENS
from tests.support.stack import task_event
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

OWN = {"Sec-Fetch-Site": "same-origin"}


class Visitor:
    def __init__(self, shop):
        self.shop, self.url, self.cookie, self.csrf = shop, shop.url, "", ""

    async def send(self, method, path, form=None, headers=OWN):
        headers = headers | {"Cookie": f"{COOKIE}={self.cookie}"}
        async with aiohttp.request(
            method, URL(self.url + path), data=form, headers=headers, allow_redirects=False
        ) as answer:
            answer.page = await answer.text()
        answer.said = " ".join(html.unescape(re.sub("<[^>]*>", " ", answer.page)).split())
        answer.to = answer.headers.get("Location")
        if COOKIE in answer.cookies:
            self.cookie = answer.cookies[COOKIE].value
        if found := re.search('name="csrf" value="(\\w+)"', answer.page):
            self.csrf = found[1]
        return answer

    async def get(self, path):
        return await self.send("GET", path)

    async def post(self, path, **form):
        return await self.send("POST", path, {"csrf": self.csrf, **form})

    async def shows(self, path, words):
        async def look():
            assert words in (await self.get(path)).said
            return True

        await eventually(look)


async def visitor(shop, token=TOKENS["acme"]):
    signed = Visitor(shop)
    assert (await signed.post("/sign-in", token=token)).status == 303
    await signed.get("/runs")
    return signed


async def key(shop, *roles, **more):
    return await shop.ok("POST", "/v1/keys", {"name": "test", "roles": roles, **more})


def filled(path):
    return re.sub("{.*?}", "x", path)


async def test_every_page_needs_a_session_and_has_the_policy(shop):
    for page in PAGES:
        bearer = OWN | shop.headers()
        answer = await Visitor(shop).send(page.method, filled(page.path), headers=bearer)
        assert (answer.status, answer.to.partition("?")[0]) == (303, "/sign-in"), page
        policy = answer.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy


async def test_the_cookie_opens_no_route_of_the_api(shop):
    operator = await visitor(shop, OPERATOR_TOKEN)
    for route in (each for each in ROUTES if each.anonymous is None):
        assert (await operator.send(route.method, filled(route.path))).status == 401, route
    as_token = {"Authorization": f"Bearer {operator.cookie}"}
    assert (await operator.send("GET", "/v1/whoami", headers=as_token)).status == 401


async def test_every_form_needs_its_own_sessions_token_and_origin(shop):
    mine, other = await visitor(shop, OPERATOR_TOKEN), await visitor(shop, OPERATOR_TOKEN)
    elsewhere = {"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}, {}
    tries = [({}, OWN), ({"csrf": other.csrf}, OWN), *(({"csrf": mine.csrf}, h) for h in elsewhere)]
    for page in (each for each in PAGES if each.method == "POST"):
        for form, headers in tries:
            answer = await mine.send("POST", filled(page.path), form, headers)
            assert answer.status == 403 and "This form" in answer.said, page
    for headers in elsewhere:
        answer = await Visitor(shop).send("POST", "/sign-in", {"token": OPERATOR_TOKEN}, headers)
        assert answer.status == 403 and not answer.cookies


async def test_a_session_works_at_any_gateway_until_it_is_ended(shop):
    port = free_port()
    await shop.start("gateway 2", gateway={"port": port})
    mine = await visitor(shop)
    mine.url, cookie = f"http://127.0.0.1:{port}", mine.cookie
    assert (await mine.get("/runs")).status == 200
    await mine.post("/sign-out")
    await shop.stop("gateway 2")
    mine.url, mine.cookie = shop.url, cookie
    assert (await mine.get("/runs")).to == "/sign-in?next=%2Fruns"


async def test_an_open_stream_ends_with_its_session(shop):
    mine, run = await visitor(shop), await shop.submit("support", TICKET)
    await approval_of(shop, run)
    cookie = {"Cookie": f"{COOKIE}={mine.cookie}"}
    async with aiohttp.request("GET", f"{shop.url}/runs/{run}/live", headers=cookie) as news:
        last = b"id: %d\nevent: change\ndata:\n\n" % len(await shop.events(run))
        await news.content.readuntil(last)
        await mine.post("/sign-out")
        await shop.ok("POST", f"/v1/runs/{run}/cancel")
        assert b"change" not in await news.read()


async def test_the_cookie_is_guarded_and_postgres_holds_no_secret(shop):
    form = {"token": TOKENS["acme"], "next": "//elsewhere.example"}
    answer = await Visitor(shop).send("POST", "/sign-in", form, OWN | {"Origin": "https://console"})
    cookie = answer.cookies[SECURE_COOKIE]
    assert (cookie["httponly"], cookie["secure"], cookie["samesite"]) == (True, True, "lax")
    assert answer.to == "/runs"
    planted, over_https = await visitor(shop), OWN | {"Origin": "https://console"}
    refused = await planted.send("POST", "/agents/greeter", {"csrf": planted.csrf}, over_https)
    assert refused.to == "/sign-in"  # Any host of the domain can set the plain name.
    async with gateway_pool(shop) as pool:
        stored = repr([tuple(row) for row in await pool.fetch("SELECT * FROM console_passes")])
    assert cookie.value not in stored and TOKENS["acme"] not in stored


async def test_a_link_is_no_session_and_expires(shop, monkeypatch):
    async def code():
        return (await shop.ok("POST", "/v1/console/links"))["path"].partition("#")[2]

    early = Visitor(shop)
    early.cookie = await code()
    assert (await early.get("/runs")).status == 303
    brief = passes.LINK._replace(lasts=timedelta(0))
    monkeypatch.setattr("tailrace_gateway.routes_oversight.LINK", brief)
    assert (await Visitor(shop).post("/sign-in", code=await code())).status == 401


async def test_the_command_prints_a_link_for_its_own_credential(shop, monkeypatch, capsys):
    made = await key(shop, "observer")
    monkeypatch.setenv("TAILRACE_URL", shop.url)
    monkeypatch.setenv("TAILRACE_TOKEN", made["token"])
    await console()
    address, _, code = capsys.readouterr().out.strip().partition("#")
    assert address == f"{shop.url}/sign-in"
    mine = Visitor(shop)
    await mine.post("/sign-in", code=code)
    assert f"acme {made['id']}" in (await mine.get("/runs")).said


async def test_an_observer_reads_and_changes_nothing(shop, pages):
    observer = await visitor(shop, (await key(shop, "observer"))["token"])
    shown = await observer.get(pages["approval"])
    assert "takes the scope approvals:decide" in shown.said and 'value="approve"' not in shown.page
    for path, form in {
        f"{pages['approval']}/decide": {"decision": "approve"},
        f"{pages['waiting run']}/cancel": {},
        pages["fork"]: {},
        "/agents/greeter": {"f0": "Hi."},
        "/switches/stop": {},
        "/tenant": {"tenant": "globex"},
        "/deliveries/resend": {},
        f"{pages['schedule']}/pause": {},
        "/memory/erase": {"user": "ada", "confirmation": "ada"},
    }.items():
        assert (await observer.post(path, **form)).status == 403, path
    assert (await observer.get(pages["prompt"])).status == 403
    assert (await shop.ok("GET", pages["approval"].replace("inbox", "v1/approvals")))[
        "status"
    ] == "pending"


async def test_a_tenant_and_a_user_see_only_their_own(shop, pages):
    neighbour = (await key(shop, "admin", user="bob"))["token"]
    for token in (TOKENS["globex"], neighbour):
        stranger = await visitor(shop, token)
        for path in (*pages.values(), f"{pages['run']}/export", f"{pages['waiting run']}/live"):
            answer = await stranger.get(path)
            assert "injected" not in answer.page and "hide-contacts" not in answer.page, path
            is_theirs = re.search("(run|apr|room)_", path) and "prompt" not in path
            assert answer.status == 404 if is_theirs else answer.status < 500, path
        assert (await stranger.post(f"{pages['approval']}/decide", decision="deny")).status == 404


async def test_the_operator_changes_tenant_and_old_forms_end(shop, pages):
    operator = await visitor(shop, OPERATOR_TOKEN)
    assert (await operator.get(pages["run"])).status == 200
    await operator.post("/tenant", tenant="globex")
    assert (await operator.post("/switches/stop")).status == 403
    assert (await operator.get(pages["run"])).status == 404


async def test_the_stop_switch_queue_depth_and_runners(shop):
    operator = await visitor(shop, OPERATOR_TOKEN)
    await operator.post("/switches/stop", agent="dispatcher", reason="A drill.")
    run = await shop.submit("dispatcher")
    await operator.shows("/agents/dispatcher", "Queued 1 the oldest")
    await operator.shows(f"/runs/{run}", "The stop switch is on. A drill.")
    [theirs] = [
        each
        for each in (await shop.ok("GET", "/v1/activity", who="globex"))["agents"]
        if each["agent"] == "dispatcher"
    ]
    assert (theirs["queued"], theirs["stopped"], theirs["runners"][0]["busy"]) == (0, False, None)
    await operator.post("/switches/resume", tenant="acme", agent="dispatcher")
    await shop.reaches(run, "outcome_unknown")
    assert any("/v1/switches" in e["act"] for e in (await shop.ok("GET", "/v1/audit"))["entries"])

    await shop.stop("runner")
    await operator.shows("/agents/dispatcher", "No runner has this agent")
    await shop.start("runner")
    await operator.shows("/agents/dispatcher", "1 runner")


async def test_a_refused_form_keeps_what_was_typed_and_a_repeat_is_one_run(shop):
    mine, form = await visitor(shop), {"f0": "A-1", "f1": "Kept words", "nonce": "1"}
    refused = await mine.post("/agents/support", **form, f3="1.5")
    assert refused.status == 422 and "input.items" in refused.said and "Kept words" in refused.said
    first, second = [await mine.post("/agents/support", **form) for _ in range(2)]
    assert first.to == second.to and first.to.startswith("/runs/run_")


async def test_edited_arguments_an_answer_and_an_unknown_outcome(shop):
    mine = await visitor(shop)
    runs = [await shop.submit(*each) for each in (["support", TICKET], ["curious"], ["dispatcher"])]
    decide = f"/inbox/{await approval_of(shop, runs[0])}/decide"
    assert (await mine.post(decide, decision="approve", arguments="{")).status == 422
    await mine.post(decide, decision="approve", arguments='{"order_id": "B-2", "dollars": 5}')
    await mine.post(
        f"/inbox/{await approval_of(shop, runs[1])}/decide", decision="answer", answer="red"
    )
    await shop.reaches(runs[2], "outcome_unknown")
    shown, resolve = await mine.get(f"/inbox/{runs[2]}"), f"/inbox/{runs[2]}/resolve"
    assert "1 Mill Lane" in shown.said
    assert (await mine.post(resolve, outcome="happened", key="an earlier call's")).status == 409
    await mine.post(
        resolve, outcome="happened", key=re.search('"key" value="(.*?)"', shown.page)[1]
    )
    assert [(await shop.result(run))["status"] for run in runs] == ["completed"] * 3
    assert ("B-2", 5) in refunded


async def test_an_export_and_a_case_are_what_the_commands_take(shop, pages):
    mine = await visitor(shop)
    assert (
        len(Recording.parse((await mine.get(f"{pages['parent run']}/export")).page.encode()).runs)
        == 2
    )
    case = json.loads((await mine.get(f"{pages['case']}?download=true")).page)
    assert case["input"]["complaint"] == MARKUP
    assert [each["tool"] for each in case["tools"]] == ["look_up_order", "refund"]


async def test_verdicts_are_listed_once_and_erased_with_their_user(shop):
    async def verdicts(**query):
        return (await shop.ok("GET", "/v1/verdicts", **query))["verdicts"]

    mine = await visitor(shop)
    run = await shop.submit("support", TICKET | {"complaint": "Mail b@example.com"}, user="leaver")
    await approved(shop, run)
    fork = (await shop.ok("POST", f"/v1/runs/{run}/fork", {"step": 3}))["run_id"]
    await mine.shows(f"/runs?id={fork[:20]}", "completed")
    own = [each for each in await verdicts(action="redact") if each["run_id"] in (run, fork)]
    assert [(each["run_id"], each["stage"]) for each in own] == [
        (run, "tool_result"),
        (run, "input"),
    ]
    page = await shop.ok("GET", "/v1/verdicts", limit=1)
    assert await verdicts(after=page["next"]) == (await verdicts())[1:]
    assert await verdicts(agent="greeter") == await verdicts(action="ask") == []

    assert "Erase leaver from acme?" in (await mine.post("/memory/erase", user="leaver")).said
    assert (await mine.post("/memory/erase", user="leaver", confirmation="lever")).status == 422
    assert (await mine.get(f"/runs/{run}")).status == 200
    assert "Runs 2" in (await mine.post("/memory/erase", user="leaver", confirmation="leaver")).said
    assert run not in repr(await verdicts())


async def test_a_task_that_is_blocked_at_the_door_is_listed(shop):
    answer = await shop.offer(task_event("manager", "Ring +44 20 7946 0958."))
    assert answer.json["code"] == "guard_blocked"
    shown = await (await visitor(shop)).get("/verdicts?action=block")
    assert "Not accepted block manager input phone no-phones" in shown.said
    assert "7946 0958" not in shown.page
    assert (await shop.ok("GET", "/v1/verdicts", who="globex"))["verdicts"] == []


async def test_a_search_by_too_few_digits_says_what_to_give(shop):
    assert "at least its first four" in (await (await visitor(shop)).get("/runs?id=c4")).said
    assert (await shop.http("GET", "/v1/runs", id="run_c4")).status == 400


async def test_spend_counts_the_range_and_a_budget_its_own_period(shop, monkeypatch):
    today = datetime.now(UTC).date()
    await shop.ok(
        "PUT",
        "/v1/budgets",
        {"scope": "tenant", "usd": "100"},
        who="operator",
        headers={"Tailrace-Tenant": "globex"},
    )
    ledger = await asyncpg.connect(shop.settings.postgres_url.get_secret_value())
    await ledger.executemany(
        "INSERT INTO ledger.daily"
        " VALUES ('globex', $1, $2, 'a', '', 'model', 'm', 1, $3, $4, 0, 0, 0, 0)",
        [
            (today, "ann", 2 * 10**9, 10**9),
            (today, "bo", 3 * 10**9, 0),
            (today - timedelta(days=40), "ann", 40 * 10**9, 0),
        ],
    )
    await ledger.close()
    theirs = await visitor(shop, TOKENS["globex"])
    for by in ("agent", "model", "user"):
        said = (await theirs.get(f"/spend?by={by}&days=7")).said
        assert "Spent $5.00 Of that, estimated $1.00" in said
        assert f"{today} · globex · $4.00 spent" in said
        assert f"{today} · globex · $1.00 estimated" in said
    assert "ann $42.00 $1.00 2" in (await theirs.get("/spend?by=user&days=90")).said

    monkeypatch.setattr(pages_spend, "_LISTED", 1)
    await shop.ok("PUT", "/v1/budgets", {"scope": "user", "usd": "50"}, who="globex")
    said = (await theirs.get("/spend?by=user&days=7&budget=user:ann")).said
    assert "Spent $5.00 Of that, estimated $1.00" in said
    assert "1 more are in" in said
    assert f"{today} · others · $1.00 estimated" in said
    assert f"{today} · ann · $1.00 estimated" in said  # Against her budget.


async def test_schedules_memories_and_deliveries_are_acted_on(shop, pages):
    mine = await visitor(shop)
    await shop.ok(
        "PUT", "/v1/schedules/x", {"task": {"agent": "greeter", "input": ""}, "delay": 1e6}
    )
    for act, said in ("pause", "x paused"), ("resume", "x active"), ("delete", "was deleted"):
        assert said in (await mine.get((await mine.post(f"/schedules/x/{act}")).to)).said
    fact = {"memories": [{"kind": "fact", "text": "Likes tea."}]}
    [made] = (await shop.ok("POST", "/v1/memory", fact, user="ada"))["ids"]
    assert "Likes tea." in (await mine.get("/memory?name=ada&q=tea")).said
    assert (
        "Nothing is"
        in (await mine.get((await mine.post("/memory/forget?name=ada", id=made)).to)).said
    )
    assert "[returns.md#0-" in (await mine.get(pages["documents"])).said
    [failed] = (await shop.ok("GET", "/v1/deliveries"))["deliveries"]
    assert (await mine.post(f"/deliveries/{failed['id']}/resend")).to == "/deliveries?done=resent"


async def test_odd_parameters_get_a_page_and_never_a_fault(shop, pages):
    mine = await visitor(shop)
    names = "id status agent user after before page step request by days budget of name q in start"
    for path in pages.values():
        for odd in ("%00", "9" * 30):
            query = "&".join(f"{name}={odd}" for name in names.split())
            answer = await mine.get(f"{path.partition('?')[0]}?{query}")
            assert answer.status < 500 and answer.content_type == "text/html", (path, odd)
