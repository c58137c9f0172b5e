"""The gateway's door to the model proxy, and the tunnel from it to the runner."""

import asyncio
import time
from contextlib import asynccontextmanager

import anthropic
import pytest

from tailrace.bus import connect_pool, tunnel
from tailrace.config import runner_of
from tailrace.harness import coding_agent
from tailrace.proxy import server
from tailrace_gateway import proxy_door
from tailrace_schemas import subjects
from tests.harness.project import program
from tests.proxy.clients import lending
from tests.proxy.test_deployed import spent, up
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_provider import Delay, Paced
from tests.support.servers import TOKENS

MODELS = "/proxy/v1/models"


@asynccontextmanager
async def lent(stack, fake):
    """A client and its access, in the test's own hands. The run completes after the block."""
    given, done = asyncio.Future(), asyncio.Event()

    async def work(*both):
        given.set_result(both)
        await done.wait()

    await up(stack, fake, lending(work))
    run = await stack.submit("foreign")
    yield await given
    done.set()
    assert (await stack.result(run))["error"] is None
    assert await spent(stack) == fake.bill.nanos


async def status(stack, token, path=MODELS):
    return (await stack.http("GET", path, who=None, headers={"x-api-key": token})).status


async def test_only_a_live_token_opens_it_and_opens_nothing_else(stack, bus, monkeypatch):
    knocks = await bus.nc.subscribe(subjects.proxy_knock("*", "*"))
    async with FakeAnthropic(["Hi."]) as fake, lent(stack, fake) as (client, access):
        assert access.url == f"{stack.url}/proxy"
        token = access.token
        pool, runner, until, *rest = token.split(".")
        later = ".".join([pool, runner, str(int(until) + 1), *rest])
        elsewhere = token.replace("default", "billing")
        for wrong in ("", TOKENS["acme"], token[:-1], later, elsewhere, f"{pool}.>"):
            assert await status(stack, wrong) == 401
        with monkeypatch.context() as patch:
            patch.setattr(proxy_door, "time", type("Clock", (), {"time": lambda: int(until)}))
            assert await status(stack, token) == 401
        assert int(until) <= time.time() + 61  # The tool's timeout.
        await bus.flush()
        assert knocks.pending_msgs == 0

        assert await client.say("Hello.") == "Hi."
        assert await status(stack, token) == 200
        assert await status(stack, token, "/proxy/v1/runs") == 404
        bearer = {"Authorization": f"Bearer {token}"}
        assert (await stack.http("GET", "/v1/runs", headers=bearer)).status == 401
    assert await status(stack, token) == 401


async def test_large_slow_and_abandoned_calls_pass_and_are_billed_exactly(stack, monkeypatch):
    monkeypatch.setattr(tunnel, "SILENCE_SECONDS", 1.5)
    monkeypatch.setattr(tunnel, "PIECE_BYTES", 100)
    monkeypatch.setattr(server, "MAX_REQUEST_BYTES", 30_000)
    hung_up = asyncio.Event()
    long = "".join(f"{n} " for n in range(300))
    answers = iter([Delay(2, long), long, Paced("word " * 30, hung_up.wait)])
    async with FakeAnthropic(lambda _: next(answers)) as fake, lent(stack, fake) as (client, _):
        assert await client.say(long * 10) == await client.say("More.", stream=True) == long
        assert fake.requests[0].conversation.prompt == long * 10
        with pytest.raises(anthropic.APIStatusError) as raised:
            await client.say(long * 30)
        assert raised.value.status_code == 413
        asked = {"model": "smart", "max_tokens": 99, "messages": client.history[:1]}
        async with client.sdk.messages.stream(**asked) as events:
            await anext(aiter(events))
        hung_up.set()
    assert fake.bill.calls == 3


async def test_a_token_outlives_its_gateway(stack):
    async with FakeAnthropic(lambda _: "Hi.") as fake, lent(stack, fake) as (client, _):
        await stack.stop("gateway")
        await stack.start("gateway", models=stack.models)
        assert await client.say("Hello.", stream=True) == "Hi."


async def test_a_runner_that_misbehaves_or_goes_silent_gives_an_error(stack, monkeypatch):
    monkeypatch.setattr(tunnel, "SILENCE_SECONDS", 0.5)
    await stack.up(without=["runner"])
    runner, steps = "0" * 16, []

    async def knocked(message):
        subject = tunnel.decode_knock(message.data).answer_on
        for step in steps:
            await pool.request(subject, tunnel.encode(step))

    async with (
        connect_pool(await stack.settings_of(runner_of("default")), "default") as pool,
        pool.subscribed(subjects.proxy_knock("default", runner), knocked),
    ):
        wanted = tunnel.encode(tunnel.TokenWanted(runner, 60))
        given = await pool.request(subjects.proxy_token("default"), wanted)
        headers = {"x-api-key": tunnel.decode_admission(given).token}
        assert (await stack.http("GET", MODELS, who=None, headers=headers)).status == 503

        page = {"content-type": "text/html", "set-cookie": "a=b", "retry-after": "3"}
        steps += [tunnel.Begin(200, page), tunnel.Write(b"Begun.\n\n")]
        answer = await stack.http("GET", MODELS, who=None, headers=headers)
    passed = [answer.headers.get(name) for name in page]
    assert passed == ["application/json", None, "3"]
    assert answer.body.startswith(b"Begun.\n\nevent: error\n")


ASKING = """
import http.client, json, os, urllib.parse
base, statuses = urllib.parse.urlsplit(os.environ["ANTHROPIC_BASE_URL"]), []
for path in (base.path + "/v1/models", "/v1/whoami", "/openapi.json", base.path + "/v1/../../v1/runs"):
    connection = http.client.HTTPConnection(base.netloc)
    connection.request("GET", path, headers={"x-api-key": os.environ["ANTHROPIC_API_KEY"]})
    statuses.append(connection.getresponse().status)
print(json.dumps({"type": "result", "subtype": "success", "is_error": False, "result": str(statuses)}))
"""  # noqa: E501


async def test_a_sandbox_is_shown_the_proxy_and_no_more_of_the_gateway(stack, tmp_path):
    programs = {name: {"enabled": False} for name in ("codex", "opencode")}
    programs["claude-code"] = {"command": program(tmp_path, ASKING)}
    async with FakeAnthropic([]) as fake:
        await stack.up(
            coding_agent("coder"),
            models={"smart": fake.config()},
            sandbox={"folder": str(tmp_path / "workspaces")},
            harness={"primary": "claude-code", "programs": programs},
        )
        result = await stack.result(await stack.submit("coder", {"prompt": "Look."}))
    assert result["output"]["summary"] == "[200, 403, 403, 403]"
