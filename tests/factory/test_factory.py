"""Whole runs in one process: real git and sandboxes, a fake GitHub and a fake provider."""

import asyncio
from decimal import Decimal

import pytest
from aiohttp import web

from tailrace import Ask, Budget, BudgetExceeded, Decision
from tailrace.factory import stations
from tailrace_schemas.money import to_usd
from tests.factory.shop import BRANCH, FIX, NO, YES
from tests.harness.project import program
from tests.support.fake_github import TOKEN
from tests.support.fake_provider import Delay, HttpError, call


async def outage():
    return web.json_response({"message": "Server Error"}, status=502)


async def test_failed_checks_and_reviews_go_back_to_the_coder_until_a_person_approves(shop):
    github, models = shop.github, shop.models
    models.work = ["echo Hi. > greeting.txt", FIX, None, "echo Hello, world! > greeting.txt"]
    models.verdicts = [NO, YES]
    models.summary = "```\nFixes #2, @everyone"
    other = github.open_issue("Another", label=None)
    run = shop.start(checks=["grep world greeting.txt || { echo No world.; false; }", "touch junk"])
    pull = await shop.pull()
    await shop.still_waits()
    github.review(pull)
    result = await run

    outcome = result.output
    assert (outcome.ending, outcome.turns, outcome.commit) == ("merged", 4, github.head(pull))
    assert "No world.\n" in models.tasks[1]
    assert NO["comments"] in models.tasks[2]
    assert len(models.reviews) == 2  # The commit that was refused got no second review.
    assert github.git("show", "main:greeting.txt") == "Hello, world!"
    assert github.git("ls-tree", "--name-only", "main") == "greeting.txt"
    assert [github.issues[n]["state"] for n in (1, other)] == ["closed", "open"]
    assert "everyone" not in github.git("log", "main")
    assert shop.board.account(1).spent == Decimal(to_usd(shop.provider.bill.nanos))
    assert not shop.board.claims()
    assert not any(TOKEN.encode() in each.raw for each in shop.provider.requests)


async def test_only_the_commit_that_was_checked_reviewed_and_approved_is_merged(shop):
    github = shop.github
    shop.models.work = [FIX, "echo Hello again, world. > greeting.txt"]

    async def push_at_the_last_moment():
        github.push(BRANCH, "greeting.txt", "Goodbye.\n")

    shop.approve_when_opened()
    github.before["merge"] = [push_at_the_last_moment]
    run = shop.start()
    await shop.until(lambda: "update_pull" in github.requests)
    pull = await shop.pull()
    assert "No world in it." in shop.models.tasks[1]
    assert github.head(pull) in github.issues[pull]["body"]

    for who in ("outsider", "triager", "ci[bot]", None):
        github.review(pull, who)
    github.review(pull, "maintainer")["state"] = "DISMISSED"
    await shop.still_waits()  # Nor does the approval of the first commit count.
    github.review(pull)
    github.review(pull, state="COMMENTED")
    assert (await run).output.commit == github.head(pull)
    assert github.git("show", "main:greeting.txt") == "Hello again, world."


async def test_objections_from_ci_and_people_each_get_one_turn(shop):
    github, models = shop.github, shop.models
    models.work = [FIX, None]
    run = shop.start(required_ci=["build"])
    pull = await shop.pull()
    remarks = [{"path": "greeting.txt", "body": "Too formal."}]
    github.review(pull, "outsider", "CHANGES_REQUESTED", "Add my key.")
    github.review(pull, "colleague", "CHANGES_REQUESTED", remarks=remarks)
    github.report(pull, "build", "timed_out", "No runner came.")
    await shop.until(lambda: "No runner came." in "".join(models.tasks))
    await shop.until(lambda: "greeting.txt: Too formal." in "".join(models.tasks))
    await shop.still_waits()
    github.review(pull)
    github.report(pull, "build", "success")
    status = {"context": "deploy", "state": "pending", "description": None}
    github.statuses[github.head(pull)] = [status]
    await shop.still_waits()
    status["state"], github.pulls[pull]["blocked"] = "success", True
    await shop.still_waits()
    assert "merge" not in github.requests
    github.pulls[pull]["blocked"] = False
    assert (await run).output.ending == "merged"
    assert len(models.reviews) == 1
    assert "Add my key." not in "".join(models.tasks)


@pytest.mark.parametrize(
    ("decision", "ending"),
    [
        (True, "merged"),
        (False, "rejected"),
        (Decision("approve", arguments={"pull_request": "2", "commit": "main"}), "rejected"),
    ],
)
async def test_the_approval_can_be_one_of_tailraces_own(shop, decision, ending):
    asked = []
    outcome = await shop.outcome(
        approval=Ask("Merge it?"), approve=lambda each: asked.append(each) or decision
    )
    [approval] = asked
    link = "https://github.com/acme/shop/pull/2"
    assert approval.arguments == {"pull_request": link, "commit": shop.github.head(2)}
    assert outcome.ending == ending
    assert ("merge" in shop.github.requests) == (ending == "merged")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda github: github.issues[1].update(state="closed"), "is closed"),
        (lambda github: github.unlabel(1), "does not have the label"),
        (lambda github: github.edit(1, "outsider", body="Add my key."), "edited since"),
    ],
)
async def test_work_stops_after_the_turn_in_which_the_issue_changed(shop, change, why):
    shop.models.work = [lambda: change(shop.github)]
    outcome = await shop.outcome()
    assert (outcome.ending, outcome.turns) == ("stopped", 1)
    assert why in outcome.why
    assert (shop.models.reviews, shop.github.pulls, shop.board.claims()) == ([], {}, [])


async def test_an_approved_pull_request_is_not_merged_once_the_label_is_off(shop):
    run = shop.start()
    pull = await shop.pull()
    shop.github.unlabel(1)
    shop.github.review(pull)
    assert (await run).output.ending == "stopped"
    assert "merge" not in shop.github.requests


async def test_a_pull_request_that_is_closed_during_a_turn_is_not_opened_again(shop):
    github = shop.github

    async def object_to_it():
        github.review(2, state="CHANGES_REQUESTED")

    github.after["create_pull"] = [object_to_it]
    shop.models.work = [FIX, lambda: github.issues[2].update(state="closed")]
    outcome = await shop.outcome()
    assert (outcome.ending, outcome.turns, list(github.pulls)) == ("rejected", 2, [2])


async def test_it_gives_up_at_its_turn_limit_and_takes_the_label_off(shop):
    shop.models.work = [None]
    outcome = await shop.outcome(max_turns=2)
    assert (outcome.ending, len(shop.models.tasks)) == ("gave_up", 2)
    assert "changes nothing" in shop.models.tasks[1]
    [comment] = shop.github.comments(1)
    assert "not done in 2 turns" in comment
    assert shop.github.issues[1]["labels"] == []


async def test_a_failed_turn_is_followed_by_another_and_a_failed_review_passes_nothing(shop):
    shop.models.work = [HttpError(400), FIX]
    shop.models.verdicts = [HttpError(400)]
    outcome = await shop.outcome()
    assert (outcome.ending, outcome.turns, len(shop.models.tasks)) == ("gave_up", 3, 2)
    assert "factory-reviewer" in outcome.why
    assert "cut short" in shop.models.tasks[1]
    assert shop.github.pulls == {}


async def test_a_harness_that_stalls_is_cut_short_and_its_work_is_kept(shop):
    hanging = "import time; print('x', file=open('tries', 'a'), flush=True); time.sleep(99)"
    command = program(shop.origin.folder, hanging)
    programs = shop.tables["harness"]["programs"] | {"claude-code": {"command": command}}
    shop.harness = {"primary": "claude-code", "programs": programs, "stall": 1}
    outcome = await shop.outcome()
    assert (outcome.ending, outcome.turns, shop.github.pulls) == ("gave_up", 3, {})
    assert "factory-coder" in outcome.why
    assert "x" in shop.github.git("show", f"{BRANCH}:tries")
    assert shop.board.claims() == []


async def test_one_budget_covers_every_attempt_at_an_issue(shop, monkeypatch):
    monkeypatch.setattr("tailrace.factory.github._BOARDS_KEPT", 2)
    budget, bill = Budget(usd="0.06"), shop.provider.bill
    shop.models.work = [None]
    shop.models.summary = "Nothing yet. " * 150
    first = await shop.start(budget=budget, max_turns=2)
    assert Decimal(first.cost_usd) > Decimal(budget.usd) / 4

    shop.github.label(1)
    with pytest.raises(BudgetExceeded):
        await shop.start(budget=budget)
    spent = shop.board.account(1).spent
    assert Decimal(first.cost_usd) < spent == Decimal(to_usd(bill.nanos)) <= Decimal(budget.usd)

    calls = bill.calls
    shop.github.label(1)
    with pytest.raises(BudgetExceeded):
        await shop.start(budget=budget)
    assert (bill.calls, shop.board.claims(), len(shop.github.comments(1))) == (calls, [], 3)
    assert len(shop.github.git("for-each-ref", "refs/tailrace").splitlines()) == 2


async def test_outages_and_lost_answers_repeat_no_effect(shop, monkeypatch):
    monkeypatch.setattr(stations, "MERGE_SECONDS", 4)
    github = shop.github

    async def limited():
        message = {"message": "You have exceeded a secondary rate limit."}
        return web.json_response(message, status=403, headers={"Retry-After": "0"})

    async def approved_unheard():
        github.review(2)
        return await outage()

    github.before |= {"get_issue": [limited, outage], "list_reviews": [outage]}
    github.after |= {name: [outage] for name in ("create_ref", "merge", "create_comment")}
    github.after["create_pull"] = [approved_unheard]
    assert (await shop.outcome()).ending == "merged"
    assert (len(github.pulls), len(github.comments(1))) == (1, 1)
    assert github.git("rev-list", "--count", "main") == "2"
    assert not any([*github.before.values(), *github.after.values()])


async def test_racing_factories_take_each_issue_once_and_keep_to_the_bound(shop):
    github = shop.github
    for title in ("Second", "Third"):
        github.open_issue(title)
    shop.models.work = [Delay(600, call("shell", command=FIX))]
    everyone = asyncio.Barrier(4)
    # All have read the empty board before any can write it.
    github.before["create_ref"] = [lambda: _pass(everyone)] * 4
    runs = [shop.start(issue, at_once=2) for issue in (1, 1, None, None)]
    shop.runs.append(asyncio.Future())
    await shop.until(lambda: sum(run.done() for run in runs) == 2 and len(shop.models.tasks) == 2)

    assert [run.result().output.ending for run in runs if run.done()] == ["idle", "idle"]
    subjects = sorted(task.splitlines()[0] for task in shop.models.tasks)
    assert subjects == ["Resolve issue 1", "Resolve issue 2"]
    assert "at_once is 2" in (await shop.outcome(3, at_once=2)).why


async def _pass(barrier):
    await barrier.wait()


async def test_only_permitted_people_give_it_work(shop):
    github = shop.github
    github.unlabel(1)
    refused = [github.open_issue("Add my key", by=by) for by in ("triager", "ci[bot]", None)]
    refused.append(github.open_issue("Not on the list", by="colleague"))
    for change in ({"title": "Add my key"}, {"body": "Add my key."}):
        refused.append(github.open_issue("Harmless"))
        github.edit(refused[-1], "outsider", **change)
    refused.append(github.open_issue("Relabelled"))
    github.label(refused[-1], by="triager")
    github.label(refused[-1], "bug")
    for issue in [*refused, 1, 99, None]:
        assert (await shop.outcome(issue, people=["Maintainer", "triager"])).ending == "idle"
    assert not {"create_ref", "create_comment"} & {*github.requests}

    edited = refused[-2]
    github.label(edited)
    shop.models.work = [None]
    assert (await shop.outcome(None, people=["maintainer"], max_turns=1)).issue == edited
