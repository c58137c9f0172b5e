"""The model proxy in library mode: the official SDKs on one side, the strict fakes on the other."""

import asyncio
import base64
import io
import json
from contextlib import suppress

import aiohttp
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tailrace import Budget, BudgetExceeded, OutcomeUnknown, RunError
from tailrace.config import Settings
from tailrace.proxy import prompts_in, session
from tailrace.proxy.record import Prefixes
from tailrace_schemas.money import to_nanos
from tailrace_schemas.proxied import ProxyAnswered, ProxyRequested
from tests.proxy.clients import FAKES, STATUS_ERRORS, Run, lending
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_provider import Answer, Cut, HttpError, Paced
from tests.support.waiting import eventually

every_api = pytest.mark.parametrize("provider", FAKES)


def counting(conversation):
    return f"Answer {conversation.turn}."


def nanos(result):
    return to_nanos(f"{result.cost_usd:f}")


@every_api
async def test_calls_are_clamped_billed_and_recorded(provider, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", "the-providers-own-key")

    async def work(client, access):
        assert "the-providers-own-key" not in str(access.env)
        assert [model.id async for model in client.sdk.models.list()] == ["smart", "fake"]
        return [
            await client.say("One.", service_tier="priority"),
            await client.say("Two.", stream=True, model="fake"),
        ]

    async with provider(counting, api_key="the-providers-own-key", caching=True) as fake:
        run = Run(fake, api_key_env="PROVIDER_KEY")
        result = await run(lending(work))
    assert result.output == "['Answer 0.', 'Answer 1.']" and not fake.rejections
    assert nanos(result) == fake.bill.nanos > 0
    assert result.usage.output_tokens == fake.bill.output_tokens
    assert [each.conversation.cap for each in fake.requests] == [1024, 1024]
    assert [body for _, body in prompts_in(run.events)] == [each.body for each in fake.requests]
    assert not any("service_tier" in each.body for each in fake.requests)
    assert [each.reply.text for each in run.facts(ProxyAnswered)] == ["Answer 0.", "Answer 1."]


_URL_IMAGE = {
    "anthropic": {"type": "image", "source": {"type": "url", "url": "https://example.com/a"}},
    "openai-responses": {"type": "input_image", "image_url": "https://example.com/a"},
    "openai-chat": {"type": "image_url", "image_url": {"url": "https://example.com/a"}},
}
_UNBOUNDED = {
    "anthropic": {"mcp_servers": [{"name": "a"}]},
    "openai-responses": {"previous_response_id": "resp_1"},
    "openai-chat": {"n": 5},
}


@every_api
async def test_what_has_no_bound_reaches_no_provider(provider):
    async def work(client, _):
        for words, content, extra in [
            ("server tool", "Hi.", {"tools": [{"type": "web_search", "name": "search"}]}),
            ("cannot bound", [_URL_IMAGE[client.api]], {}),
            ("cannot bound", "Hi.", _UNBOUNDED[client.api]),
            ("no model 'dear'", "Hi.", {"model": "dear"}),
            ("not in this API's form", [5], {}),
            ("not in this API's form", "Hi.", {"tools": "all"}),
        ]:
            with pytest.raises(STATUS_ERRORS, match=words):
                await client.say(content, **extra)
        return "refused"

    async with provider(counting) as fake:
        result = await Run(fake)(lending(work))
    assert (result.output, result.cost_usd, fake.requests) == ("refused", 0, [])


@every_api
async def test_an_image_is_held_at_no_less_than_its_cost(provider):
    Image.new("RGB", (1500, 1500)).save(png := io.BytesIO(), "PNG")
    data = base64.b64encode(png.getvalue()).decode()
    url = f"data:image/png;base64,{data}"
    source = {"type": "base64", "media_type": "image/png", "data": data}
    part = {
        "anthropic": {"type": "image", "source": source},
        "openai-responses": {"type": "input_image", "image_url": url},
        "openai-chat": {"type": "image_url", "image_url": {"url": url}},
    }[provider.api]
    async with provider(counting) as fake:
        run = Run(fake, capabilities={"vision": True}, max_output_tokens=16)
        await run(lending(lambda client, _: client.say([part])))
    assert len(fake.requests[0].conversation.media) == 1
    assert to_nanos(run.facts(ProxyRequested)[0].held.usd) >= fake.bill.nanos


@pytest.mark.parametrize("stubborn", [False, True])
async def test_a_budget_stops_concurrent_calls_and_ends_the_run(stubborn, monkeypatch):
    monkeypatch.setattr(session, "GRACE_SECONDS", 0.05 if stubborn else 30)

    async def work(client, _):
        async def spend():
            with suppress(*STATUS_ERRORS):
                while True:
                    await client.say("More.")

        await asyncio.gather(*(spend() for _ in range(4)))
        return await asyncio.Event().wait() if stubborn else "All is well."

    async with FakeAnthropic(lambda _: "word " * 500) as fake:
        with pytest.raises(BudgetExceeded, match="ceiling") as raised:
            await Run(fake)(lending(work), budget=Budget("0.10"))
    assert to_nanos(raised.value.result.cost_usd) == fake.bill.nanos <= to_nanos("0.10")
    assert fake.bill.calls >= 3


@every_api
async def test_failures_reach_the_client_and_cost_what_they_may_have(provider):
    turns = iter(
        [HttpError(429, "Slow down.", {"retry-after": "7"}), Cut(), HttpError(401, "sk-x")]
    )

    async def work(client, _):
        with pytest.raises(STATUS_ERRORS, match="Slow down") as raised:
            await client.say("Hi.")
        assert raised.value.response.headers["retry-after"] == "7"
        with pytest.raises(Exception, match="no reply"):
            await client.say("Hi.", stream=True)
        with pytest.raises(STATUS_ERRORS) as raised:
            await client.say("Hi.")
        return raised.value

    async with provider(lambda _: next(turns)) as fake:
        run = Run(fake)
        result = await run(lending(work))
    charges = [each.charge for each in run.facts(ProxyAnswered)]
    assert [(to_nanos(c.usd) > 0, c.estimated) for c in charges] == [(0, 0), (1, 1), (0, 0)]
    assert nanos(result) >= fake.bill.nanos and "sk-x" not in result.output


async def test_a_client_that_hangs_up_is_charged_exactly():
    left = asyncio.Event()

    async def work(client, _):
        messages = [{"role": "user", "content": "Hi."}]
        async with client.sdk.messages.stream(model="smart", max_tokens=99, messages=messages) as s:
            first = await anext(s.text_stream)
        left.set()
        return first

    async with FakeAnthropic([Paced("A long answer indeed.", left.wait)]) as fake:
        result = await Run(fake)(lending(work))
    assert (result.output, nanos(result)) == ("A lon", fake.bill.nanos)


async def test_a_call_that_outlives_its_tool_is_charged_its_hold():
    async with FakeAnthropic(lambda _: asyncio.Event().wait()) as fake:
        run = Run(fake)

        async def work(client, _):
            asking = asyncio.create_task(client.say("Hi."))
            await eventually(lambda: fake.requests)
            asking.cancel()
            raise asyncio.CancelledError

        with pytest.raises(OutcomeUnknown) as raised:
            await run(lending(work, effect="write"))
    assert raised.value.result.cost_usd == run.facts(ProxyRequested)[0].held.usd


async def test_secrets_reach_neither_provider_nor_record_and_reasoning_is_left_whole():
    key = "ghp_" + "a1B2c3D4e5" * 3 + "a1B2c3"

    async def work(client, access):
        messages = [{"role": "user", "content": f"Use {key} and {access.token}."}]
        for _ in range(2):
            reply = await client.sdk.messages.create(
                model="smart", max_tokens=99, messages=messages
            )
            blocks = [block.to_dict() for block in reply.content]
            messages += [
                {"role": "assistant", "content": blocks},
                {"role": "user", "content": "On."},
            ]
        counted = await client.sdk.messages.count_tokens(model="smart", messages=messages)
        tokens.append(access.token)
        return counted.input_tokens > 0

    tokens = []
    async with FakeAnthropic(lambda _: Answer(f"Try {key}", thinking="Pondering.")) as fake:
        run = Run(fake)
        assert (await run(lending(work))).output == "True"
    sent, recorded = str([r.body for r in fake.requests]), msgspec.json.encode(run.events).decode()
    assert not any(secret in text for secret in (key, *tokens) for text in (sent, recorded))
    assert "Pondering" in sent and "Pondering" not in recorded and not fake.rejections


async def test_a_guards_block_sends_nothing_and_ends_the_run_though_the_client_goes_on():
    async def work(client, _):
        await client.say("One.")
        for text in ("word " * 2000, "Harmless."):
            with pytest.raises(STATUS_ERRORS) as raised:
                await client.say(text)
            statuses.append(raised.value.status_code)

    statuses = []
    async with FakeAnthropic(counting) as fake:
        run = Run(fake)
        run.settings = Settings(models=run.settings.models, guards={"max_tool_result_bytes": 5000})
        with pytest.raises(RunError, match="tool_result was blocked") as failed:
            await run(lending(work))
    assert failed.value.code == "too_large"
    assert (statuses, len(fake.requests), len(run.facts(ProxyRequested))) == ([403, 403], 1, 1)
    assert b"word word" not in msgspec.json.encode(run.events)


async def test_the_token_ends_with_its_block():
    async def status(access, token):
        async with (
            aiohttp.ClientSession(headers={"x-api-key": token}) as http,
            http.get(f"{access.openai_url}/models") as answer,
        ):
            return answer.status

    async def work(_, access):
        kept.append(access)
        return await status(access, access.token), await status(access, "wrong")

    kept = []
    async with FakeAnthropic(counting) as fake:
        assert (await Run(fake)(lending(work))).output == "(200, 401)"
    assert await status(kept[0], kept[0].token) == 401


def _recorded(requests):
    prefixes = Prefixes()
    return [
        type(
            "Event",
            (),
            {"ordinal": n, "data": ProxyRequested(0, "", None, prefixes.pieces_of(r, n))},
        )
        for n, r in enumerate(requests, 1)
    ]


_VALUES = st.integers(0, 2) | st.lists(st.sampled_from(["a", 1, ["a"], "a,1"]), max_size=4)


@given(st.lists(st.dictionaries(st.sampled_from("xy"), _VALUES), max_size=8))
def test_any_requests_are_rebuilt_from_the_record(requests):
    assert [body for _, body in prompts_in(_recorded(requests))] == requests


def test_the_record_grows_linearly_though_conversations_interleave_and_marks_move():
    def size(turns):
        requests = [
            {
                "system": f"Request {n}.",
                "messages": [*(f"{who} {i}" * 20 for i in range(n)), "mark"],
            }
            for n in range(turns)
            for who in "ab"
        ]
        return sum(len(json.dumps(msgspec.to_builtins(e.data))) for e in _recorded(requests))

    assert size(200) < 2.2 * size(100)
