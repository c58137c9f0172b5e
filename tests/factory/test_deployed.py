"""The factory in a deployment of real processes, started as the example starts it."""

import asyncio
import hashlib
import hmac
import json
import runpy
import tomllib
from datetime import UTC, datetime
from decimal import Decimal

import aiohttp
import pytest
import tomlkit

from tailrace import Client
from tailrace.config import Settings
from tests.factory.shop import BRANCH
from tests.support.deployment import REPOSITORY
from tests.support.fake_provider import Delay
from tests.support.waiting import eventually

EXAMPLE = REPOSITORY / "examples" / "factory"
CONFIG = tomllib.loads((EXAMPLE / "tailrace.toml").read_text())
HOOK_SECRET = "the-secret-of-the-webhook"


def test_the_example_is_sound():
    Settings(**CONFIG)
    factory = runpy.run_path(EXAMPLE / "agents.py")["factory"]
    assert factory.name == CONFIG["webhooks"]["senders"]["github"]["rules"][0]["agent"]


async def announce_label(gateway, number):
    issue = {"id": 1, "number": number, "title": "Greet", "updated_at": datetime.now(UTC)}
    payload = {
        "action": "labeled",
        "sender": {"id": 1, "login": "maintainer", "type": "User"},
        "repository": {"full_name": "acme/shop"},
        "label": {"name": "factory"},
        "issue": issue,
    }
    body = json.dumps(payload, default=datetime.isoformat).encode()
    signature = hmac.new(HOOK_SECRET.encode(), body, hashlib.sha256).hexdigest()
    headers = {"X-GitHub-Event": "issues", "X-Hub-Signature-256": f"sha256={signature}"}
    url = f"{gateway}/webhooks/github"
    async with aiohttp.request("POST", url, data=body, headers=headers) as answer:
        return (await answer.json())["run_id"]


@pytest.mark.timeout(300)
async def test_an_issue_is_merged_once_though_its_runner_is_killed_twice(shop, deployment):
    github, models, loop = shop.github, shop.models, asyncio.get_running_loop()
    mid_turn, pull_opened = loop.create_future(), loop.create_future()

    def never_answer():
        if mid_turn.done():
            return "I changed the greeting."
        mid_turn.set_result(None)
        return Delay(600, "Too late.")

    async def withhold_the_answer():
        pull_opened.set_result(None)
        await asyncio.Future()

    models.summary, github.after["create_pull"] = never_answer, [withhold_the_answer]
    deployment.env["TAILRACE_SECRET_ACME__GITHUB_HOOK"] = HOOK_SECRET
    deployment.write(
        config=tomlkit.dumps(CONFIG | shop.tables | {"runner": {"ack_wait": 2}}),
        agents="from tests.factory.shop import factory_for\n"
        f"factory = factory_for({github.url!r}, {str(github.bare)!r}, poll=2.5)",
    )
    await asyncio.to_thread(deployment.dev, without=["runner"])
    runner = await asyncio.to_thread(deployment.serve, "runner")
    run = await announce_label(deployment.gateway, 1)

    for moment in (mid_turn, pull_opened):
        await eventually(moment.done, timeout=90)
        runner.kill()
        assert runner.exit_code == -9
        runner = await asyncio.to_thread(deployment.serve, "runner")

    async with Client(deployment.gateway, token=deployment.token()) as client:

        async def is_parked():
            attempts = (await client.runs(parent=run)).runs
            assert len(attempts) == 1
            *_, last = [e.data async for e in client.events(attempts[0].run_id, follow=False)]
            return getattr(last, "reason", None) == "timer"

        await eventually(is_parked, timeout=90, interval=0.2)
        # What a schedule would send.
        assert (await client.run("factory", {})).output["ending"] == "idle"
        assert "merge" not in github.requests
        github.review(2)
        result = await client.result(run, timeout=90)
        assert (result.output["ending"], result.output["commit"]) == ("merged", github.head(2))
        branches = github.git("for-each-ref", "--format=%(refname:short)", "refs/heads").split()
        assert (branches, list(github.pulls)) == (["main", BRANCH], [2])
        assert github.requests.count("create_pull") == github.requests.count("merge") == 1
        assert github.git("show", "main:greeting.txt") == "Hello, world."
        assert (github.issues[1]["state"], len(github.comments(1))) == ("closed", 1)
        billed = Decimal(shop.provider.bill.nanos) / 10**9
        assert shop.board.account(1).spent == Decimal(result.cost_usd) >= billed
